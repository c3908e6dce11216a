"""A layer's step, or its attend stage alone, as one call of an operator."""

from typing import Any

import torch
from torch import Tensor

from latenta._core.types import Queries
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of
from latenta.layer import composed
from latenta.layer.batch import Batch
from latenta.layer.heads import HeadWeights
from latenta.layer.indexer import Indexer, Keys, require_selection
from latenta.layer.options import Options
from latenta.layer.routing import longest
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import shape_of

_mla_layer = register("mla_layer", composed.mla_layer)
_mla_attend = register("mla_attend", composed.mla_attend)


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


def _call(
    weights: Any,
    top_k: int | None,
    cache: LatentCache,
    batch: Batch,
    options: Options,
    keys: Keys | None,
) -> dict[str, Any]:
    """Returns the members that a step and its attend stage share. See bindings/layer.cpp."""
    layer = {
        "weights": weights,
        "cache": cache,
        "options": {
            "context_chunk": options.context_chunk,
            "round_probabilities": options.round_probabilities,
            "batch_invariant": options.batch_invariant,
            "integer_products": options.integer_products,
        },
    }
    step = {
        "block_table": batch.block_table,
        "seq_lens": batch.seq_lens,
        "cu_seqlens_q": batch.cu_seqlens_q,
        "slots": batch.slots,
        "causal": batch.causal,
        "selection": selection_for(batch, top_k, keys is not None),
    }
    call: dict[str, Any] = {"layer": layer, "step": step}
    if keys is not None:
        layer["key_cache"], layer["key_state"] = keys.cache, keys.state
        step["key_block_table"], step["key_slots"] = keys.block_table, keys.slots
        step["state_table"] = keys.state_table
    if not batch.decode_only:
        call["lengths"], call["new_tokens"] = batch.lengths, batch.new_tokens
    if options.fp8_heads is not None:
        (w_uk, uk_scale), (w_uv, uv_scale) = options.fp8_heads
        call["fp8_heads"] = {
            "w_uk": w_uk,
            "w_uk_scale": uk_scale,
            "w_uv": w_uv,
            "w_uv_scale": uv_scale,
        }
    return call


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
    scale = batch.query_scale
    if scale is None and weights.position_scaling is not None:
        scale = weights.query_scale(batch.positions)
    row = shape_of(weights.out)[:1] if project_out else (weights.heads, weights.value_dim)
    out = hidden.new_empty(*hidden.shape[:1], *row)
    call = _call(weights, weights.top_k, cache, batch, options, keys)
    step = call["step"]
    step["cos_sin"], step["positions"], step["query_scale"] = cos_sin, batch.positions, scale
    written = out, *buffers_of(cache)
    if keys is not None:
        written = *written, step["selection"], keys.state, *buffers_of(keys.cache)
    if keys is None or torch.compiler.is_compiling():
        _mla_layer(written, hidden=hidden, out=out, **call)
        return out
    try:
        _mla_layer(written, hidden=hidden, out=out, **call)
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
    own = {
        "attention": {"heads": weights.heads, "kv_up": weights.kv_up},
        "scale": float(weights.scale),
        "top_k": weights.top_k,
        "sink": weights.sink,
        "window": weights.window,
    }
    call = _call(own, weights.top_k, cache, batch, options, keys)
    given: dict[str, Any] = {"q": q, "q_rope": q_rope, "absorbed": absorbed}
    out, selection = q.new_empty(*q.shape[:2], weights.value_dim), None
    if indexer is not None and q_inner is not None and weights.top_k in batch.selections:
        given["index_q"], given["index_weights"] = indexer.queries(q_inner)
        selection = call["step"]["selection"]
    _mla_attend((out, selection), queries=given, out=out, **call)
    return out
