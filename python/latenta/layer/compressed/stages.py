"""A compressed layer's step, and each of its three stages, as one call of an operator."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from latenta._core.arguments import allow, require
from latenta._core.arguments import shape_of as checked_shape
from latenta._core.types import CompressedQueries
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of
from latenta.layer.compressed import composed
from latenta.layer.compressed.order import in_order, progress_of, require_latest, restore_states
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches, Geometry
from latenta.layer.indexer import Choosing
from latenta.layer.options import Options
from latenta.layer.shell import check_hidden
from latenta.weights.compressed import CompressedWeights, CompressorWeights
from latenta.weights.projections import shape_of

_layer = register("compressed_layer", composed.compressed_layer)
_prepare = register("compressed_prepare", composed.compressed_prepare)
_attend = register("compressed_attend", composed.compressed_attend)
_project_out = register("compressed_project_out", composed.compressed_project_out)

Result = TypeVar("Result")

_STEP = (
    *("seq_lens", "cu_seqlens_q", "longest", "window_table", "entry_table", "state_table"),
    *("positions", "entry_positions", "window_sizes"),
)


def must_choose(weights: CompressedWeights, batch: CompressedBatch) -> bool:
    return weights.top_k is not None and batch.longest // max(weights.rate, 1) > weights.top_k


def carried_rows(compressor: CompressorWeights | None, rate: int) -> int:
    """Returns how many rows of its state a compressor keeps between steps."""
    return 0 if compressor is None else (1 + compressor.overlap) * rate - 1


def _check(
    op: str, weights: CompressedWeights, caches: CompressedCaches, batch: CompressedBatch
) -> None:
    require(op, CompressedWeights, weights=weights)
    require(op, CompressedCaches, caches=caches)
    require(op, CompressedBatch, batch=batch)
    require(op, LatentCache, **{"caches.window": caches.window})
    allow(op, LatentCache, **{"caches.entries": caches.entries, "caches.keys": caches.keys})
    allow(op, Tensor, **{"caches.state": caches.state, "caches.key_state": caches.key_state})
    if batch.geometry is not None and not _fits(weights, caches, batch.geometry):
        raise ValueError(
            f"{op}: caches must come from allocate_caches with the allocator of this batch, whose "
            f"window must cover the layer's {weights.window}; the allocator has {batch.geometry}"
        )


def _fits(weights: CompressedWeights, caches: CompressedCaches, geometry: Geometry) -> bool:
    fits = (
        caches.window.page_size == geometry.window_page_size and weights.window <= geometry.window
    )
    for cache in (caches.entries, caches.keys):
        fits &= cache is None or cache.page_size * weights.rate == geometry.page_size
    compressors = weights.compressor, weights.indexer and weights.indexer.compressor
    for state, each in zip((caches.state, caches.key_state), compressors, strict=True):
        needed = carried_rows(each, weights.rate) + geometry.draft
        fits &= not isinstance(state, Tensor) or state.shape[1:2] >= (needed,)
    return fits


def _chosen(op: str, batch: CompressedBatch, key: tuple[Any, ...], tokens: int | None) -> Tensor:
    """Returns a new tensor for this layer's choice; without `tokens`, an earlier layer's."""
    if tokens is not None:
        batch.chosen[key] = batch.seq_lens.new_empty(tokens, key[-1], dtype=torch.int32)
    if key not in batch.chosen:
        raise ValueError(
            f"{op}: batch must first pass a layer of the same rate that chooses {key[-1]} "
            f"{key[0]}, as this layer does not"
        )
    return batch.chosen[key]


def _step(
    op: str,
    weights: CompressedWeights,
    cos_sin: Tensor,
    caches: CompressedCaches,
    batch: CompressedBatch,
    tokens: int,
    options: Options,
) -> dict[str, Any]:
    """Returns the layer and the step, as the operators take them."""
    selection = blocks = None
    if must_choose(weights, batch):
        key = "entries", weights.rate, weights.top_k
        selection = _chosen(op, batch, key, None if weights.indexer is None else tokens)
        if weights.candidates is not None:
            size, count, picks = weights.candidates
            blocks = _chosen(
                op, batch, ("blocks", weights.rate, size, count), tokens if picks else None
            )
    layer: dict[str, Any] = {"weights": weights, "caches": caches._asdict()}
    layer["round_probabilities"], layer["batch_invariant"] = (
        options.round_probabilities,
        options.batch_invariant,
    )
    step = {name: getattr(batch, name) for name in _STEP}
    step["cos_sin"], step["selection"], step["candidates"] = cos_sin, selection, blocks
    return {"layer": layer, "step": step}


def _buffers(caches: CompressedCaches) -> list[Tensor | None]:
    pages = [x for cache in caches[:3] if cache is not None for x in buffers_of(cache)]
    return [*pages, caches.state, caches.key_state]


def _choices(call: dict[str, Any]) -> list[Tensor | None]:
    return [call["step"]["selection"], call["step"]["candidates"]]


def _write(
    op: str,
    weights: CompressedWeights,
    hidden: Tensor,
    cos_sin: Tensor,
    caches: CompressedCaches,
    batch: CompressedBatch,
    run: Callable[[], Result],
) -> Result:
    """Checks the arguments, and calls `run`, which writes the batch's tokens to the caches."""
    _check(op, weights, caches, batch)
    # The allocator counts the batch's tokens, so even a refused step is one that was missed.
    if (progress := progress_of(op, caches, batch)) is not None:
        progress.begin()
    check_hidden(op, hidden, None, weights.hidden_dim)
    require(op, Tensor, cos_sin=cos_sin)
    if torch.compiler.is_compiling():
        restore_states(caches, batch)
        return run()
    with Choosing(batch.chosen), in_order(op, weights, caches, batch, progress):
        return run()


