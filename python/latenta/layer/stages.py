"""A layer's step, or its attend stage alone, as one call of an operator."""

from typing import Any

import torch
from torch import Tensor

from latenta._core.staleness import refresh
from latenta._core.types import Queries
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache
from latenta.layer import composed
from latenta.layer.batch import Batch
from latenta.layer.heads import HeadWeights
from latenta.layer.indexer import Indexer, Keys, require_selection
from latenta.layer.operands import Operands, as_part, flatten, operands_of
from latenta.layer.options import Options
from latenta.layer.routing import longest
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import shape_of

_mla_layer = register("mla_layer", composed.mla_layer)
_mla_attend = register("mla_attend", composed.mla_attend)

_NO_KEYS = (None,) * 7


def selection_for(batch: Batch, top_k: int | None, chooses: bool) -> Tensor | None:
    """Where an indexer puts its slots, or where the last one has; None if no step would look."""
    if top_k is None:
        return None
    if not chooses and longest(batch) > top_k:
        require_selection(batch.selections, top_k)
    if chooses and (batch.capacity if batch.decode_only else longest(batch)) > top_k:
        batch.selections[top_k] = batch.slots.new_full(
            (len(batch.slots), top_k), -1, dtype=torch.int64
        )
    selection: Tensor | None = batch.selections.get(top_k)
    return selection


def _layer(
    weights: MLAWeights | HeadWeights,
    operands: Operands,
    cache: LatentCache,
    batch: Batch,
    options: Options,
    keys: Keys | None,
) -> list[Any]:
    """The arguments that both operators have, up to `window`."""
    if operands.derived:
        refresh(*operands.derived)
    if options.fp8_heads is not None:
        operands = operands.with_heads(options.fp8_heads)
    parts, scales = cache.operands()
    top_k = weights.top_k
    arguments = [
        operands.tensors,
        operands.roles,
        weights.heads,
        float(weights.scale),
        options.context_chunk,
        batch.block_table,
        batch.seq_lens,
        batch.cu_seqlens_q,
        batch.slots,
        batch.causal,
        *parts,
        *scales,
    ]
    switches = options.switches.values()
    if (
        batch.decode_only
        and top_k is weights.window is None
        and not any((*switches, *operands.more))
    ):
        return arguments  # The rest have their defaults.
    arguments += (None, None) if batch.decode_only else (batch.lengths, batch.new_tokens)
    arguments += top_k, selection_for(batch, top_k, keys is not None)
    if keys is None:
        arguments += _NO_KEYS
    else:
        parts, scales = keys.cache.operands()
        arguments += *parts, *scales, keys.block_table, keys.slots
    return [*arguments, *switches, weights.window]


def run_layer(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    options: Options,
    keys: Keys | None = None,
    *,
    project_out: bool = True,
) -> Tensor:
    """[T, D]; without `project_out`, the values [T, H, V]."""
    operands, scale = operands_of(weights), batch.query_scale
    if scale is None and weights.position_scaling is not None:
        scale = weights.query_scale(batch.positions)
    row = shape_of(weights.out)[:1] if project_out else (weights.heads, weights.value_dim)
    out = hidden.new_empty(*hidden.shape[:1], *row)
    layer = _layer(weights, operands, cache, batch, options, keys)
    state = (None, None) if keys is None else (keys.state, keys.state_table)
    if operands.more or state[0] is not None:
        layer += *state, *operands.more
    arguments = hidden, out, cos_sin, batch.positions, scale, *operands.numbers, *layer
    if keys is None or torch.compiler.is_compiling():
        _mla_layer(*arguments)
        return out
    try:
        _mla_layer(*arguments)
    except BaseException:
        batch.selections.pop(weights.top_k or 0, None)  # No later layer may take half a choice.
        raise
    return out


def attend(
    weights: HeadWeights,
    queries: Queries,
    cache: LatentCache,
    batch: Batch,
    options: Options,
    indexer: Indexer | None = None,
    *,
    absorbed: bool = False,
) -> Tensor:
    """Values [T, H, V], for an engine whose own modules made the queries and cached the keys."""
    q, q_rope, q_inner = queries
    keys = None if indexer is None else indexer.keys
    operands = flatten([("kv_up", weights.kv_up), as_part("sink", weights.sink)])
    layer = _layer(weights, operands, cache, batch, options, keys)
    index: tuple[Tensor | None, Tensor | None] = None, None
    if indexer is not None and q_inner is not None and weights.top_k in batch.selections:
        index = indexer.queries(q_inner)
    out = q.new_empty(*q.shape[:2], weights.value_dim)
    _mla_attend(q, q_rope, absorbed, *index, out, *layer)
    return out
