"""An MLA layer's step, and each of its stages, as one call of an operator. See layer.hpp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latenta._core.types import LayerQueries, Projected
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of
from latenta.layer import composed
from latenta.layer.batch import Batch
from latenta.layer.indexer import Choosing, Keys, require_selection
from latenta.layer.options import Options
from latenta.layer.routing import longest
from latenta.ops.project import project
from latenta.weights.heads import StageWeights
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import AnyProjection, shape_of

_layer = register("mla_layer", composed.mla_layer)
_prepare = register("mla_prepare", composed.mla_prepare)
_rotate_and_cache = register("mla_rotate_and_cache", composed.mla_rotate_and_cache)
_attend = register("mla_attend", composed.mla_attend)

_DEFAULTS = Options()


def must_choose(top_k: int, batch: Batch) -> bool:
    """Whether a sequence may have more than `top_k` keys. A graph may replay a decode step."""
    return (batch.capacity if batch.decode_only else longest(batch)) > top_k


def earlier_selection(batch: Batch, top_k: int) -> Tensor | None:
    """Returns the slots that the last indexer chose. They may be missing if no token needs them."""
    if longest(batch) > top_k:
        require_selection(batch.selections, top_k)
    return batch.selections.get(top_k)


def _members(
    weights: StageWeights,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None,
    options: Options = _DEFAULTS,
) -> dict[str, Any]:
    """Returns the members that all stages share. See bindings/layer.cpp."""
    layer: dict[str, Any] = {
        "weights": weights,
        "cache": cache,
        "options": {
            "context_chunk": options.context_chunk,
            "round_probabilities": options.round_probabilities,
            "batch_invariant": options.batch_invariant,
            "integer_products": options.integer_products,
        },
    }
    scale = batch.query_scale
    if scale is None and isinstance(weights, MLAWeights) and weights.position_scaling is not None:
        scale = weights.query_scale(batch.positions)
    step = {
        "block_table": batch.block_table,
        "seq_lens": batch.seq_lens,
        "cu_seqlens_q": batch.cu_seqlens_q,
        "slots": batch.slots,
        "causal": batch.causal,
        "cos_sin": cos_sin,
        "positions": batch.positions,
        "query_scale": scale,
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


def _buffers(cache: LatentCache, keys: Keys | None) -> tuple[Tensor | None, ...]:
    if keys is None:
        return buffers_of(cache)
    return *buffers_of(cache), keys.state, *buffers_of(keys.cache)


def _with_selection(
    op: Callable[..., None], written: tuple[Any, ...], batch: Batch, top_k: int, **call: Any
) -> None:
    """Calls an operator of a sparse layer, which writes a new selection or reads the last one."""
    if "key_cache" not in call["layer"]:
        call["step"]["selection"] = earlier_selection(batch, top_k)
        return op(written, **call)
    with Choosing(batch.selections):
        if must_choose(top_k, batch):
            slots = batch.slots.new_full((len(batch.slots), top_k), -1, dtype=torch.int64)
            call["step"]["selection"] = batch.selections[top_k] = slots
        return op((*written, call["step"].get("selection")), **call)


def run_layer(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None,
    options: Options,
    *,
    project_out: bool = True,
) -> Tensor:
    """Runs all stages, and returns [T, D]; without `project_out`, the values [T, H, V]."""
    row = shape_of(weights.out)[:1] if project_out else (weights.heads, weights.value_dim)
    out = hidden.new_empty(hidden.shape[0], *row)
    call, written = _members(weights, cos_sin, cache, batch, keys, options), _buffers(cache, keys)
    if weights.top_k is None:
        _layer((out, *written), hidden=hidden, out=out, **call)
    else:
        _with_selection(
            _layer, (out, *written), batch, weights.top_k, hidden=hidden, out=out, **call
        )
    return out


def prepare(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None,
    *,
    absorb: bool = False,
) -> LayerQueries:
    """Projects, normalises and rotates `hidden` [T, D], and writes the new keys to the caches."""
    heads, empty = (hidden.shape[0], weights.heads), hidden.new_empty
    q = empty(*heads, weights.latent_dim if absorb else weights.nope_dim)
    index_q = index_weights = gates = None
    if (indexer := weights.indexer) is not None:
        index_q = empty(heads[0], indexer.heads, indexer.width)
        index_weights = empty(heads[0], indexer.heads, dtype=torch.float32)
    if weights.gate is not None:
        gates = empty(*heads, shape_of(weights.gate)[0] // weights.heads)
    elif weights.gated_queries:
        gates = empty(*heads, weights.value_dim)
    out = LayerQueries(q, empty(*heads, weights.rope_dim), absorb, index_q, index_weights, gates)
    written = q, out.q_rope, index_q, index_weights, gates, *_buffers(cache, keys)
    _prepare(written, hidden=hidden, queries=out, **_members(weights, cos_sin, cache, batch, keys))
    return out


def rotate_and_cache(
    weights: StageWeights,
    projected: Projected,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None = None,
) -> LayerQueries:
    """The part of `prepare` that follows its projections and norms. `projected` is not changed.

    Of the result's `q`, `q_rope` and `index_q`, those that were not projected are None.
    """
    given = projected.q, projected.q_rope, projected.index_q
    results: list[Any] = [None if x is None else x.new_empty(x.shape) for x in given]
    out = LayerQueries(results[0], results[1], index_q=results[2])
    call = _members(weights, cos_sin, cache, batch, keys)
    _rotate_and_cache((*results, *_buffers(cache, keys)), projected=projected, queries=out, **call)
    return out


def attend(
    weights: StageWeights,
    queries: LayerQueries,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None,
    options: Options,
) -> Tensor:
    """Returns the gated values [T, H, V]. The caches must hold the new keys already."""
    out = queries.q.new_empty(*queries.q.shape[:2], weights.value_dim)
    call = _members(weights, None, cache, batch, keys, options)
    if weights.top_k is None:
        _attend((out,), queries=queries, out=out, **call)
    else:
        _with_selection(_attend, (out,), batch, weights.top_k, queries=queries, out=out, **call)
    return out


def project_out(out: AnyProjection, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Projects the values [T, H, V] to [T, D]."""
    return project(values.flatten(1), out, out_dtype=dtype)