def run_layer(
    weights: CompressedWeights,
    hidden: Tensor,
    cos_sin: Tensor,
    caches: CompressedCaches,
    batch: CompressedBatch,
    *,
    options: Options,
) -> Tensor:
    op = "CompressedAttention"

    def run() -> Tensor:
        out = hidden.new_empty(hidden.shape[0], shape_of(weights.out_up)[0])
        call = _step(op, weights, cos_sin, caches, batch, len(out), options)
        _layer([out, *_buffers(caches), *_choices(call)], hidden=hidden, out=out, **call)
        return out

    return _write(op, weights, hidden, cos_sin, caches, batch, run)


def compressed_prepare(
    hidden: Tensor,
    weights: CompressedWeights,
    cos_sin: Tensor,
    caches: CompressedCaches,
    batch: CompressedBatch,
) -> CompressedQueries:
    """Projects, normalises and rotates `hidden` [T, X]; compresses; writes the layer's caches."""
    op = "compressed_prepare"

    def run() -> CompressedQueries:
        tokens, empty = hidden.shape[0], hidden.new_empty
        queries = CompressedQueries(empty(tokens, weights.heads, weights.head_dim))
        if weights.indexer is not None and must_choose(weights, batch):
            heads = tokens, shape_of(weights.indexer.head_weights)[0]
            index = empty(*heads, weights.index_dim), empty(heads, dtype=torch.float32)
            queries = CompressedQueries(queries.q, *index)
        call = _step(op, weights, cos_sin, caches, batch, tokens, Options())
        _prepare([*queries, *_buffers(caches)], hidden=hidden, queries=queries, **call)
        return queries

    return _write(op, weights, hidden, cos_sin, caches, batch, run)


def compressed_attend(
    queries: CompressedQueries,
    weights: CompressedWeights,
    cos_sin: Tensor,
    caches: CompressedCaches,
    batch: CompressedBatch,
    *,
    round_probabilities: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """Values [T, H, D], from one softmax over the window, the entries and the sink."""
    op = "compressed_attend"
    require(op, CompressedQueries, queries=queries)
    require(op, Tensor, cos_sin=cos_sin)
    checked_shape(op, "queries.q", queries.q, "T, H, D")
    allow(op, Tensor, **{f"queries.{name}": x for name, x in queries._asdict().items()})
    require(op, bool, round_probabilities=round_probabilities, batch_invariant=batch_invariant)
    _check(op, weights, caches, batch)
    require_latest(op, progress_of(op, caches, batch))
    out = queries.q.new_empty(queries.q.shape)
    options = Options(round_probabilities=round_probabilities, batch_invariant=batch_invariant)
    call = _step(op, weights, cos_sin, caches, batch, len(out), options)
    _attend([out, *_choices(call)], queries=queries, out=out, **call)
    return out


def compressed_project_out(
    values: Tensor, weights: CompressedWeights, cos_sin: Tensor, positions: Tensor
) -> Tensor:
    """Rotates `values` [T, H, D] back by their tokens' `positions`, and projects them to [T, X]."""
    op = "compressed_project_out"
    require(op, Tensor, values=values, cos_sin=cos_sin, positions=positions)
    require(op, CompressedWeights, weights=weights)
    checked_shape(op, "values", values, "T, H, D", None, weights.heads, weights.head_dim)
    out = values.new_empty(*values.shape[:1], shape_of(weights.out_up)[0])
    _project_out(
        (out,), weights=weights, values=values, cos_sin=cos_sin, positions=positions, out=out
    )
    return out
