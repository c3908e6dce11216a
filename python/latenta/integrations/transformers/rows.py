"""One layer's cache, as a step sees it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latenta.cache.entries import EntryLayout
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.compressed_caches import Stream


class RowShape(NamedTuple):
    """What a layer caches for each token."""

    latent: int
    rope: int
    index_key: int | None  # None without an indexer
    is_sparse: bool
    dtype: torch.dtype
    stored: torch.dtype | None  # Of a quantised latent
    window: int | None = None

    @property
    def widths(self) -> tuple[int, int]:
        return self.latent, self.rope

    @property
    def layout(self) -> EntryLayout | None:
        if self.stored is None:
            return None
        return EntryLayout.of("latenta", self.stored, self.latent, None, self.dtype, self.rope)


class Rows(NamedTuple):
    """One layer's cache with space for a step: column j of batch row b is slot b * capacity + j."""

    cache: LatentCache
    capacity: int
    past: int  # Columns in use before the step
    kept: bool  # Whether the cache outlives the step
    commit: Callable[[], object] = lambda: None  # Makes the step's tokens part of the cache
    key_cache: LatentCache | None = None  # Of an indexer, with as many slots
    forgotten: int = 0  # Columns before the first, which a sliding layer no longer has
    pooled: Stream | None = None  # In the place of `key_cache`


def passing_rows(hidden: Tensor, shape: RowShape) -> Rows:
    """For a step without a cache."""
    batch, new = hidden.shape[:2]
    packed = new_rows(hidden, (batch * new, 1), shape.layout, sum(shape.widths))
    keys = None
    if shape.index_key is not None:
        keys = indexer_keys.key_cache_of(hidden.new_empty(batch, new, shape.index_key))
    return Rows(cache_of(packed, shape.layout, shape.latent), new, 0, False, key_cache=keys)


def rows_of(keys: Tensor, values: Tensor, past: int, layout: EntryLayout | None = None) -> Rows:
    """Of dense tensors [B, 1, capacity, width]."""
    batch, _, capacity, _ = keys.shape
    latent, rope = (part.view(batch * capacity, 1, part.shape[3]) for part in (keys, values))
    cache = LatentCache(latent, rope) if layout is None else cache_of(latent, layout, 0)
    return Rows(cache, capacity, past, True)


def new_rows(
    like: Tensor, shape: tuple[int, ...], layout: EntryLayout | None, width: int
) -> Tensor:
    if layout is None:
        return like.new_empty(*shape, width)
    return like.new_zeros(*shape, layout.size, dtype=torch.uint8)  # Writes leave its gaps alone.


def cache_of(packed: Tensor, layout: EntryLayout | None, latent_dim: int) -> LatentCache:
    if layout is None:
        return LatentCache.from_packed(packed, latent_dim=latent_dim)
    return LatentCache.from_entries(packed, layout)
