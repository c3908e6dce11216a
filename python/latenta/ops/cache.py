"""The operators that address a paged cache."""

import torch
from torch import Tensor

from latenta._core.arguments import allow, output, require, result
from latenta._core.types import CacheRows
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of

_write_cache = register("write_cache")
_read_cache = register("read_cache")
_slots_of = register("slots_of")


def write_cache(latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor) -> None:
    """Stores `latent` [T, C] and `rope` [T, R] at `slots` [T], quantised as the cache is.

    Both have the cache's dtype, or float32. A token with a negative slot is not written. Of tokens
    that share a slot the last wins on the CPU; on a GPU the slot may get a mixture.
    """
    require("write_cache", Tensor, latent=latent, rope=rope, slots=slots)
    require("write_cache", LatentCache, cache=cache)
    _write_cache(buffers_of(cache), latent=latent, rope=rope, cache=cache, slots=slots)


def read_cache(
    cache: LatentCache,
    slots: Tensor,
    *,
    latent: Tensor | None = None,
    rope: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> CacheRows:
    """Gathers and dequantises the rows at `slots` [T], into `latent` and `rope` if given.

    A negative slot reads as zeros. The rows have the cache's dtype, or float32 as `out_dtype`.
    """
    op = "read_cache"
    require(op, LatentCache, cache=cache)
    require(op, Tensor, slots=slots)
    latent = output(
        op, latent, out_dtype, cache.rope, (*slots.shape[:1], cache.latent_dim), "latent"
    )
    rope = output(op, rope, out_dtype, latent, (*slots.shape[:1], cache.rope_dim), "rope")
    _read_cache((latent, rope), cache=cache, slots=slots, latent=latent, rope=rope)
    return CacheRows(latent, rope)


def slots_of(
    positions: Tensor,
    block_table: Tensor,
    page_size: int,
    *,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The int64 slot of each of `positions` [T]; -1 for a negative position.

    `cu_seqlens` [B + 1] says which tokens belong to each row of `block_table` [B, pages].
    Without it, each sequence has one token.
    """
    op = "slots_of"
    require(op, Tensor, positions=positions, block_table=block_table)
    require(op, int, page_size=page_size)
    allow(op, Tensor, cu_seqlens=cu_seqlens)
    out = result(op, "out", out, positions, positions.shape[:1], torch.int64)
    _slots_of(
        (out,),
        positions=positions,
        block_table=block_table,
        page_size=page_size,
        cu_seqlens=cu_seqlens,
        out=out,
    )
    return out
