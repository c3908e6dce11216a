"""One MLA attention layer over a paged cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, require_count
from latenta._core.autocast import without_autocast
from latenta._core.staleness import fingerprint
from latenta.cache.paged import LatentCache, as_key_cache
from latenta.layer.batch import Batch, SpreadBatch
from latenta.layer.history import Progress, is_tracked
from latenta.layer.indexer import Keys, PooledKeys
from latenta.layer.options import CONTEXT_CHUNK, Options
from latenta.layer.shell import Shell, check_hidden
from latenta.layer.stages import run_layer
from latenta.weights.fp8_heads import Fp8Heads
from latenta.weights.mla import MLAWeights


class MLAAttention(Shell[MLAWeights]):
    """From hidden states [T, D] to attention's projected output [T, D], caching the new tokens.

    A batch may mix prefill, chunked prefill and decode. Memory grows with the new tokens only:
    earlier context is expanded at most `context_chunk` tokens at a time.
    `round_probabilities`, `batch_invariant` and `integer_products` are those of `mla_decode`. With
    `fp8_bmm`, the layer keeps fp8 copies of W_uk and W_uv, and enters and leaves the latent space
    by `bmm_transpose_fp8`. With `prepare`, it runs on `prepared`, a copy of its matrices.

    Under autocast it computes in the cache's dtype, and answers in that of `hidden`.
    """

    _op = "MLAAttention"
    _fp8_heads_from: object = None  # The state of `kv_up` of which they are copies

    def __init__(
        self,
        weights: MLAWeights,
        *,
        context_chunk: int = CONTEXT_CHUNK,
        round_probabilities: bool = False,
        fp8_bmm: bool = False,
        batch_invariant: bool = False,
        integer_products: bool = False,
        prepare: bool = False,
    ) -> None:
        require_count(self._op, 1, context_chunk=context_chunk)
        require(self._op, bool, fp8_bmm=fp8_bmm)
        options = Options(
            context_chunk,
            round_probabilities,
            batch_invariant=batch_invariant,
            integer_products=integer_products,
        )
        super().__init__(MLAWeights, weights, options, prepare)
        if fp8_bmm:
            self._copy_fp8_heads()

    def forward(
        self,
        hidden: Tensor,
        cos_sin: Tensor | None,
        cache: LatentCache,
        batch: Batch | SpreadBatch,
        key_cache: LatentCache | PooledKeys | Tensor | None = None,
    ) -> Tensor:
        """`key_cache` holds the keys of a layer's indexer, on pages like those of `cache`."""
        return self._run(hidden, cache, (cos_sin, cache, batch, key_cache))

    def _step(
        self,
        weights: MLAWeights,
        hidden: Tensor,
        cos_sin: Tensor | None,
        cache: LatentCache,
        batch: Any,
        key_cache: Any,
    ) -> Tensor:
        step = weights, hidden, cos_sin, cache, batch
        if isinstance(batch, SpreadBatch):
            from latenta.context_parallel.layer import run_on_grid

            with without_autocast(weights.q_up.weight):
                return run_on_grid(*step, self.options, partial(_check, *step, key_cache))
        if not isinstance(batch, Batch) or batch.origin is None or not is_tracked(cache):
            return run_layer(*step, _check(*step, key_cache), self.options)
        with Progress(self._op, cache, batch.origin, any_order=True):
            return run_layer(*step, _check(*step, key_cache), self.options)

    def allocate_caches(
        self, pages: int, page_size: int, *, quant: str | None = None
    ) -> tuple[LatentCache, Any]:
        """A `cache` and a `key_cache` for this layer; the second is None without an indexer.

        It is a `LatentCache`, or `PooledKeys` for an indexer that pools.
        """
        weights, indexer = self.weights, self.weights.indexer
        like: dict[str, Any] = {"dtype": weights.dtype, "device": weights.q_up.weight.device}

        def allocate(size: int, latent: int, rope: int, **more: Any) -> LatentCache:
            return LatentCache.allocate(
                pages, size, latent_dim=latent, rope_dim=rope, **like | more
            )

        cache = allocate(page_size, weights.latent_dim, weights.rope_dim, quant=quant)
        if indexer is None:
            return cache, None
        if page_size % indexer.rate:
            raise ValueError(
                f"MLAAttention: page_size must be a multiple of the {indexer.rate} tokens that an "
                f"index key pools, got {page_size}"
            )
        keys = allocate(page_size // indexer.rate, indexer.width, 0)
        if indexer.pooling is None:
            return cache, keys
        return cache, PooledKeys(keys, torch.zeros(pages, page_size, 2 * indexer.width, **like))

    def _current_weights(self) -> MLAWeights:
        weights = super()._current_weights()
        may_be_stale = self.options.fp8_heads is not None and not torch.compiler.is_compiling()
        if may_be_stale and self._state_of_kv_up() != self._fp8_heads_from:
            self._copy_fp8_heads()
        return weights

    def _state_of_kv_up(self) -> object:
        return [fingerprint(x) for x in self.weights.kv_up if x is not None]

    def _copy_fp8_heads(self) -> None:
        self.options = self.options._replace(fp8_heads=Fp8Heads.of(self.weights))
        self._fp8_heads_from = self._state_of_kv_up()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MLAAttention:
        super()._apply(fn, recurse)
        if self.options.fp8_heads is not None:
            self._copy_fp8_heads()
        return self


def _check(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Any,
    key_cache: Any,
    share: tuple[int, int] = (0, 1),
) -> Keys | None:
    """Checks what the operator cannot, and returns where the index keys are stored."""
    op = MLAAttention._op
    if not (type(cos_sin) is Tensor and type(cache) is LatentCache and type(batch) is Batch):
        allow(op, Tensor, cos_sin=cos_sin)
        require(op, LatentCache, cache=cache)
        require(op, SpreadBatch if isinstance(batch, SpreadBatch) else Batch, batch=batch)
    is_local = isinstance(batch, Batch)
    check_hidden(op, hidden, batch.slots.shape[0] if is_local else None, weights.hidden_dim)
    pages, page_size, _ = cache.latent.shape
    if batch.page_size != page_size or batch.pages_needed > pages:
        raise ValueError(
            f"{op}: batch must use the cache's {pages} pages of {page_size}, "
            f"got {batch.pages_needed} pages of {batch.page_size} as its pages_needed and "
            "page_size"
        )
    if weights.head_share != share:
        raise ValueError(
            f"{op}: weights must be share {share} of the heads for this batch, as Grid.share "
            f"gives them, got share {weights.head_share}"
        )
    indexer, state = weights.indexer, None
    if indexer is None and key_cache is None:
        return None
    if indexer is None or key_cache is None:
        raise ValueError(f"{op}: key_cache must be given exactly when the layer has an indexer")
    if indexer.pooling is not None:
        require(op, PooledKeys, key_cache=key_cache)
        key_cache, state = key_cache
        require(op, Tensor, **{"key_cache.state": state})
        if state.shape[:2] != (pages, page_size):
            raise ValueError(
                f"{op}: key_cache.state must have the pages of cache, got {list(state.shape)}"
            )
    keys, device = as_key_cache(op, key_cache, cache.dtype), cache.rope.device
    found = keys.pages, keys.page_size * indexer.rate, keys.latent_dim, keys.rope_dim, keys.dtype
    if found != (pages, page_size, indexer.width, 0, cache.dtype) or keys.rope.device != device:
        raise ValueError(
            f"{op}: key_cache must have the pages, dtype and device of cache, latent_dim="
            f"{indexer.width} and rope_dim=0, got {keys} on {keys.rope.device}"
        )
    # A grid has several tables, and takes only the cache from this.
    places: Any = (batch.block_table, batch.slots) if is_local else (None, None)
    return Keys(keys, places[0], places[1], state)
