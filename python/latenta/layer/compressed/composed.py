"""A compressed layer as calls of other operators, for back ends that have no C++. See src/layer."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.types import CompressedQueries, HeadNorm
from latenta.backends.pytorch.compress import Places, cache_entries
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment
from latenta.layer.composed import copy_results
from latenta.layer.indexer import best_keys
from latenta.ops.cache import write_cache
from latenta.ops.compress import compress
from latenta.ops.project import project, project_heads
from latenta.ops.rope import mrope
from latenta.ops.sparse import sparse_mla, topk_indices
from latenta.reference.rope import normed
from latenta.weights.compressed import CompressedWeights, CompressorWeights
from latenta.weights.projections import AnyProjection, as_input, shape_of

_CHUNK = 2048  # Tokens whose queries are alive at once


def _projected(x: Tensor, projection: AnyProjection, dtype: torch.dtype) -> Tensor:
    return project(as_input(x, projection), projection, out_dtype=dtype)


def _rotated(heads: Tensor, cos_sin: Tensor, positions: Tensor, **options: Any) -> Tensor:
    first = heads.shape[2] - cos_sin.shape[1]
    mrope(heads, None, positions, cos_sin, pairing="adjacent", first_channel=first, **options)
    return heads


def _project_out(
    weights: CompressedWeights,
    values: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = shape_of(weights.out_down)
    grouped = _rotated(values, cos_sin, positions, inverse=True).view(
        len(values), weights.groups, width
    )
    inner = project_heads(grouped, weights.out_down, range(rows // weights.groups), False)
    return _projected(inner.flatten(1), weights.out_up, dtype)


class _Stages:
    def __init__(self, layer: dict[str, Any], step: dict[str, Any], tokens: int) -> None:
        self.given = given = layer | layer["caches"] | step
        self.weights: CompressedWeights = layer["weights"]
        self.window, self.cos_sin, self.longest = given["window"], step["cos_sin"], step["longest"]
        places = Places.of(given["seq_lens"], given["cu_seqlens_q"], tokens, self.longest)
        capacity = given["window_table"].shape[1] * self.window.page_size
        needed = places.length.minimum(places.new + self.weights.window - 1)
        self.places = places._replace(bad=places.bad | (needed > capacity))
        self.positions = places.place if given["positions"] is None else given["positions"]
        self.entries = self.longest // self.weights.rate if self.weights.rate else 0
        self.must_choose = self.entries > (self.weights.top_k or math.inf)
        if self.entries:  # Memory follows the table, however generous `longest` is.
            held = given["entry_table"].shape[1] * given["entries"].page_size
            self.entries = max(min(self.entries, held), 1)
        self.window_size = max(min(self.weights.window, self.longest, capacity), 1)
        self.chunks = [slice(first, first + _CHUNK) for first in range(0, tokens, _CHUNK)]

    def write_caches(self, hidden: Tensor) -> None:
        weights, given, indexer = self.weights, self.given, self.weights.indexer
        kv = _projected(hidden, weights.kv, hidden.dtype)
        _rotated(kv[:, None], self.cos_sin, self.positions, q_norm=weights.kv_norm)
        own = self.places.place[:, None], given["window_table"], self.window.latent
        write_cache(kv, kv[:, :0], self.window, self.places.slots(*own, ring=True)[:, 0])
        if weights.compressor is not None:
            self._compress(hidden, weights.compressor, "entries", given["state"], kv)
        if indexer is not None and indexer.compressor is not None:
            self._compress(hidden, indexer.compressor, "keys", given["key_state"], None)
        if indexer is not None and indexer.k is not None and indexer.k_norm is not None:
            keys = normed(_projected(kv, indexer.k, torch.float32), indexer.k_norm)
            pages = given["keys"], given["entry_table"]
            angles = self.cos_sin, given["entry_positions"]
            cache_entries(keys, self.places, weights.rate, angles, *pages)

    def _compress(
        self, hidden: Tensor, own: CompressorWeights, cache: str, state: Any, unturned: Any
    ) -> None:
        given, dtype = self.given, torch.float32 if state is None else state.dtype
        compress(
            _projected(hidden, own.values, dtype),
            None if own.gates is None else _projected(hidden, own.gates, dtype),
            self.cos_sin,
            given[cache],
            *(given[name] for name in ("entry_table", "seq_lens", "cu_seqlens_q")),
            rate=self.weights.rate,
            norm=own.norm,
            overlap=own.overlap,
            position_bias=own.position_bias,
            state=state,
            state_table=given["state_table"],
            positions=given["entry_positions"],
            unturned=unturned,
        )

    def queries(self, hidden: Tensor, rows: slice) -> CompressedQueries:
        weights, x, angles = self.weights, hidden[rows], (self.cos_sin, self.positions[rows])
        inner = _projected(x, weights.q_down, x.dtype)
        _rotated(inner[:, None], self.cos_sin[:, :0], angles[1], q_norm=weights.q_norm)
        q = _projected(inner, weights.q_up, x.dtype).unflatten(1, (weights.heads, -1))
        norm = None if weights.head_eps is None else HeadNorm(None, weights.head_eps)
        _rotated(q, *angles, q_norm=norm)
        if weights.indexer is None or not self.must_choose:
            return CompressedQueries(q)
        index_q = _projected(inner, weights.indexer.q, x.dtype).unflatten(
            1, (-1, weights.index_dim)
        )
        head_weights = _projected(x, weights.indexer.head_weights, torch.float32)
        return CompressedQueries(q, _rotated(index_q, *angles), head_weights)

    def attend(self, queries: CompressedQueries, rows: slice, dtype: torch.dtype) -> Tensor:
        weights, given, q = self.weights, self.given, queries.q
        places = Places(*(x[rows] for x in self.places))
        end = places.place[:, None] + 1

        def slots(listed: Tensor, end: Tensor, cache: LatentCache, table: str) -> Tensor:
            own = listed.where(listed < end, -1), given[table], cache.latent
            return places.slots(*own, ring=table == "window_table")

        size = (
            weights.window if given["window_sizes"] is None else given["window_sizes"][rows, None]
        )
        steps = torch.arange(self.window_size, device=q.device)
        window = slots((end - size).clamp(min=0) + steps, end, self.window, "window_table")
        segments = []
        if self.entries:
            cache, visible = given["entries"], end // weights.rate
            listed = torch.arange(self.entries, device=q.device).expand(len(q), -1)
            if self.must_choose:
                listed = self._selection(queries, rows, visible[:, 0]).long()
            segments.append(Segment(cache, slots(listed, visible, cache, "entry_table")))
        options = {name: given[name] for name in ("round_probabilities", "batch_invariant")}
        options |= {"scale": weights.scale, "sink": weights.sink}
        options |= {"segments": segments, "out_dtype": dtype, "lse": False}
        return sparse_mla(q, q[..., :0], self.window, window, **options).out

    def _selection(self, queries: CompressedQueries, rows: slice, visible: Tensor) -> Tensor:
        given, (_, q, head_weights), top_k = self.given, queries, self.weights.top_k or 0
        out: Tensor = given["selection"]
        out = (
            visible.new_empty(len(visible), top_k, dtype=torch.int32) if out is None else out[rows]
        )
        if q is None or head_weights is None:
            return out
        pages = (
            given["keys"],
            given["entry_table"],
            given["seq_lens"] // self.weights.rate,
        )

        def narrow(scores: Tensor, some: slice) -> None:
            if self.weights.candidates is not None:
                self._narrow(scores, visible[some], given["candidates"][rows][some])

        offsets = given["cu_seqlens_q"] - rows.start
        best_keys(q, head_weights, pages, offsets, visible, self.entries, out, narrow)
        return out

    def _narrow(self, scores: Tensor, visible: Tensor, kept: Tensor) -> None:
        assert self.weights.candidates is not None
        size, count, picks = self.weights.candidates
        blocks = -(-self.entries // size)
        if picks:
            best = pad(scores, (0, -self.entries % size)).unflatten(1, (blocks, size)).amax(2)
            seen = -(-visible // size)
            newest = torch.arange(blocks, device=best.device) == seen[:, None] - 1
            topk_indices(best.masked_fill_(newest, math.inf), seen, count, out=kept)
            return
        others = scores.new_ones(len(scores), blocks + 1, dtype=torch.bool)
        others.scatter_(1, kept.long().where((kept >= 0) & (kept < blocks), blocks), False)
        scores.masked_fill_(others.repeat_interleave(size, 1)[:, : self.entries], -math.inf)


def compressed_prepare(hidden: Tensor, queries: CompressedQueries, **call: Any) -> None:
    stages = _Stages(**call, tokens=len(hidden))
    stages.write_caches(hidden)
    copy_results(queries, stages.queries(hidden, slice(None)))


def compressed_attend(queries: CompressedQueries, out: Tensor, **call: Any) -> None:
    stages = _Stages(**call, tokens=len(out))
    for rows in stages.chunks:
        own: Any = [None if x is None else x[rows] for x in queries]
        out[rows] = stages.attend(CompressedQueries(*own), rows, out.dtype)


def compressed_project_out(
    weights: CompressedWeights, values: Tensor, cos_sin: Tensor, positions: Tensor, out: Tensor
) -> None:
    values = values.clone(memory_format=torch.contiguous_format)
    out.copy_(_project_out(weights, values, cos_sin, positions, out.dtype))


def compressed_layer(hidden: Tensor, out: Tensor, **call: Any) -> None:
    stages = _Stages(**call, tokens=len(hidden))
    stages.write_caches(hidden)
    for rows in stages.chunks:
        values = stages.attend(stages.queries(hidden, rows), rows, hidden.dtype)
        angles = stages.cos_sin, stages.positions[rows]
        out[rows] = _project_out(stages.weights, values, *angles, out.dtype)
