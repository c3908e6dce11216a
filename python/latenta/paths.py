"""The paths from a batch's queries to its values."""

import torch
from torch import Tensor

from latenta.attention import AttentionState, merge_states, mla_decode
from latenta.batch import Batch
from latenta.cache import LatentCache, read_cache, slots_of
from latenta.heads import SPARSE_CHUNK, Heads, HeadWeights, Options
from latenta.indexer import Indexer, Selection, require_selection
from latenta.routing import Path, Route, Widths, routes_for
from latenta.sparse import sparse_mla
from latenta.weights import MLAWeights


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

    @property
    def takes_absorbed_queries(self) -> bool:
        """Whether all tokens go to the latent space at once, so `mla_preprocess` may take them."""
        if len(self.routes) != 1 or self.options.fp8_heads is not None:
            return False
        few = len(self.batch.slots) <= SPARSE_CHUNK
        return self.routes[0].path is Path.ABSORBED or (bool(self.sparse_routes) and few)

    def require_earlier_selection(self) -> None:
        if self.sparse_routes:
            require_selection(self.batch.selections, self.weights.top_k)

    def select(self, indexer: Indexer, q_inner: Tensor | None) -> None:
        top_k = self.weights.top_k
        assert top_k is not None
        assert q_inner is not None
        self.batch.selections[top_k] = {
            tuple(x.sequences): indexer.select(x, q_inner, top_k) for x in self.sparse_routes
        }

    def values(self, q: Tensor, q_rope: Tensor, absorbed: bool) -> Tensor:
        """[T, H, V]"""
        if absorbed:
            return (self.sparse if self.sparse_routes else self.absorbed)(self.routes[0], q, q_rope)
        if len(self.routes) == 1:
            return self.attend(self.routes[0], q, q_rope)
        values = q.new_empty(*q.shape[:2], self.weights.value_dim)
        for route in self.routes:
            values[route.tokens] = self.attend(route, q[route.tokens], q_rope[route.tokens])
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
        keys = read_cache(self.cache, self.batch.slots[route.tokens])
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
            **self.softmax,
        )
        return self.out_of_latent(state.out)

    def sparse(
        self, route: Route, q_latent: Tensor, q_rope: Tensor, rows: slice = slice(None)
    ) -> Tensor:
        assert self.weights.top_k is not None
        chosen: Selection = self.batch.selections[self.weights.top_k][tuple(route.sequences)]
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
        total: AttentionState | None = None
        for start, end in chunks:
            offsets = route.cu_seqlens_q.new_tensor([0, end - start])
            places = torch.arange(start, end, device=offsets.device)
            slots = slots_of(places, route.block_table, self.batch.page_size, cu_seqlens=offsets)
            state = self.attend_expanded(
                q_nope,
                q_rope,
                read_cache(self.cache, slots),
                route.cu_seqlens_q,
                offsets,
                causal=start == context,
                out_dtype=torch.float32,
            )
            if total is not None:
                outs, lses = zip(total, state, strict=True)
                merge_states(outs, lses, out=state.out, lse=state.lse)
            total = state
        assert total is not None, "a continued sequence has keys"
        return total.out.to(q_nope.dtype)
