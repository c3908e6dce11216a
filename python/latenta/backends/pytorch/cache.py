"""The operators that address a cache. None waits for the device."""

import torch
from torch import Tensor

from latenta.backends.flags import fault, report, report_offsets
from latenta.cache.paged import LatentCache, scales_by_row
from latenta.reference.parts import read_parts, stored_parts
from latenta.weights.quantization import narrow, quantize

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


def _parts_at(
    cache: LatentCache, valid: Tensor, page: Tensor, row: Tensor
) -> tuple[Tensor, Tensor]:
    widths = [cache.latent_dim, cache.rope_dim]
    values = torch.zeros(*valid.shape, sum(widths), device=valid.device)
    if cache.pages:
        values = read_parts(cache, page * valid, row * valid).where(valid[..., None], 0)
    latent, rope = values.split(widths, -1)
    return latent, rope


def rows_at(cache: LatentCache, valid: Tensor, page: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """The latent in float32, and the rope."""
    if cache.parts:
        return _parts_at(cache, valid, page, row)
    latent, rope = (picked(x, valid, page, row).flatten(valid.dim()) for x in cache.rows())
    latent = latent.float()
    if (scales := scales_by_row(cache)) is not None:
        scales = picked(scales, valid, page, row)
        latent *= scales.repeat_interleave(cache.latent_dim // cache.groups, -1)
    return latent, rope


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
    place = slots // cache.page_size, slots % cache.page_size

    if cache.parts:
        for pages, columns, rows in stored_parts(
            cache, torch.cat([latent, rope], 1)[tokens], place[1]
        ):
            at = place[0][:, None], columns
            pages[at] = rows.where(valid.any(), pages[at])
        return

    def store(part: Tensor, rows: Tensor) -> None:
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[part.itemsize]
        target, rows = (
            part.view(bits),
            rows.to(part.dtype).view(bits).reshape(len(rows), *part.shape[2:]),
        )
        target[place] = rows.where(valid.any(), target[place])

    latent = latent[tokens]
    if (stored := scales_by_row(cache)) is not None:
        groups = latent.float().unflatten(1, (cache.groups, cache.latent_dim // cache.groups))
        if cache.static_scale:
            scales = stored[place][..., None]
            ratios = groups / scales.masked_fill(scales == 0, torch.inf)
            codes = narrow(ratios, cache.latent.dtype, through_float16)
        else:
            codes, scales = quantize(groups, cache.latent.dtype, (2,), through_float16)
            store(stored, scales[..., 0])
        latent = codes.flatten(1)
    for part, rows in zip(cache.rows(), (latent, rope[tokens]), strict=True):
        store(part, rows)


def write_cache(latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor) -> None:
    write_rows(latent, rope, cache, slots, BAD_SLOT)
