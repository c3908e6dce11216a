"""The attend stage as calls of operators, for back ends that have no C++. See src/layer/mla."""

from typing import Any

import torch
from torch import Tensor

from latenta._core.types import CacheRows
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch, visible_lengths
from latenta.layer.heads import Heads
from latenta.layer.indexer import Keys, best_keys, tokens_of_groups
from latenta.layer.routing import Path, Route
from latenta.ops.attention import mla_decode
from latenta.ops.cache import read_cache, slots_of


class Attend:
    """The caches must hold the step's new keys already."""

    def __init__(self, heads: Heads, cache: LatentCache, batch: Batch, keys: Keys | None) -> None:
        self.heads, self.weights = heads, heads.weights
        self.cache, self.batch, self.keys = cache, batch, keys

    def run(self, routes: list[Route]) -> Tensor:
        """Returns the values [T, H, V]."""
        paths = {
            Path.ABSORBED: self._absorbed,
            Path.FRESH: self._fresh,
            Path.CONTINUED: self._continued,
            Path.SPARSE: self._sparse,
        }
        for route in routes:
            paths[route.path](route)
        return self.heads.gated_values()

    def _read(self, slots: Tensor) -> CacheRows:
        return read_cache(self.cache, slots, out_dtype=self.heads.values.dtype)

    def _absorbed(self, route: Route) -> None:
        pages = self.cache, route.block_table, route.seq_lens
        options: dict[str, Any] = {"cu_seqlens_q": route.cu_seqlens_q, "causal": self.batch.causal}
        more = {"sink": self.weights.sink, "window": self.weights.window, **self.heads.softmax}
        more["lse"] = False
        self.heads.in_latent_space(
            route.tokens, lambda q, q_rope: mla_decode(q, q_rope, *pages, **options | more).out
        )

    def _fresh(self, route: Route) -> None:
        heads, rows, offsets = self.heads, route.tokens, route.cu_seqlens_q
        keys = self._read(self.batch.slots[rows])
        heads.expanded(
            rows, keys, offsets, offsets, sink=self.weights.sink, out=heads.values[rows], lse=False
        )

    def _continued(self, route: Route) -> None:
        heads, rows, causal = self.heads, route.tokens, self.batch.causal
        length, size = self.batch.lengths[route.sequences[0]], heads.options.context_chunk
        context = length - (rows.stop - rows.start) * causal
        chunks = [(start, min(start + size, context)) for start in range(0, context, size)]
        if context < length:
            chunks.append((context, length))
        if (window := self.weights.window) is not None:  # Its few keys are one chunk.
            chunks = [(max(context - window + causal, 0), length)]

        def keys(start: int, end: int) -> tuple[CacheRows, Tensor, Tensor]:
            offsets = route.cu_seqlens_q.new_tensor([0, end - start])
            places = torch.arange(start, end, device=offsets.device)
            slots = slots_of(places, route.block_table, self.batch.page_size, cu_seqlens=offsets)
            return self._read(slots), route.cu_seqlens_q, offsets

        *earlier, last = chunks
        first = keys(*chunks[0])
        total = heads.expanded(rows, *first, causal=causal and not earlier, out_dtype=torch.float32)
        for chunk in chunks[1:]:
            heads.add_expanded(total, rows, *keys(*chunk), causal=causal and chunk == last)
        heads.finish(rows, total)

    def _sparse(self, route: Route) -> None:
        slots = self.batch.selections[self.weights.top_k or 0][route.tokens]
        visible = visible_lengths(route.seq_lens, route.cu_seqlens_q, len(slots), self.batch.causal)
        self._select(route, visible, slots)
        self.heads.sparse(route.tokens.start, self.cache, slots, visible.clamp(0, slots.shape[1]))

    def _select(self, route: Route, visible: Tensor, out: Tensor) -> None:
        """A layer with an indexer writes the slots that its tokens choose to `out` [T, top_k]."""
        batch, keys, indexer, queries = (
            self.batch,
            self.keys,
            self.weights.indexer,
            self.heads.queries,
        )
        if (
            keys is None
            or indexer is None
            or queries.index_q is None
            or queries.index_weights is None
        ):
            return
        if batch.decode_only:  # A captured step may be replayed with any lengths.
            table, width = keys.block_table, batch.capacity
        else:
            table = keys.block_table[route.sequences[0] : route.sequences[-1] + 1]
            width = max(batch.lengths[b] for b in route.sequences)
        top_k, rate, lengths = out.shape[1], indexer.rate, route.seq_lens
        # With no more than top_k keys all are taken, so none is scored.
        pages = keys.cache, table, lengths * (lengths > top_k) // rate
        index = queries.index_q[route.tokens], queries.index_weights[route.tokens]
        places = out.new_empty(len(out), top_k // rate, dtype=torch.int32)
        best_keys(*index, pages, route.cu_seqlens_q, visible // rate, width // rate, places)
        if rate > 1:
            places = tokens_of_groups(places, visible[:, None], rate)
        offsets, table = route.cu_seqlens_q * top_k, route.block_table
        slots_of(places.flatten(), table, batch.page_size, cu_seqlens=offsets, out=out.view(-1))
