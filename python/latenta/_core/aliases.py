"""The import paths of earlier releases, which pickles hold too, and where their names are now."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TRITON = "attention attention_kernels cache interpreter launch merge options products values"

# A name is looked for in each of these modules in turn.
MOVED = {
    "accuracy": "reference.accuracy",
    "attention": "ops.attention",
    "batch": "layer.batch",
    "bmm": "ops.bmm",
    "cache": "cache.paged ops.cache",
    "checkpoint_forms": "models.checkpoint_forms",
    "checkpoints": "models.checkpoints models.modules",
    "entries": "cache.entries",
    "families": "models.families models.settings",
    "heads": "layer.heads layer.options",
    "indexer": "layer.indexer weights.indexer",
    "integrations.transformers.qwen_vl": "integrations.transformers.mrope_layers",
    "layer": "layer.attention",
    "pages": "layer.pages",
    "paths": "layer.paths",
    "preprocess": "ops.preprocess",
    "projections": "weights.projections ops.project",
    "quantization": "weights.quantization",
    "rope": "ops.rope",
    "routing": "layer.routing",
    "runtime": "backends.runtime",
    "sparse": "ops.sparse",
    "synthetic": "models.synthetic",
    "weights": "weights.mla",
    "triton_backend": "backends.triton",
    **{f"triton_backend.{name}": f"backends.triton.{name}" for name in _TRITON.split()},
    "triton_backend.flags": "backends.flags",
    "triton_backend.operands": "backends.operands",
    "triton_backend.unfused": "backends.pytorch.dense backends.pytorch.cache",
    "triton_backend.unfused_sparse": "backends.pytorch.sparse",
}


def _look_up(path: str, name: str) -> Any:
    """Tools ask every module for special names, which must import nothing."""
    if name == "__all__" or not name.startswith("__"):
        homes = [import_module(f"latenta.{home}") for home in MOVED[path].split()]
        if name == "__all__":
            return [x for home in homes for x in vars(home) if not x.startswith("_")]
        for home in homes:
            if hasattr(home, name):
                return getattr(home, name)
    raise AttributeError(f"module 'latenta.{path}' has no attribute '{name}'")


def install() -> None:
    """A path that is a package today gains its old names; any other becomes an empty module."""
    for path in MOVED:
        full = f"latenta.{path}"
        module = sys.modules.get(full)
        if module is None:
            module = sys.modules[full] = ModuleType(full)
            module.__spec__ = ModuleSpec(full, None)
            parent, _, name = full.rpartition(".")
            setattr(sys.modules[parent], name, module)
        vars(module)["__getattr__"] = partial(_look_up, path)
