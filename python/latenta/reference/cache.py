import torch
from torch import Tensor

from latenta._core.types import CacheRows
from latenta.cache.paged import LatentCache
from latenta.reference.parts import read_parts, stored_parts
from latenta.weights.quantization import narrow, quantize


def _scales(cache: LatentCache) -> Tensor:
    """[pages, page_size, groups]"""
    assert cache.scale is not None
    return (
        cache.scale
        if not cache.static_scale
        else torch.atleast_1d(cache.scale).expand(cache.pages, cache.page_size, -1)
    )


def write_cache(
    latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, through_float16: bool = False
) -> None:
    for token, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        place, row = divmod(slot, cache.page_size), latent[token]
        if cache.parts:
            values = torch.cat([row, rope[token]])
            for pages, columns, stored in stored_parts(
                cache, values, slots[token] % cache.page_size
            ):
                pages[place[0], columns] = stored
            continue
        if cache.scale is not None:
            scales = _scales(cache)[place][:, None]
            groups = row.float().reshape(len(scales), len(row) // len(scales))
            if cache.static_scale:
                ratios = groups / scales.masked_fill(scales == 0, torch.inf)
                row = narrow(ratios, cache.latent.dtype, through_float16)
            else:
                row, scales[:] = quantize(groups, cache.latent.dtype, (1,), through_float16)
        for target, values in zip(cache.rows(), (row, rope[token]), strict=True):
            target[place] = values.reshape(target.shape[2:])


def read_cache(cache: LatentCache, slots: Tensor) -> CacheRows:
    used = slots >= 0
    if cache.parts:
        widths = [cache.latent_dim, cache.rope_dim]
        rows = slots.new_zeros(len(slots), sum(widths), dtype=torch.float64)
        places = slots[used] // cache.page_size, slots[used] % cache.page_size
        rows[used] = read_parts(cache, *places).double()
        return CacheRows(*rows.split(widths, 1))

    def gather(part: Tensor) -> Tensor:
        rows = part.new_zeros(len(slots), *part.shape[2:], dtype=torch.float64)
        rows[used] = part[slots[used] // cache.page_size, slots[used] % cache.page_size].double()
        return rows.flatten(1)

    latent, rope = map(gather, cache.rows())
    if cache.scale is not None:
        scales = gather(_scales(cache))
        latent *= scales.repeat_interleave(cache.latent_dim // scales.shape[1], 1)
    return CacheRows(latent, rope)


def read_sequence(cache: LatentCache, pages: Tensor, length: int) -> CacheRows:
    j = torch.arange(length, device=pages.device)
    return read_cache(
        cache, pages[j // cache.page_size].long() * cache.page_size + j % cache.page_size
    )


def slots_of(
    positions: Tensor, block_table: Tensor, page_size: int, *, cu_seqlens: Tensor | None = None
) -> Tensor:
    sequences = torch.arange(len(block_table), device=block_table.device)
    if cu_seqlens is not None:
        sequences = sequences.repeat_interleave(cu_seqlens.diff())
    used = positions >= 0
    slots = torch.full_like(positions, -1, dtype=torch.int64)
    pages = block_table[sequences[used], positions[used] // page_size].long()
    slots[used] = pages * page_size + positions[used] % page_size
    return slots
