"""One MLA attention layer over a paged cache."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from latenta._arguments import require, require_count
from latenta._gradients import fail_in_backward
from latenta.attention import AttentionState, merge_states, mla_decode
from latenta.batch import Batch
from latenta.cache import LatentCache, read_cache, slots_of
from latenta.context_parallel import GridBatch
from latenta.context_parallel.layer import begin_layer, run_on_grid
from latenta.heads import CONTEXT_CHUNK, SPARSE_CHUNK, Fp8Heads, Heads, Options
from latenta.indexer import Indexer, Keys, Selection, require_selection
from latenta.preprocess import mla_preprocess
from latenta.projections import project
from latenta.routing import Path, Route, Widths, routes_for
from latenta.sparse import as_key_cache, sparse_mla
from latenta.weights import MLAWeights


class MLAAttention(torch.nn.Module):
    """From hidden states [T, D] to attention's projected output [T, D], caching the new tokens.

    A batch may mix prefill, chunked prefill and decode. Memory grows with the new tokens only:
    earlier context is expanded at most `context_chunk` tokens at a time.
    `round_probabilities` is that of `mla_decode`. With `fp8_bmm`, the layer keeps fp8 copies of
    W_uk and W_uv, and enters and leaves the latent space by `bmm_transpose_fp8`.
    """

    def __init__(
        self,
        weights: MLAWeights,
        *,
        context_chunk: int = CONTEXT_CHUNK,
        round_probabilities: bool = False,
        fp8_bmm: bool = False,
    ) -> None:
        super().__init__()
        require("MLAAttention", MLAWeights, weights=weights)
        require_count("MLAAttention", 1, context_chunk=context_chunk)
        require("MLAAttention", bool, round_probabilities=round_probabilities, fp8_bmm=fp8_bmm)
        self.weights = weights
        self.options = Options(
            context_chunk, round_probabilities, Fp8Heads.of(weights) if fp8_bmm else None
        )

    def forward(
        self,
        hidden: Tensor,
        cos_sin: Tensor | None,
        cache: LatentCache,
        batch: Batch | GridBatch,
        key_cache: LatentCache | Tensor | None = None,
    ) -> Tensor:
        """`key_cache` holds the keys of a layer's indexer, on pages like those of `cache`."""
        weights, options = self.weights, self.options
        with torch.no_grad():
            if isinstance(batch, GridBatch):
                world = begin_layer(weights, cache, key_cache, batch, options)
                share = batch.grid.decode_rank, batch.grid.decode_ranks
                self._check(hidden, cache, batch, share)
                own = self._keys(key_cache, cache)
                out = run_on_grid(
                    world, Heads(weights, options), hidden, cos_sin, cache, batch, own
                )
            else:
                require("MLAAttention", Batch, batch=batch)
                self._check(hidden, cache, batch, (0, 1))
                own = self._keys(key_cache, cache)
                keys = None if own is None else Keys(own, batch.block_table, batch.slots)
                out = run_layer(weights, hidden, cos_sin, cache, batch, options, keys)
        return fail_in_backward(out, [hidden])

    def _check(
        self, hidden: Tensor, cache: LatentCache, batch: Batch | GridBatch, share: tuple[int, int]
    ) -> None:
        op = "MLAAttention"
        require(op, Tensor, hidden=hidden)
        require(op, LatentCache, cache=cache)
        if batch.page_size != cache.page_size or batch.pages_needed > cache.pages:
            raise ValueError(
                f"{op}: batch must use the cache's {cache.pages} pages of {cache.page_size}, "
                f"got {batch.pages_needed} pages of {batch.page_size}"
            )
        if self.weights.head_share != share:
            raise ValueError(
                f"{op}: weights must be share {share} of the heads for this batch, as Grid.share "
                f"gives them, got share {self.weights.head_share}"
            )

    def _keys(self, given: LatentCache | Tensor | None, cache: LatentCache) -> LatentCache | None:
        op, indexer = "MLAAttention", self.weights.indexer
        if indexer is None and given is None:
            return None
        if indexer is None or given is None:
            raise ValueError(f"{op}: key_cache must be given exactly when the layer has an indexer")
        keys = as_key_cache(op, given, cache.dtype)
        expected = (cache.pages, cache.page_size, indexer.width, 0, cache.dtype, cache.rope.device)
        if (*keys.latent.shape, keys.rope_dim, keys.dtype, keys.rope.device) != expected:
            raise ValueError(
                f"{op}: key_cache must have the pages, dtype and device of cache, latent_dim="
                f"{indexer.width} and rope_dim=0, got {keys} on {keys.rope.device}"
            )
        return keys

    def extra_repr(self) -> str:
        return repr(self.weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MLAAttention:
        # The weights are views that another owner saves, not parameters; `.to()` still moves them.
        self.weights = self.weights.map(fn)
        if self.options.fp8_heads is not None:
            self.options = self.options._replace(fp8_heads=Fp8Heads.of(self.weights))
        return self


def run_layer(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    options: Options,
    keys: Keys | None = None,
) -> Tensor:
    top_k = weights.top_k
    routes = routes_for(
        batch, Widths(weights.latent_dim, weights.nope_dim, weights.value_dim, top_k)
    )
    sparse = [route for route in routes if route.path is Path.SPARSE]
    if sparse and weights.indexer is None:
        require_selection(batch.selections, top_k)
    absorb = (
        len(routes) == 1
        and options.fp8_heads is None
        and (routes[0].path is Path.ABSORBED or (bool(sparse) and len(hidden) <= SPARSE_CHUNK))
    )
    q, q_rope, q_inner = mla_preprocess(
        hidden,
        weights,
        cos_sin,
        batch.positions,
        cache,
        batch.slots,
        absorb=absorb,
        query_scale=batch.query_scale,
    )
    if weights.indexer is not None:
        assert keys is not None
        assert q_inner is not None
        assert top_k is not None
        indexer = Indexer(
            weights.indexer, hidden, cos_sin if weights.rope_dim else None, batch, keys
        )
        batch.selections[top_k] = {
            tuple(x.sequences): indexer.select(x, q_inner, top_k) for x in sparse
        }
    step = _Step(weights, cache, batch, options)
    if absorb:
        values = (step.sparse if sparse else step.absorbed)(routes[0], q, q_rope)
    elif len(routes) == 1:
        values = step.attend(routes[0], q, q_rope)
    else:
        values = q.new_empty(*q.shape[:2], weights.value_dim)
        for route in routes:
            values[route.tokens] = step.attend(route, q[route.tokens], q_rope[route.tokens])
    del q, q_rope
    return project(values.flatten(1), weights.out)


class _Step(Heads):
    """The paths from queries to values [T, H, V]. The new keys are in the cache already."""

    def __init__(
        self, weights: MLAWeights, cache: LatentCache, batch: Batch, options: Options
    ) -> None:
        super().__init__(weights, options)
        self.cache, self.batch = cache, batch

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
