"""Makes `attn_implementation="latenta"` known to transformers, without importing transformers.

That import takes seconds, and transformers has no entry point for plugins. So a finder waits for
it, and removes itself afterwards.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

from torch.nn.modules.module import register_module_module_registration_hook

_REGISTRY = "transformers.modeling_utils"


def _register(registry: ModuleType) -> None:
    # A transformers that is too old for this goes on as if latenta were not there.
    if hasattr(registry, "AttentionInterface") and find_spec("transformers.masking_utils"):
        from transformers.masking_utils import AttentionMaskInterface

        from latenta.integrations.transformers import by_name, implementation

        registry.AttentionInterface.register("latenta", implementation.attention)
        AttentionMaskInterface.register("latenta", implementation.build_mask)
        register_module_module_registration_hook(by_name.when_built)


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Watcher)]
        _register(module)


class _Watcher(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _REGISTRY else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _RegisteringLoader(name, spec.loader.path)
        return spec


def register_with_transformers() -> None:
    """Now if it is loaded, and otherwise as soon as it is."""
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _Watcher())
