"""Converts the rows of a cache in any format to values and back, part by part."""

from collections.abc import Iterator

import torch
from torch import Tensor

from latenta._core.types import CacheRows
from latenta.cache.paged import LatentCache
from latenta.cache.parts import BLOCK, E2M1, E4M3, E8M0, INT4, RowPart
from latenta.cache.places import Place, places_of
from latenta.weights.quantization import LARGEST, narrow

_LARGEST = LARGEST | {E2M1: 6.0}


def _decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == INT4:
        halves = stored.unflatten(-1, (-1, BLOCK // 2))
        return torch.cat([halves & 15, halves >> 4], -1).flatten(-2).float() - 8
    if dtype != E2M1:
        return stored.view(dtype).float()
    codes = torch.stack([stored & 15, stored >> 4], -1).flatten(-2)
    index = (codes & 7).float()  # Into 0, 0.5, 1, 1.5, 2, 3, 4, 6
    size = (index / 2).maximum(index - 2).maximum(2 * index - 8)
    return size.where(codes < 8, -size)


def _encode(values: Tensor, dtype: torch.dtype, through_float16: bool = False) -> Tensor:
    """Rounds to nearest, ties to even. Codes saturate, and those without a NaN make it 0."""
    if dtype != E2M1:
        return narrow(values, dtype, through_float16) if dtype in LARGEST else values.to(dtype)
    size = values.abs()
    index = (2 * size).minimum(size + 2).minimum(size / 2 + 4).round().clamp(max=7)
    codes = (index + 8 * values.signbit()).nan_to_num(0).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _scales(part: RowPart, groups: Tensor) -> Tensor:
    """Chooses the scale of each group, and returns it as it is stored."""
    largest = groups.abs().amax(-1)
    ratio = largest / torch.full_like(largest, _LARGEST[part.storage])
    if part.scale == E8M0:
        bits = ratio.clamp(min=1e-4).view(torch.int32).long() & 0x7FFFFFFF
        return ((bits + 0x7FFFFF) >> 23).clamp(max=255).to(torch.uint8)
    return _encode(ratio.clamp(min=2**-9) if part.scale == E4M3 else ratio, part.scale)


def _blocks(storage: torch.dtype, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales of ggml's blocks, as they are stored."""
    largest, place = groups.abs().max(-1, keepdim=True)
    if storage == torch.int8:
        scale = largest / torch.full_like(largest, 127)
    else:
        scale = groups.gather(-1, place).masked_fill(largest == 0, 0) / -8
    ratios = (groups * scale.reciprocal().masked_fill(scale == 0, 0)).nan_to_num(0)
    if storage == torch.int8:
        ratios = ratios.clamp(-127, 127)
        codes = ((2 * ratios).trunc() - ratios.trunc()).to(storage)  # Ties round away from zero.
    else:
        low, high = (ratios.clamp(-8, 7) + 8.5).to(torch.uint8).chunk(2, -1)
        codes = low | high << 4
    return codes.flatten(-2), scale.flatten(-2).half()


def read_parts(
    cache: LatentCache, page: Tensor, row: Tensor, dtype: torch.dtype = torch.float32
) -> CacheRows:
    """Returns the latent [..., C] and the rope [..., R] of each row."""
    roles: tuple[list[Tensor], list[Tensor]] = [], []
    for part, codes, scales in places_of(cache, page, row):
        values = _decode(codes.read(), part.storage).to(dtype)
        if scales is not None:
            factors = _decode(scales.read(), part.scale)[..., None]
            values = (values.unflatten(-1, (part.groups, -1)) * factors).flatten(-2)
        roles[part.is_rope].append(values)
    empty = page.new_zeros(*page.shape, 0, dtype=dtype)
    return CacheRows(*(x[0] if len(x) == 1 else torch.cat([empty, *x], -1) for x in roles))


def stored_parts(
    cache: LatentCache, rows: CacheRows, page: Tensor, row: Tensor, through_float16: bool = False
) -> Iterator[tuple[Place, Tensor]]:
    """Yields each place that a write of `rows` changes, with its new contents."""
    rest = list(rows)
    for part, codes, scales in places_of(cache, page, row):
        own = rest[part.is_rope][..., : part.width].float()
        rest[part.is_rope] = rest[part.is_rope][..., part.width :]
        if scales is not None:
            groups = own.unflatten(-1, (part.groups, -1))
            if part.scale == torch.float16:
                yield from zip((codes, scales), _blocks(part.storage, groups), strict=True)
                continue
            stored = scales.read() if cache.static_scale else _scales(part, groups)
            if not cache.static_scale:
                yield scales, stored
            factors = _decode(stored, part.scale)[..., None]
            own = (groups / factors.masked_fill(factors == 0, torch.inf)).flatten(-2)
        yield codes, _encode(own, part.storage, through_float16)
