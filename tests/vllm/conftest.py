from checkpoints import fp8_indexer_keys
from fixtures import kernels

__all__ = ["fp8_indexer_keys", "kernels"]
