"""One MLA attention layer over a paged cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, require_count, shape_of
from latenta._core.autocast import under_autocast, without_autocast
from latenta._core.gradients import fail_in_backward
from latenta._core.staleness import fingerprint
from latenta.cache.paged import LatentCache, as_key_cache
from latenta.layer.batch import Batch, SpreadBatch
from latenta.layer.history import Progress, is_replayed
from latenta.layer.indexer import Keys, PooledKeys
from latenta.layer.options import CONTEXT_CHUNK, Options
from latenta.layer.shell import Shell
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
        super().__init__()
        require("MLAAttention", MLAWeights, weights=weights)
        require_count("MLAAttention", 1, context_chunk=context_chunk)
        self.weights = weights
        self.options = Options(
            context_chunk,
            round_probabilities,
            batch_invariant=batch_invariant,
            integer_products=integer_products,
        )
        require("MLAAttention", bool, **self.options.switches, fp8_bmm=fp8_bmm, prepare=prepare)
        if prepare:
            self._prepare()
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
        given = hidden
        if isinstance(hidden, Tensor) and isinstance(cache, LatentCache) and under_autocast(hidden):
            hidden = hidden.to(cache.dtype)
        if not torch.is_grad_enabled():
            out = self._run(hidden, cos_sin, cache, batch, key_cache)
            return out if given is hidden else out.to(given.dtype)
        with torch.no_grad():
            out = self._run(hidden, cos_sin, cache, batch, key_cache).to(given.dtype)
        return fail_in_backward(out, [given])

    def _run(
        self, hidden: Tensor, cos_sin: Tensor | None, cache: LatentCache, batch: Any, key_cache: Any
    ) -> Tensor:
        is_usual = isinstance(batch, Batch) and isinstance(cache, LatentCache)
        if not is_usual or is_replayed(cache) or batch._origin is None:
            return self._step(hidden, cos_sin, cache, batch, key_cache)
        with Progress("MLAAttention", cache, batch._origin, any_order=True):
            return self._step(hidden, cos_sin, cache, batch, key_cache)

    def _step(
        self, hidden: Tensor, cos_sin: Tensor | None, cache: LatentCache, batch: Any, key_cache: Any
    ) -> Tensor:
        weights = self._current_weights()
        if not isinstance(batch, SpreadBatch):
            self._check(hidden, cos_sin, cache, batch, (0, 1))
            own, keys = self._keys(key_cache, cache), None
            if own is not None and weights.indexer is not None:
                state = key_cache.state if weights.indexer.pooling else None
                keys = Keys(own, batch.block_table, batch.slots, weights.indexer.rate, state)
            return run_layer(weights, hidden, cos_sin, cache, batch, self.options, keys)

        def check(share: tuple[int, int]) -> LatentCache | None:
            self._check(hidden, cos_sin, cache, batch, share)
            return self._keys(key_cache, cache)

        with without_autocast(weights.q_up.weight):
            from latenta.context_parallel.layer import run_on_grid

            spread: Any = batch
            return run_on_grid(
                weights, self.options, hidden, cos_sin, cache, spread, key_cache, check
            )

    def release_weights(self) -> None:
        """Keeps only the prepared copy, so that the matrices it was made from can be freed."""
        if self.prepared is None:
            raise ValueError("MLAAttention: release_weights needs a layer with prepare=True")
        self._current_weights()
        self.weights = self.prepared.release()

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

    def _keeps_copies(self) -> bool:
        return super()._keeps_copies() or self.options.fp8_heads is not None

    def _state_of_kv_up(self) -> object:
        return [fingerprint(x) for x in self.weights.kv_up if x is not None]

    def _copy_fp8_heads(self) -> None:
        self.options = self.options._replace(fp8_heads=Fp8Heads.of(self.weights))
        self._fp8_heads_from = self._state_of_kv_up()

    def _check(
        self, hidden: Tensor, cos_sin: Any, cache: LatentCache, batch: Any, share: tuple[int, int]
    ) -> None:
        op = "MLAAttention"
        is_usual = type(hidden) is type(cos_sin) is Tensor and type(cache) is LatentCache
        if not (is_usual and type(batch) is Batch):
            require(op, Tensor, hidden=hidden)
            allow(op, Tensor, cos_sin=cos_sin)
            require(op, LatentCache, cache=cache)
            require(op, SpreadBatch if isinstance(batch, SpreadBatch) else Batch, batch=batch)
        tokens = len(batch.slots) if isinstance(batch, Batch) else None
        shape_of(op, "hidden", hidden, "T, D", tokens, self.weights.hidden_dim)
        if batch.page_size != cache.page_size or batch.pages_needed > cache.pages:
            raise ValueError(
                f"{op}: batch must use the cache's {cache.pages} pages of {cache.page_size}, "
                f"got {batch.pages_needed} pages of {batch.page_size} as its pages_needed and "
                "page_size"
            )
        if self.weights.head_share != share:
            raise ValueError(
                f"{op}: weights must be share {share} of the heads for this batch, as Grid.share "
                f"gives them, got share {self.weights.head_share}"
            )

    def _keys(self, given: Any, cache: LatentCache) -> LatentCache | None:
        op, indexer = "MLAAttention", self.weights.indexer
        if indexer is None and given is None:
            return None
        if indexer is None or given is None:
            raise ValueError(f"{op}: key_cache must be given exactly when the layer has an indexer")
        if indexer.pooling is not None:
            require(op, PooledKeys, key_cache=given)
            given, state = given
            require(op, Tensor, **{"key_cache.state": state})
            if state.shape[:2] != cache.latent.shape[:2]:
                raise ValueError(
                    f"{op}: key_cache.state must have the pages of cache, got {list(state.shape)}"
                )
        keys = as_key_cache(op, given, cache.dtype)
        expected = (
            cache.pages,
            cache.page_size / indexer.rate,
            indexer.width,
            0,
            cache.dtype,
            cache.rope.device,
        )
        if (
            keys.pages,
            keys.page_size,
            keys.latent_dim,
            keys.rope_dim,
            keys.dtype,
            keys.rope.device,
        ) != expected:
            raise ValueError(
                f"{op}: key_cache must have the pages, dtype and device of cache, latent_dim="
                f"{indexer.width} and rope_dim=0, got {keys} on {keys.rope.device}"
            )
        return keys

    def extra_repr(self) -> str:
        cost = "" if self.prepared is None else f", prepared={self.prepared.nbytes / 2**20:.1f} MiB"
        return f"{self.weights!r}{cost}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MLAAttention:
        super()._apply(fn, recurse)
        if self.options.fp8_heads is not None:
            self._copy_fp8_heads()
        return self
