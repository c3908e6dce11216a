"""The operators that address a cache. None waits for the device."""

import torch
from torch import Tensor

from latenta._core.types import CacheRows
from latenta.backends.flags import fault, report, report_offsets
from latenta.cache.paged import LatentCache
from latenta.reference.parts import read_parts, stored_parts

PAST_THE_END = "slots had a slot past the cache's end, so a token was not written"
BAD_SLOT = fault("write_cache", PAST_THE_END)
_READ_SLOT = fault("read_cache", "slots had a slot past the cache's end, so a row is NaN")
_OFFSETS = fault("slots_of", "cu_seqlens did not rise from 0 to the number of positions")
_POSITION = fault("slots_of", "positions had one past block_table's pages, so its slot is -1")
_PAGE = fault("slots_of", "block_table had no page for a position, so its slot is -1")


def picked(x: Tensor, valid: Tensor, *indices: Tensor) -> Tensor:
    """x[indices] where `valid`, and zeros elsewhere."""
    row = x.shape[len(indices) :]
    if 0 in x.shape[: len(indices)]:
        return x.new_zeros(*valid.shape, *row)
    is_fp8 = x.dtype == torch.float8_e4m3fn
    rows = (x.view(torch.uint8) if is_fp8 else x)[tuple(index * valid for index in indices)]
    return rows.where(valid[(..., *[None] * len(row))], 0).view(x.dtype)


def rows_at(cache: LatentCache, valid: Tensor, page: Tensor, row: Tensor) -> CacheRows:
    """Returns the latent and the rope in float32 where `valid`, and zeros elsewhere."""
    if cache.pages == 0:
        widths = cache.latent_dim, cache.rope_dim
        return CacheRows(*(valid.new_zeros(*valid.shape, n, dtype=torch.float32) for n in widths))
    rows = read_parts(cache, page * valid, row * valid)
    return CacheRows(*(x.masked_fill_(~valid[..., None], 0) for x in rows))


def sequences_of(offsets: Tensor | None, tokens: int, like: Tensor) -> Tensor:
    """Of each token; past the last sequence for one that has none."""
    places = torch.arange(tokens, device=like.device)
    if offsets is None:
        return places
    return torch.searchsorted(offsets[1:].long().contiguous(), places, right=True)


def read_cache(cache: LatentCache, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
    slots = slots.long()
    bad = report(_READ_SLOT, slots >= cache.pages * cache.page_size)
    rows = rows_at(cache, (slots >= 0) & ~bad, slots // cache.page_size, slots % cache.page_size)
    for target, values in zip((latent, rope), rows, strict=True):
        target.copy_(values.masked_fill_(bad[:, None], torch.nan))


def slots_of(
    positions: Tensor, block_table: Tensor, page_size: int, cu_seqlens: Tensor | None, out: Tensor
) -> None:
    table, offsets = block_table, cu_seqlens
    positions, b = positions.long(), sequences_of(offsets, len(positions), table)
    if offsets is not None:
        report_offsets(_OFFSETS, offsets, len(positions))
    column = positions // page_size
    valid = (positions >= 0) & (b < len(table)) & ~report(_POSITION, column >= table.shape[1])
    page = picked(table, valid, b, column).long()
    valid &= ~report(_PAGE, (page < 0) | (page >= torch.iinfo(page.dtype).max // page_size))
    out.copy_((page * page_size + positions % page_size).where(valid, -1))


def write_rows(
    latent: Tensor,
    rope: Tensor,
    cache: LatentCache,
    slots: Tensor,
    bad_slot: int,
    through_float16: bool = False,
) -> None:
    slots, capacity = slots.long(), cache.pages * cache.page_size
    valid = (slots >= 0) & ~report(bad_slot, slots >= capacity)
    if capacity == 0 or len(slots) == 0:
        return
    # A token without a slot repeats the last that has one; if none has, slot 0 is rewritten.
    tokens = torch.arange(len(slots), device=slots.device)
    tokens = tokens.where(valid, (tokens * valid).max())
    slots = slots[tokens] * valid.any()
    rows = CacheRows(latent[tokens], rope[tokens])
    page, row = slots // cache.page_size, slots % cache.page_size
    for place, stored in stored_parts(cache, rows, page, row, through_float16):
        place.write(stored, only_if=valid.any())


def write_cache(latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor) -> None:
    write_rows(latent, rope, cache, slots, BAD_SLOT)
