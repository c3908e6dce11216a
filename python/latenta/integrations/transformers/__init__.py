"""Swaps the attention and the linear layers of a transformers model for latenta's, in place.

Those modules get another `forward`, and the model's own is guarded. Modules, parameters and
the configuration stay as they are, so the model saves, loads and converts as before.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from latenta._core.arguments import VALUE_DTYPES, require
from latenta._core.errors import UnsupportedError
from latenta.backends.choice import NATIVE, choose
from latenta.backends.interface import kind_of
from latenta.backends.runtime import cuda_architectures
from latenta.cache.entries import stored_dtype
from latenta.integrations.transformers import batching
from latenta.integrations.transformers.copies import forget
from latenta.integrations.transformers.loading import load
from latenta.integrations.transformers.registration import register_with_transformers
from latenta.integrations.transformers.swap import (
    Swap,
    can_swap,
    is_ours,
    swap_in,
    swap_out,
    unwrap,
)
from latenta.integrations.transformers.version import require_transformers
from latenta.layer.options import Options
from latenta.models.deepseek_v4 import is_v4_attention
from latenta.models.families import SUPPORTED, is_mla
from latenta.models.modules import is_wrapped_by_accelerate
from latenta.models.mrope_families import MROPE_FAMILIES, TEXTS, TOWERS, check_class, class_of
from latenta.models.plain_families import (
    PLAIN_ATTENTION,
    PLAIN_DECODERS,
    PLAIN_FAMILIES,
    PLAIN_LAYERS,
)
from latenta.models.pretrained import Checkpoint
from latenta.weights.prepared import check_quant

__all__ = ["UnsupportedError", "disable", "enable", "from_pretrained"]

Model = TypeVar("Model", bound=nn.Module)

register_with_transformers()


def enable(
    model: Model,
    *,
    round_probabilities: bool = True,
    cache_quant: str | None = None,
    batch_invariant: bool = False,
    integer_products: bool = False,
    prepare: bool = False,
    weight_quant: str | None = None,
    linear: bool = True,
    linear_quant: str | None = None,
) -> Model:
    """Makes an MLA, DeepSeek-V4, M-RoPE or Llama-style model run on latenta, and returns it.

    Raises UnsupportedError, with the model unchanged, if any of its attention layers cannot.

    Args:
        round_probabilities: As in `mla_decode`. It is on, as transformers rounds them too.
        batch_invariant: As in `mla_decode`.
        cache_quant: "fp8" or "int8" keeps the latent of MLA layers in 8 bits.
        integer_products: As in `mla_decode`; it needs `cache_quant="int8"`.
        prepare: MLA layers run on `PreparedWeights`, made at their first step. Those take as much
            memory again as attention's matrices, until `disable`.
        weight_quant: "fp8" or "int8" prepares those weights in 8 bits, which halves their memory
            and the time to read them. The model's own parameters stay as they are.
        linear: On a CPU, the model's other linear layers, its MLPs and its experts run on latenta
            too. No weight is copied.
        linear_quant: "fp8" or "int8" runs those on an 8-bit copy of their weights, which each
            makes at its first step. Their inputs are not rounded.
    """
    require("enable", nn.Module, model=model)
    stored = None if cache_quant is None else stored_dtype("enable", "cache_quant", cache_quant)
    options = Options(
        round_probabilities=round_probabilities,
        stored=stored,
        batch_invariant=batch_invariant,
        integer_products=integer_products,
        prepare=prepare,
        weight_quant=weight_quant,
        linear_quant=linear_quant,
    )
    require("enable", bool, **options.switches, prepare=prepare, linear=linear)
    check_quant("enable", "weight_quant", weight_quant)
    check_quant("enable", "linear_quant", linear_quant)
    if linear_quant is not None and not linear:
        raise ValueError(f"enable: linear_quant needs linear=True, got {linear_quant!r} without")
    if integer_products and cache_quant != "int8":
        raise ValueError(f"enable: integer_products needs cache_quant='int8', got {cache_quant!r}")
    mla = [module for module in model.modules() if is_mla(module)]
    forwards = {module: found for module in model.modules() if (found := _mrope_forward(module))}
    v4 = [module for module in model.modules() if is_v4_attention(module)]
    if not mla and not v4 and not forwards:
        raise UnsupportedError(
            f"enable: {type(model).__name__} is not supported, as it has no MLA attention and is "
            f"no M-RoPE or Llama-style model; latenta knows {SUPPORTED}, deepseek_v4, "
            f"{', '.join(name for name, family in MROPE_FAMILIES.items() if family.text)}, "
            f"{', '.join(PLAIN_FAMILIES)}. "
            'Other models with plain attention take attn_implementation="latenta"'
        )
    of_mla = {"cache_quant": cache_quant, "prepare": prepare, "weight_quant": weight_quant}
    if not mla and not v4 and (asked := [name for name, value in of_mla.items() if value]):
        raise UnsupportedError(
            f"enable: {asked[0]} is not supported, as {type(model).__name__} has no MLA layer"
        )
    require_transformers("enable")
    from transformers import PreTrainedModel

    from latenta.integrations.transformers import decoder, deepseek_v4, forward, guard, plain_layers
    from latenta.integrations.transformers.linear import swaps_of

    for layer in mla:
        forward.check_supported(layer, options)
        forwards[layer] = forward.attention_forward
    for layer in v4:
        deepseek_v4.check_supported(layer, options)
        forwards[layer] = deepseek_v4.attention_forward
    for layer in forwards:
        _check_swappable(layer)
    swaps = {layer: Swap(function, options) for layer, function in forwards.items()}
    if linear:
        swaps |= swaps_of(model, mla + v4, options)
        for layer in (x for x in model.modules() if class_of(x) in PLAIN_LAYERS and can_swap(x)):
            swaps[layer] = Swap(plain_layers.layer_forward, options)

    disable(model)
    for layer, swap in swaps.items():
        swap_in(layer, swap)
    is_plain = any(class_of(layer) in PLAIN_ATTENTION for layer in forwards)
    for module in model.modules() if is_plain else ():
        if class_of(module) in PLAIN_DECODERS:
            decoder.attach(module, plain_layers.before_decoder)
        batching.attach(module)
    homes = {type(layer).__module__ for layer in mla}
    for module in model.modules() if mla else ():
        batching.attach(module)
        if type(module).__module__ in homes and decoder.is_decoder(module):
            decoder.attach(module)
    for module in model.modules() if v4 else ():
        if type(module).__name__ == "DeepseekV4Model":
            deepseek_v4.attach(module)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            guard.attach(module)
    return model


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
) -> Any:
    """Loads a checkpoint on the CPU with transformers, and returns the enabled model.

    Weights that are stored in fp8, in blocks of 128 x 128, stay in fp8. Such a model runs only
    while it is enabled with `linear=True`. The keywords are those of transformers.
    """
    op = "from_pretrained"
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{op}: name must be a str or a Path, got {type(name).__name__}")
    if dtype != "auto" and dtype not in VALUE_DTYPES:
        raise ValueError(
            f'{op}: dtype must be "auto", torch.bfloat16, float16 or float32, got {dtype!r}'
        )
    checkpoint = Checkpoint(op, name, revision=revision, subfolder=subfolder, variant=variant)
    return enable(load(checkpoint, dtype, keeps_fp8=True))


def disable(model: Model) -> Model:
    """Gives `model` its own modules' `forward` back, and returns it. Its caches stay valid."""
    require("disable", nn.Module, model=model)
    for module in model.modules():
        swap_out(module)
        forget(module)
        batching.detach(module)
        unwrap(module)
        _unhook(module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
        flags = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
        _unhook(module._forward_hooks, *flags)
    return model


def _unhook(hooks: dict[int, Any], *flags: dict[int, bool]) -> None:
    """Finds ours by value, since a hook's handle does not follow a copy of the model."""
    for key in [key for key, hook in hooks.items() if is_ours(hook)]:
        for table in (hooks, *flags):
            del table[key]


def _mrope_forward(module: nn.Module) -> Callable[..., Any] | None:
    check_class("enable", module)
    kind = class_of(module)
    if kind not in TEXTS and kind not in TOWERS and kind not in PLAIN_ATTENTION:
        return None
    from latenta.integrations.transformers import mrope_layers  # Loads transformers' caches

    return mrope_layers.vision_forward if kind in TOWERS else mrope_layers.text_forward


def _check_swappable(layer: nn.Module) -> None:
    if not can_swap(layer):
        raise UnsupportedError(
            f"enable: {type(layer).__name__} is not supported here, as something else has "
            "replaced its forward; call latenta.enable before that"
        )
    lacks_cuda = not cuda_architectures() and choose("mla_layer", "cuda") is NATIVE
    may_be_offloaded = any(map(is_wrapped_by_accelerate, layer.modules()))
    for name, parameter in layer.named_parameters():
        kind = kind_of(parameter.device)
        if (kind == "meta" and not may_be_offloaded) or (kind == "cuda" and lacks_cuda):
            why = "it has no values" if kind == "meta" else "this build runs on cpu"
            raise UnsupportedError(
                f"enable: {name} is on {parameter.device}, which is not supported: {why}"
            )
        if parameter.dtype == torch.float64:
            raise UnsupportedError(f"enable: {name} is float64, which is not supported")
