"""A hook before a decoder, which gives its layers one step to share."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers import guard, paged, rewinding
from latenta.integrations.transformers.arguments import by_name, cache_in
from latenta.integrations.transformers.caches import Kinds, check_usable, why_unusable
from latenta.integrations.transformers.masks import read_mask
from latenta.integrations.transformers.requests import check_request
from latenta.integrations.transformers.step import Step
from latenta.integrations.transformers.swap import swap_of
from latenta.models.families import Family, family_of_module, is_mla

STEP = "latenta_step"


def is_placeholder(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.shape == (0, 0, 0, 0)


def attach(decoder: nn.Module, hook: Callable[..., Any] | None = None) -> None:
    if (hook := hook or before_decoder) not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(hook, with_kwargs=True)


def is_decoder(module: nn.Module) -> bool:
    return "layers" in module._modules and bool(_layers_of(module))


def _layers_of(decoder: Any) -> list[Any]:
    """Its MLA layers, without any linear ones."""
    found = [getattr(block, "self_attn", None) for block in decoder.layers]
    layers = [x for each in found for x in (each if isinstance(each, nn.ModuleList) else [each])]
    return [x for x in layers if is_mla(x)]


def _kinds_of(layers: list[Any], family: Family) -> Kinds:
    """Of those that keep anything in the cache."""
    kinds = {}
    for layer in layers:
        has_indexer = layer._modules.get("indexer") is not None
        if has_indexer or layer.kv_a_proj_with_mqa is not None:
            window = layer.sliding_window if family.slides else None
            kinds[layer.layer_idx] = has_indexer or family.shares_indices, window
    return kinds


def _masks(decoder: Any, family: Family, arguments: dict[str, Any], inputs: Tensor) -> Any:
    """transformers passes any 4-D mask on untouched; some models, one for each type of layer."""
    placeholder = torch.empty(0, 0, 0, 0, dtype=torch.bool)
    if family.indexer_pairing is None and not family.is_hybrid:
        return placeholder
    masks = dict.fromkeys(decoder.config.layer_types, placeholder)
    if family.is_hybrid:
        make = sys.modules[type(decoder).__module__].create_recurrent_attention_mask
        masks["linear_attention"] = make(decoder.config, inputs, arguments.get("attention_mask"))
    return masks


def _check_ahead(layer: Any, kinds: Kinds, arguments: dict[str, Any], inputs: Tensor) -> None:
    """A linear layer's step cannot be taken back, so what can be refused is, before any runs."""
    check_request(layer, arguments)
    if (past := cache_in(arguments)) is not None:
        check_usable(past, kinds)
    length = 0 if past is None else int(past.get_seq_length(layer.layer_idx))
    if not isinstance(mask := arguments.get("attention_mask"), dict):
        read_mask(mask, len(inputs), length, inputs.shape[1], None)


def _may_need_stock(decoder: Any, kinds: Kinds, arguments: dict[str, Any]) -> bool:
    """Whether the step has something that only stock layers on latenta's attention can take."""
    mask, past = arguments.get("attention_mask"), cache_in(arguments)
    if paged.is_paged(past) or paged.is_trial(past):
        return False
    return (
        (mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2))
        or (past is not None and why_unusable(past, kinds) is not None)
        or arguments.get("cu_seq_lens_q") is not None
        or arguments.get("is_causal") is False
        or not decoder.config.__dict__.get("is_causal", True)
    )


def before_decoder(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Also keeps the model from building a [T, S] mask, unless a stock layer may want it."""
    layers = _layers_of(decoder)
    swaps = [swap_of(layer) for layer in layers]
    ours = [layer for layer, swap in zip(layers, swaps, strict=True) if swap is not None]
    if not ours:
        return None
    family, arguments = family_of_module("latenta", ours[0]), by_name(decoder, args, kwargs)
    is_mixed, is_sparse = len(ours) < len(layers), family.indexer_pairing is not None
    if is_mixed and family.shares_indices:
        raise UnsupportedError(
            "latenta: layers that share indices must all be enabled, or all disabled; "
            "call latenta.enable or latenta.disable on the whole model"
        )
    mask, inputs = arguments.get("attention_mask"), arguments.get("inputs_embeds")
    inputs = arguments.get("input_ids") if inputs is None else inputs
    arguments[STEP], kinds = Step(mask), _kinds_of(ours, family)
    by_its_name = not is_sparse and any(swap and swap.by_name for swap in swaps)
    if inputs is None or is_mixed or (by_its_name and _may_need_stock(decoder, kinds, arguments)):
        return (), arguments
    if family.is_hybrid and not torch.compiler.is_compiling():
        _check_ahead(ours[0], kinds, arguments, inputs)
    if not isinstance(mask, dict):
        arguments["attention_mask"] = _masks(decoder, family, arguments, inputs)
    return (), arguments


def after_decoder(decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Models that version 0.2.0 pickled have this hook, and get their guard at their first pass."""
    if torch.compiler.is_compiling() or guard.is_attached(decoder):
        return
    guard.attach(decoder)
    if output is None and isinstance(past := cache_in(kwargs), Cache):
        rewinding.refuse(past)
