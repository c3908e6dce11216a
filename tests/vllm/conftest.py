import pytest
from vllm.plugins import load_general_plugins

from checkpoints import fp8_indexer_keys
from fixtures import kernels

__all__ = ["fp8_indexer_keys", "kernels"]

# As in an engine, the plugin is the first to import vLLM's attention.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("LATENTA_VLLM", "1")
    load_general_plugins()
