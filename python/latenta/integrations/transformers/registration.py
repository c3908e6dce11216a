"""Makes `attn_implementation="latenta"` known to transformers, without importing transformers.

That import takes seconds, and transformers has no entry point for plugins.
"""

from importlib.util import find_spec
from types import ModuleType

from torch.nn.modules.module import register_module_module_registration_hook

from latenta._core.imports import when_imported


def _register(registry: ModuleType) -> None:
    # A transformers that is too old for this goes on as if latenta were not there.
    if hasattr(registry, "AttentionInterface") and find_spec("transformers.masking_utils"):
        from transformers.masking_utils import AttentionMaskInterface

        from latenta.integrations.transformers import by_name, implementation

        registry.AttentionInterface.register("latenta", implementation.attention)
        AttentionMaskInterface.register("latenta", implementation.build_mask)
        register_module_module_registration_hook(by_name.when_built)


def register_with_transformers() -> None:
    """Now if it is loaded, and otherwise as soon as it is."""
    when_imported("transformers.modeling_utils", _register)
