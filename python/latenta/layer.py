"""One MLA attention layer over a paged cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latenta._arguments import require, require_count
from latenta._autocast import under_autocast, without_autocast
from latenta._gradients import fail_in_backward
from latenta._staleness import fingerprint, refresh
from latenta.batch import Batch
from latenta.cache import LatentCache
from latenta.context_parallel import GridBatch
from latenta.context_parallel.layer import begin_layer, run_on_grid
from latenta.heads import CONTEXT_CHUNK, Fp8Heads, Options
from latenta.indexer import Indexer, Keys
from latenta.paths import Paths
from latenta.preprocess import mla_preprocess
from latenta.projections import project
from latenta.sparse import as_key_cache
from latenta.weights import MLAWeights


class MLAAttention(torch.nn.Module):
    """From hidden states [T, D] to attention's projected output [T, D], caching the new tokens.

    A batch may mix prefill, chunked prefill and decode. Memory grows with the new tokens only:
    earlier context is expanded at most `context_chunk` tokens at a time.
    `round_probabilities` is that of `mla_decode`. With `fp8_bmm`, the layer keeps fp8 copies of
    W_uk and W_uv, and enters and leaves the latent space by `bmm_transpose_fp8`.

    Under autocast it computes in the cache's dtype, and answers in that of `hidden`.
    """

    _fp8_heads_from: object = None  # The state of `kv_up` of which they are copies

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
        self.options = Options(context_chunk, round_probabilities)
        if fp8_bmm:
            self._copy_fp8_heads()

    def forward(
        self,
        hidden: Tensor,
        cos_sin: Tensor | None,
        cache: LatentCache,
        batch: Batch | GridBatch,
        key_cache: LatentCache | Tensor | None = None,
    ) -> Tensor:
        """`key_cache` holds the keys of a layer's indexer, on pages like those of `cache`."""
        if not torch.compiler.is_compiling():
            self._follow_weights()
        given = hidden
        if isinstance(hidden, Tensor) and isinstance(cache, LatentCache) and under_autocast(hidden):
            hidden = hidden.to(cache.dtype)
        weights, options = self.weights, self.options
        with torch.no_grad(), without_autocast(weights.q_up.weight):
            if isinstance(batch, GridBatch):
                world = begin_layer(weights, cache, key_cache, batch, options)
                share = batch.grid.decode_rank, batch.grid.decode_ranks
                self._check(hidden, cache, batch, share)
                own = self._keys(key_cache, cache)
                out = run_on_grid(world, weights, options, hidden, cos_sin, cache, batch, own)
            else:
                require("MLAAttention", Batch, batch=batch)
                self._check(hidden, cache, batch, (0, 1))
                own = self._keys(key_cache, cache)
                keys = None if own is None else Keys(own, batch.block_table, batch.slots)
                values = attend_layer(weights, hidden, cos_sin, cache, batch, options, keys)
                out = project(values.flatten(1), weights.out)
        return fail_in_backward(out if given is hidden else out.to(given.dtype), [given])

    def allocate_caches(
        self, pages: int, page_size: int, *, quant: str | None = None
    ) -> tuple[LatentCache, LatentCache | None]:
        """A `cache` and a `key_cache` for this layer; the second is None without an indexer."""
        weights, indexer = self.weights, self.weights.indexer
        like: dict[str, Any] = {"dtype": weights.dtype, "device": weights.q_up.weight.device}
        allocate = partial(LatentCache.allocate, pages, page_size, **like)
        return (
            allocate(latent_dim=weights.latent_dim, rope_dim=weights.rope_dim, quant=quant),
            None if indexer is None else allocate(latent_dim=indexer.width, rope_dim=0),
        )

    def _follow_weights(self) -> None:
        source = self.weights.source
        if source is not None and (renewed := source.renewed(self.weights)) is not None:
            self.weights = renewed
        if self.options.fp8_heads is not None and self._state_of_kv_up() != self._fp8_heads_from:
            self._copy_fp8_heads()

    def _state_of_kv_up(self) -> object:
        refresh(*self.weights.kv_up)
        return [fingerprint(x) for x in self.weights.kv_up if x is not None]

    def _copy_fp8_heads(self) -> None:
        self.options = self.options._replace(fp8_heads=Fp8Heads.of(self.weights))
        self._fp8_heads_from = self._state_of_kv_up()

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
        source, self.weights = self.weights.source, self.weights.map(fn)
        object.__setattr__(self.weights, "source", source and source.copied())
        if self.options.fp8_heads is not None:
            self._copy_fp8_heads()
        return self


def attend_layer(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    options: Options,
    keys: Keys | None = None,
) -> Tensor:
    """All but the output projection: [T, H, V]."""
    paths = Paths(weights, cache, batch, options)
    if weights.indexer is None:
        paths.require_earlier_selection()
    absorb = paths.takes_absorbed_queries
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
        angles = cos_sin if weights.rope_dim else None
        paths.select(Indexer(weights.indexer, hidden, angles, batch, keys), q_inner)
    return paths.values(q, q_rope, absorb)
