"""The names that pickles hold: public ones now, and those of released pickles that have moved."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, get_type_hints

_HF = "integrations.transformers"
_FORMS = "Projection", "Fp8Projection", "Int8Projection", "StaticInt8Projection"

# From each old name to today's, both within the package. The tests have a pickle with each.
MOVED = {
    "batch.Batch": "layer.batch.Batch",
    "cache.LatentCache": "cache.paged.LatentCache",
    "entries.EntryLayout": "cache.entries.EntryLayout",
    "heads.Fp8Heads": "weights.fp8_heads.Fp8Heads",
    "heads.Options": "layer.options.Options",
    "indexer.IndexerWeights": "weights.indexer.IndexerWeights",
    "indexer.LayerNorm": "weights.indexer.LayerNorm",
    "indexer.Selection": "layer.indexer.Selection",
    "layer.MLAAttention": "layer.attention.MLAAttention",
    "pages.PageAllocator": "layer.pages.PageAllocator",
    **{f"projections.{name}": f"weights.projections.{name}" for name in _FORMS},
    **{f"routing.{name}": f"layer.routing.{name}" for name in ("Path", "Route", "Widths")},
    "weights.MLAWeights": "weights.mla.MLAWeights",
    "weights.RMSNorm": "weights.parts.RMSNorm",
    f"{_HF}.caches.RoomyLayer": f"{_HF}.cache_layers.GrowingLayer",
    f"{_HF}.caches.RoomySparseLayer": f"{_HF}.cache_layers.GrowingSparseLayer",
    f"{_HF}.forward.before_decoder": f"{_HF}.decoder.before_decoder",
    f"{_HF}.qwen_vl.text_forward": f"{_HF}.mrope_layers.text_forward",
    f"{_HF}.qwen_vl.vision_forward": f"{_HF}.mrope_layers.vision_forward",
}


def _look_up(module: str, name: str) -> Any:
    if (moved := MOVED.get(f"{module}.{name}".removeprefix("latenta."))) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = moved.rpartition(".")
    return getattr(import_module(f"latenta.{home}"), name)


def offer_in(module: str) -> None:
    """Lets pickle find the names that this module used to have."""
    vars(sys.modules[module])["__getattr__"] = partial(_look_up, module)


def install() -> None:
    """Stands in for each module that is gone. One that is loaded later calls `offer_in` itself."""
    for module in {f"latenta.{name.rpartition('.')[0]}" for name in MOVED}:
        if module not in sys.modules and find_spec(module) is None:
            sys.modules[module] = ModuleType(module)
            sys.modules[module].__spec__ = ModuleSpec(module, None)
        if module in sys.modules:
            offer_in(module)


def publish(package: str) -> None:
    """Makes pickles name the package's classes as users do, so that their files can move."""
    public = vars(sys.modules[package])
    for kind in map(public.__getitem__, public["__all__"]):
        if isinstance(kind, type):
            # Annotations that are strings would be looked up in the new module.
            own, resolved = vars(kind).get("__annotations__", {}), get_type_hints(kind)
            own.update({name: resolved[name] for name in own if name in resolved})
            kind.__module__ = package
