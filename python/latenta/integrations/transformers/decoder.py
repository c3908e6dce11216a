"""Hooks around a decoder, which give its layers one step to share and take a failed one back."""

from typing import Any

import torch
from torch import Tensor, nn

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers import paged
from latenta.integrations.transformers.arguments import by_name, cache_in
from latenta.integrations.transformers.caches import why_unusable
from latenta.integrations.transformers.step import Step
from latenta.integrations.transformers.swap import swap_of
from latenta.models.families import family_of_module

STEP = "latenta_step"


def is_placeholder(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.shape == (0, 0, 0, 0)


def is_attached(decoder: nn.Module) -> bool:
    return before_decoder in decoder._forward_pre_hooks.values()


def attach(decoder: nn.Module) -> None:
    decoder.register_forward_pre_hook(before_decoder, with_kwargs=True)
    decoder.register_forward_hook(after_decoder, with_kwargs=True, always_call=True)


def _layers_of(decoder: Any) -> list[Any]:
    found = [getattr(block, "self_attn", None) for block in decoder.layers]
    return [x for each in found for x in (each if isinstance(each, nn.ModuleList) else [each])]


def _may_need_stock(decoder: Any, arguments: dict[str, Any]) -> bool:
    """Whether the step has something that only stock layers on latenta's attention can take."""
    mask, past = arguments.get("attention_mask"), cache_in(arguments)
    if paged.is_paged(past) or paged.is_trial(past):
        return False
    return (
        (mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2))
        or (past is not None and why_unusable(past, sparse=False) is not None)
        or arguments.get("cu_seq_lens_q") is not None
        or arguments.get("is_causal") is False
        or not decoder.config.__dict__.get("is_causal", True)
    )


def before_decoder(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Also keeps the model from building a [T, S] mask, unless a stock layer may want it."""
    layers = _layers_of(decoder)
    swaps = [layer and swap_of(layer) for layer in layers]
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
    arguments[STEP] = Step(arguments.get("attention_mask"))
    by_its_name = not is_sparse and any(swap and swap.by_name for swap in swaps)
    if not is_mixed and not (by_its_name and _may_need_stock(decoder, arguments)):
        # transformers passes any 4-D mask on untouched; a sparse model, one for each type of layer.
        mask = torch.empty(0, 0, 0, 0, dtype=torch.bool)
        kinds = decoder.config.layer_types if is_sparse else ()
        arguments["attention_mask"] = dict.fromkeys(kinds, mask) or mask
    return (), arguments


def after_decoder(decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Without an output something has raised, and the layers before it must not stay ahead."""
    if output is None and (step := kwargs.get(STEP)) is not None:
        for undo in reversed(step.undos):
            undo()
