"""The attend stage as calls of operators, for back ends that have no C++. See src/layer."""

import torch
from torch import Tensor

from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch
from latenta.layer.heads import SPARSE_CHUNK, Heads, HeadWeights
from latenta.layer.indexer import Keys, Selection, select, visible_keys
from latenta.layer.options import Options
from latenta.layer.routing import Path, Route, Widths, routes_for
from latenta.ops.attention import merge_states, mla_decode
from latenta.ops.cache import read_cache, slots_of
from latenta.ops.sparse import sparse_mla
from latenta.weights.mla import MLAWeights


class Paths(Heads):
    """One layer in one step. The new keys must be in the cache before `values` is called."""

    def __init__(
        self, weights: MLAWeights | HeadWeights, cache: LatentCache, batch: Batch, options: Options
    ) -> None:
        super().__init__(weights, options)
        self.cache, self.batch = cache, batch
        widths = Widths(weights.latent_dim, weights.nope_dim, weights.value_dim, weights.top_k)
        self.routes = routes_for(batch, widths)
        self.sparse_routes = [route for route in self.routes if route.path is Path.SPARSE]

    def select(self, keys: Keys, q: Tensor, head_weights: Tensor) -> None:
        for route in self.sparse_routes:
            rows = route.tokens
            select(self.batch, route, keys, q[rows], head_weights[rows], self.selection[rows])

    @property
    def selection(self) -> Tensor:
        assert self.weights.top_k is not None
        slots: Tensor = self.batch.selections[self.weights.top_k]
        return slots

    def chosen(self, route: Route) -> Selection:
        slots = self.selection[route.tokens]
        counts = visible_keys(self.batch, route, len(slots)).clamp(0, slots.shape[1])
        return Selection(slots, counts)

    def values(self, q: Tensor, q_rope: Tensor, absorbed: bool) -> Tensor:
        """[T, H, V]"""
        values = q.new_empty(*q.shape[:2], self.weights.value_dim)
        for route in self.routes:
            in_latent = self.sparse if route.path is Path.SPARSE else self.absorbed
            rows, attend = route.tokens, in_latent if absorbed else self.attend
            values[rows] = attend(route, q[rows], q_rope[rows])
        return values

    def attend(self, route: Route, q_nope: Tensor, q_rope: Tensor) -> Tensor:
        if route.path is Path.ABSORBED:
            return self.absorbed(route, self.into_latent(q_nope), q_rope)
        if route.path is Path.SPARSE:
            chunks = (
                slice(start, start + SPARSE_CHUNK)
                for start in range(0, max(len(q_nope), 1), SPARSE_CHUNK)
            )
            return torch.cat(
                [self.sparse(route, self.into_latent(q_nope[x]), q_rope[x], x) for x in chunks]
            )
        if route.path is Path.CONTINUED:
            return self.continued(route, q_nope, q_rope)
        keys = read_cache(self.cache, self.batch.slots[route.tokens], out_dtype=q_nope.dtype)
        offsets = route.cu_seqlens_q
        return self.attend_expanded(q_nope, q_rope, keys, offsets, offsets).out

    def absorbed(self, route: Route, q_latent: Tensor, q_rope: Tensor) -> Tensor:
        state = mla_decode(
            q_latent,
            q_rope,
            self.cache,
            route.block_table,
            route.seq_lens,
            cu_seqlens_q=route.cu_seqlens_q,
            causal=self.batch.causal,
            window=self.weights.window,
            **self.softmax,
        )
        return self.out_of_latent(state.out)

    def sparse(
        self, route: Route, q_latent: Tensor, q_rope: Tensor, rows: slice = slice(None)
    ) -> Tensor:
        chosen = self.chosen(route)
        state = sparse_mla(
            q_latent,
            q_rope,
            self.cache,
            chosen.slots[rows],
            counts=chosen.counts[rows],
            **self.softmax,
        )
        return self.out_of_latent(state.out)

    def continued(self, route: Route, q_nope: Tensor, q_rope: Tensor) -> Tensor:
        length = self.batch.lengths[route.sequences[0]]
        context = length - len(q_nope) if self.batch.causal else length
        size = self.options.context_chunk
        chunks = [(start, min(start + size, context)) for start in range(0, context, size)]
        if context < length:
            chunks.append((context, length))
        if (window := self.weights.window) is not None:  # Its few keys are one chunk.
            chunks = [(max(context - window + self.batch.causal, 0), length)]
        total: AttentionState | None = None
        for start, end in chunks:
            offsets = route.cu_seqlens_q.new_tensor([0, end - start])
            places = torch.arange(start, end, device=offsets.device)
            slots = slots_of(places, route.block_table, self.batch.page_size, cu_seqlens=offsets)
            state = self.attend_expanded(
                q_nope,
                q_rope,
                read_cache(self.cache, slots, out_dtype=q_nope.dtype),
                route.cu_seqlens_q,
                offsets,
                causal=self.batch.causal and end == length,
                sink=None,
                out_dtype=torch.float32,
            )
            if total is not None:
                outs, lses = zip(total, state, strict=True)
                merge_states(outs, lses, out=state.out, lse=state.lse)
            total = state
        assert total is not None, "a continued sequence has keys"
        if (sink := self.weights.sink) is not None:
            total = merge_states([total.out], [total.lse], sink=sink)
        return total.out.to(q_nope.dtype)
