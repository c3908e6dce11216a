"""A layer's step as one operator, for `torch.compile` and `torch.export`.

Reading a mask decides what runs, which no graph can hold. Inside an operator it need not. A CUDA
graph cannot hold even that operator, so decode over a `StaticCache` has one that reads no mask.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from latenta._core.autocast import without_autocast
from latenta._core.library import register_in_python
from latenta.cache.entries import QUANTS
from latenta.integrations.transformers import captured
from latenta.integrations.transformers.cache_layers import GrowingLayer
from latenta.integrations.transformers.passes import Layer, run_passes
from latenta.integrations.transformers.rows import RowShape, passing_rows, rows_of
from latenta.integrations.transformers.step import Step, Tokens, plan_padded
from latenta.layer.options import Options
from latenta.models.families import Traits


def can_trace(past: Any, index: int, shape: RowShape) -> bool:
    """Other caches hold objects of latenta's own, so their steps run outside the graph."""
    if past is None:
        return True
    if shape.is_sparse or shape.stored is not None or not isinstance(past, Cache):
        return False
    if type(past).update is not Cache.update or past.offloading:
        return False
    if index >= len(past.layers):
        return past.layer_class_to_replicate is DynamicLayer
    layer = past.layers[index]
    is_plain = type(layer) is GrowingLayer and layer.layout is None
    return is_plain or type(layer) in (DynamicLayer, StaticLayer)


def is_captured_decode(past: Any, index: int, hidden: Tensor, mask: Any) -> bool:
    """Takes a cache for which `can_trace` holds."""
    if past is None or index >= len(past.layers) or not captured.may_be_captured(hidden.device):
        return False
    layer = past.layers[index]
    is_decode = type(layer) is StaticLayer and hidden.shape[1] == 1
    return is_decode and captured.takes_mask(mask, len(hidden), layer.max_cache_len)


def _places(step: Step, tokens: Tokens, keys: Tensor, total: Tensor) -> captured.Places:
    """The layers that have the decoder's own mask share them, and so must have one length."""
    batch, _, capacity, _ = keys.shape
    if not tokens.may_pack:
        return captured.places_of(tokens.mask, batch, capacity, total)
    key = batch, capacity, keys.device
    if key not in step.places:
        step.places[key] = total.clone(), captured.places_of(tokens.mask, batch, capacity, total)
    length, places = step.places[key]
    return captured.Places(places.table, places.lengths.where(total == length, -1), places.slots)


def trace_step(
    step: Step,
    layer: Layer,
    hidden: Tensor,
    cos_sin: Tensor,
    tokens: Tokens,
    shape: RowShape,
    past: Any,
    index: int,
    chosen: Tensor | None,
    width: int,
) -> Tensor:
    """`chosen` [B * S, top_k] takes an indexer's slots, or gives them to a layer without one."""
    keys = values = total = None
    if past is not None:  # The cache grows in its own way, and the operator fills it.
        zeros = (hidden.new_zeros(len(hidden), 1, hidden.shape[1], x) for x in shape.widths)
        keys, values = past.update(*zeros, index)
        if isinstance(past.layers[index], StaticLayer):
            total = past.layers[index].cumulative_length
    traits, out = layer.traits, hidden.new_empty(len(hidden) * hidden.shape[1], width)
    beta, length = traits.position_scaling or (0.0, 0)
    operator, more = _step, []
    if (
        keys is not None
        and total is not None
        and is_captured_decode(past, index, hidden, tokens.mask)
    ):
        operator, more = _decode, [*_places(step, tokens, keys, total)]
    operator(
        hidden,
        cos_sin,
        *tokens,
        " ".join(layer.tensors),
        list(layer.tensors.values()),
        [
            traits.heads,
            *shape.widths,
            layer.value_dim,
            shape.index_key or 0,
            traits.top_k or 0,
            length,
        ],
        [traits.scale, traits.latent_scale, beta, traits.q_eps, traits.kv_eps, traits.indexer_eps],
        traits.pairing,
        traits.indexer_pairing,
        list(layer.options.switches.values()),
        next((name for name, dtype in QUANTS.items() if dtype == shape.stored), None),
        total,
        keys,
        values,
        chosen,
        out,
        *more,
    )
    return out


def _run(
    hidden: Tensor,
    cos_sin: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    may_pack: bool,
    names: str,
    tensors: list[Tensor],
    counts: list[int],
    numbers: list[float],
    pairing: Any,
    indexer_pairing: Any,
    switches: list[bool],
    quant: str | None,
    total: Tensor | None,
    keys: Tensor | None,
    values: Tensor | None,
    chosen: Tensor | None,
    out: Tensor,
    *places: Tensor,
) -> None:
    heads, latent, rope, value, index_key, top_k, length = counts
    scale, latent_scale, beta, q_eps, kv_eps, indexer_eps = numbers
    epsilons = q_eps, kv_eps, indexer_eps
    scaling = (beta, length) if length else None
    traits = Traits(
        heads, pairing, scale, latent_scale, scaling, top_k or None, indexer_pairing, *epsilons
    )
    named = dict(zip(names.split(), tensors, strict=True))
    options: dict[str, Any] = dict(zip(Options().switches, switches, strict=True))
    layer = Layer(named, traits, value, Options(**options))
    batch, new = hidden.shape[:2]
    with torch.no_grad(), without_autocast(hidden):
        if keys is None or values is None:
            stored = None if quant is None else QUANTS[quant]
            shape = RowShape(latent, rope, index_key or None, top_k > 0, hidden.dtype, stored)
            rows = passing_rows(hidden, shape)
        else:
            length = keys.shape[2] if total is None or places else int(total)
            rows = rows_of(keys, values, length - new)
        if places:
            plan = captured.plan_of(captured.Places(*places), positions, traits)
        else:
            plan = plan_padded(rows, batch, new, Tokens(positions, mask, may_pack), traits)
        if chosen is not None and indexer_pairing is None:
            for each in plan.passes:
                each.selections[top_k] = chosen[each.positions]
        out.copy_(run_passes(layer, hidden.flatten(0, 1).contiguous(), cos_sin, rows, plan))
        if chosen is not None and indexer_pairing is not None:
            for each in plan.passes:
                if top_k in each.selections:
                    chosen[each.positions] = each.selections[top_k]


_ARGUMENTS = (
    "Tensor hidden, Tensor cos_sin, Tensor? positions, Tensor? mask, bool may_pack, str names, "
    "Tensor[] tensors, int[] counts, float[] numbers, str pairing, str? indexer_pairing, "
    "bool[] switches, str? quant, Tensor? total, Tensor(a!)? keys, Tensor(b!)? values, "
    "Tensor(c!)? chosen, Tensor(d!) out"
)
_step = register_in_python(
    "transformers_step",
    f"({_ARGUMENTS}) -> ()",
    _run,
    lambda *_: None,
    tags=(torch.Tag.cudagraph_unsafe,),  # It reads lengths on the host.
)
_decode = register_in_python(
    "transformers_decode",
    f"({_ARGUMENTS}, Tensor table, Tensor lengths, Tensor slots) -> ()",
    _run,
    lambda *_: None,
)
