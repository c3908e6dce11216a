"""Rows that are made of parts, to float32 values and back."""

from collections.abc import Iterator

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache
from latenta.cache.parts import E2M1, E4M3, E8M0, BytePlace, RowPart
from latenta.weights.quantization import LARGEST, narrow

_LARGEST = LARGEST | {E2M1: 6.0}


def _pages(cache: LatentCache, part: RowPart) -> Tensor:
    """[pages, bytes]"""
    pages = cache.rope if part.is_rope and cache.rope.shape[2] else cache.latent
    return pages.flatten(1).view(torch.uint8)


def _columns(place: BytePlace, run: Tensor, page_size: int, row: Tensor) -> Tensor:
    """Where the bytes `run` of each row lie in its page."""
    plane, pitch, offset = place
    run = run + offset
    return (plane + run // pitch * pitch) * page_size + row[..., None] * pitch + run % pitch


def _code_columns(part: RowPart, page_size: int, row: Tensor) -> Tensor:
    size = part.width // 2 if part.storage == E2M1 else part.width * part.storage.itemsize
    return _columns(part.codes, torch.arange(size, device=row.device), page_size, row)


def _scale_columns(part: RowPart, page_size: int, row: Tensor) -> Tensor:
    run = torch.arange(part.groups * part.scale.itemsize, device=row.device)
    by_group = run.view(part.scale_interleave, -1, part.scale.itemsize).transpose(0, 1)
    return _columns(part.scales, by_group.flatten(), page_size, row)


def _decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != E2M1:
        return stored.view(dtype).float()
    codes = torch.stack([stored & 15, stored >> 4], -1).flatten(-2)
    index = (codes & 7).float()  # Into 0, 0.5, 1, 1.5, 2, 3, 4, 6
    size = (index / 2).maximum(index - 2).maximum(2 * index - 8)
    return size.where(codes < 8, -size)


def _encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest, ties to even. Codes saturate, and those without a NaN make it 0."""
    if dtype != E2M1:
        stored = narrow(values, dtype) if dtype in LARGEST else values.to(dtype)
        return stored.contiguous().view(torch.uint8)
    size = values.abs()
    index = (2 * size).minimum(size + 2).minimum(size / 2 + 4).round().clamp(max=7)
    codes = (index + 8 * values.signbit()).nan_to_num(0).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _scales(part: RowPart, groups: Tensor) -> Tensor:
    """As they are stored."""
    largest = groups.abs().amax(-1)
    ratio = largest / torch.full_like(largest, _LARGEST[part.storage])
    if part.scale == E8M0:
        bits = ratio.clamp(min=1e-4).view(torch.int32).long() & 0x7FFFFFFF
        return ((bits + 0x7FFFFF) >> 23).clamp(max=255).to(torch.uint8)
    return _encode(ratio.clamp(min=2**-9) if part.scale == E4M3 else ratio, part.scale)


def read_parts(cache: LatentCache, page: Tensor, row: Tensor) -> Tensor:
    """[..., C + R]"""
    page, row, values = page.long()[..., None], row.long(), []
    for part in cache.parts:
        pages = _pages(cache, part)
        codes = _decode(pages[page, _code_columns(part, cache.page_size, row)], part.storage)
        if part.groups:
            scales = _decode(pages[page, _scale_columns(part, cache.page_size, row)], part.scale)
            codes = codes * scales.repeat_interleave(part.width // part.groups, -1)
        values.append(codes)
    return torch.cat(values, -1)


def stored_parts(
    cache: LatentCache, values: Tensor, row: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For `values` [..., C + R]: pages [pages, bytes], columns of those, and their new bytes."""
    widths, row = [part.width for part in cache.parts], row.long()
    for part, own in zip(cache.parts, values.float().split(widths, -1), strict=True):
        pages = _pages(cache, part)
        if part.groups:
            groups = own.unflatten(-1, (part.groups, -1))
            stored = _scales(part, groups)
            yield pages, _scale_columns(part, cache.page_size, row), stored
            scales = _decode(stored, part.scale)[..., None]
            own = (groups / scales.masked_fill(scales == 0, torch.inf)).flatten(-2)
        yield pages, _code_columns(part, cache.page_size, row), _encode(own, part.storage)
