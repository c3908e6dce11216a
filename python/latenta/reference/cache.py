import torch
from torch import Tensor

from latenta._core.types import CacheRows
from latenta.cache.paged import LatentCache
from latenta.reference.parts import read_parts, stored_parts


def write_cache(
    latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, through_float16: bool = False
) -> None:
    last = {slot: token for token, slot in enumerate(slots.tolist()) if slot >= 0}
    tokens = slots.new_tensor([*last.values()]).long()
    rows = CacheRows(latent[tokens], rope[tokens])
    page, row = slots[tokens] // cache.page_size, slots[tokens] % cache.page_size
    for place, stored in stored_parts(cache, rows, page, row, through_float16):
        place.write(stored)


def read_cache(cache: LatentCache, slots: Tensor) -> CacheRows:
    used = slots >= 0
    page, row = slots[used] // cache.page_size, slots[used] % cache.page_size
    rows = read_parts(cache, page, row, torch.float64)
    return CacheRows(*(x.new_zeros(len(slots), x.shape[1]).index_put_((used,), x) for x in rows))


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
