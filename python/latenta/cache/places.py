"""Describes a cache in any spelling as a list of parts, and finds their bytes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache, scales_by_row
from latenta.cache.parts import E2M1, INT4, BytePlace, RowPart

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _dense(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also gives axes of size 1 the strides that `view(dtype)` needs."""
    return x.clone(memory_format=torch.contiguous_format)


class Place(NamedTuple):
    """The codes or the scales of one part of some rows are the integers `pages[at]`."""

    pages: Tensor
    at: tuple[Tensor, ...]
    row_axes: int  # The axes of `pages[at]` that count rows

    def read(self) -> Tensor:
        return self.pages[self.at].flatten(self.row_axes)

    def write(self, stored: Tensor, only_if: Tensor | None = None) -> None:
        old = self.pages[self.at]
        new = _dense(stored).view(old.dtype).view(old.shape)
        self.pages[self.at] = new if only_if is None else new.where(only_if, old)


def places_of(
    cache: LatentCache, page: Tensor, row: Tensor
) -> Iterator[tuple[RowPart, Place, Place | None]]:
    """Yields each part that has channels, with the places of its codes and its scales."""
    page, row = page.long(), row.long()

    def of_view(pages: Tensor) -> Place:
        return Place(pages.view(_INTEGERS[pages.itemsize]), (page, row), page.dim())

    def of_bytes(pages: Tensor, place: BytePlace, run: Tensor) -> Place:
        plane, pitch, offset = place
        run = run + offset
        if not pages[:1].is_contiguous():  # Then a page has one plane.
            return Place(
                pages.view(torch.uint8), (page[..., None], row[..., None], run), page.dim()
            )
        start = (plane + run // pitch * pitch) * cache.page_size + run % pitch
        index = page[..., None], start + row[..., None] * pitch
        return Place(pages.flatten(1).view(torch.uint8), index, page.dim())

    def run_of(part: RowPart, size: int) -> Tensor:
        run = torch.arange(size, device=row.device)
        if not part.group_pitch:
            return run
        each = size // part.groups
        return run // each * part.group_pitch + run % each

    for part in cache.parts:
        pages = cache.rope if part.is_rope and cache.rope.shape[2] else cache.latent
        size = (
            part.width // 2 if part.storage in (E2M1, INT4) else part.width * part.storage.itemsize
        )
        codes, scales = of_bytes(pages, part.codes, run_of(part, size)), None
        if part.groups:
            run = run_of(part, part.groups * part.scale.itemsize)
            by_group = run.view(part.scale_interleave, -1, part.scale.itemsize).transpose(0, 1)
            scales = of_bytes(pages, part.scales, by_group.flatten())
        yield part, codes, scales
    if cache.parts:
        return
    (latent, rope), by_row = cache.rows(), scales_by_row(cache)
    if cache.latent_dim:
        part = RowPart(cache.latent_dim, latent.dtype, BytePlace(), cache.groups)
        yield part, of_view(latent), None if by_row is None else of_view(by_row)
    if cache.rope_dim:
        yield RowPart(cache.rope_dim, rope.dtype, BytePlace(), is_rope=True), of_view(rope), None


def _all_places(cache: LatentCache, slots: Tensor) -> list[Place]:
    parts = places_of(cache, slots // cache.page_size, slots % cache.page_size)
    return [place for _, *places in parts for place in places if place is not None]


def stored_bytes(cache: LatentCache, slots: Tensor) -> list[Tensor]:
    """Returns the rows at `slots` as they are stored: bytes [T, n] for each run of a row."""
    return [_dense(place.read()).view(torch.uint8) for place in _all_places(cache, slots)]


def page_of_bytes(like: LatentCache, runs: list[Tensor]) -> LatentCache:
    """Returns one page of the rows that `stored_bytes` took from caches like `like`."""
    count = len(runs[0])
    latent, rope = (x.new_empty(1, count, x.shape[2]) for x in (like.latent, like.rope))
    scale = None if like.scale is None else like.scale.new_empty(1, count, like.groups)
    page = LatentCache(latent, rope, scale, parts=like.parts)
    slots = torch.arange(count, device=rope.device)
    for place, run in zip(_all_places(page, slots), runs, strict=True):
        place.write(run)
    return page
