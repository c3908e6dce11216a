"""Reads a transformers attention module: its tensors, its numbers, and what hides them."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from latenta._core.errors import UnsupportedError
from latenta.models.checkpoints import assemble, indexer_names_of, names_of, pooling_names_of
from latenta.models.families import Traits
from latenta.models.settings import check_blocks
from latenta.models.traits import traits_of
from latenta.weights.following import Reading, Source
from latenta.weights.mla import MLAWeights

FP8_LINEAR = "transformers.integrations.finegrained_fp8", "FP8Linear"


def is_own_forward(module: Any, forward: Any) -> bool:
    """Removing a wrapper often leaves the module's own method behind as an attribute."""
    bound = getattr(forward, "__self__", None) is module
    return bound and forward.__func__ is type(module).forward


def is_wrapped_by_accelerate(module: Any) -> bool:
    """Its wrapper runs `_hf_hook` around `_old_forward`."""
    forward = module.__dict__.get("forward")
    return isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks"


def interference(module: Any) -> str | None:
    """What runs around a module's own `forward`, and may change its result."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "has a hook"
    if (forward := module.__dict__.get("forward")) is None:
        return None
    if is_wrapped_by_accelerate(module):
        hook, forward = module._hf_hook, module._old_forward
        if type(hook).__name__ != "AlignDevicesHook":
            return "has a hook"
        if hook.offload:
            return "has offloaded weights"
    return None if is_own_forward(module, forward) else "has a hook"


def obstacle(name: str, child: Any, home: str) -> str | None:
    """Why calling `child` may differ from using its weights."""
    kind = type(child)
    if name.endswith(("layernorm", "scaling")):
        known = kind.__module__ == home
    elif name.endswith("_norm"):
        known = kind is nn.LayerNorm
    else:
        known = kind is nn.Linear or (kind.__module__, kind.__name__) == FP8_LINEAR
    if not known:
        return f"is a {kind.__module__}.{kind.__name__}"
    if (found := interference(child)) is not None:
        return found
    field = "scale" if name.endswith("scaling") else "weight"
    weight = child._parameters.get(field)
    if type(weight) not in (nn.Parameter, Tensor) and not torch.compiler.is_exporting():
        return f"has a weight of type {type(getattr(child, field)).__name__}"
    return None


def children_of(attention: Any, traits: Traits) -> dict[str, Any]:
    """The modules that hold its weights, by their names in a checkpoint."""
    modules = attention._modules
    names = names_of(modules.get("q_a_proj") is not None, traits)
    children = {name: modules[name] for name in names.values()}
    for name in indexer_names_of(traits).values():
        children[name] = modules["indexer"]._modules[name.removeprefix("indexer.")]
    return children


def bare_tensors(attention: Any, traits: Traits) -> dict[str, Tensor]:
    """Its weights that are in no module of their own."""
    names = (*filter(None, [traits.features.sink]), *pooling_names_of(traits))
    return {name: attrgetter(name)(attention) for name in names}


class Parts(NamedTuple):
    tensors: dict[str, Tensor]  # Of the plain parts, by their names in a checkpoint
    obstacles: dict[str, str]  # The other parts, and what keeps each from being plain
    traits: Traits


def read_module(op: str, attention: Any) -> Parts:
    traits, home = traits_of(op, attention), type(attention).__module__
    if (indexer := attention._modules.get("indexer")) is not None:
        _check_indexer(op, indexer, home)
    children = children_of(attention, traits)
    tensors, obstacles = bare_tensors(attention, traits), {}
    for name, child in children.items():
        if (found := obstacle(name, child, home)) is not None:
            obstacles[name] = found
            continue
        check_blocks(op, child.__dict__.get("block_size"))
        for field, tensor in child._parameters.items():
            if tensor is not None:
                tensors[f"{name}.{field}"] = tensor
    return Parts(tensors, obstacles, traits)


def _check_indexer(op: str, indexer: Any, home: str) -> None:
    found = interference(indexer)
    if type(indexer).__module__ != home:
        found = f"is a {type(indexer).__module__}.{type(indexer).__name__}"
    if indexer.softmax_scale <= 0:  # Any other scale leaves the order of scores as it is.
        found = f"has softmax_scale={indexer.softmax_scale}"
    if found is not None:
        raise UnsupportedError(f"{op}: indexer {found}, which is not supported")


def is_causal(attention: Any) -> bool:
    return bool(attention.is_causal and attention.config.__dict__.get("is_causal", True))


def weights_of_module(attention: Any) -> MLAWeights:
    weights: MLAWeights = Source.weights_of(attention, _read_weights)
    return weights


def _read_weights(attention: Any) -> Reading:
    op = "MLAWeights.from_module"
    tensors, obstacles, traits = read_module(op, attention)
    if not is_causal(attention):
        raise UnsupportedError(f"{op}: is_causal=False is not supported")
    for name, found in obstacles.items():
        raise UnsupportedError(
            f"{op}: {name} {found}, which is not supported: these weights are read in place of "
            "calling the module. latenta.enable calls it"
        )
    return Reading(tensors, traits, partial(assemble, op))
