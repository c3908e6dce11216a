"""The compressor, and where a compressed layer stores its rows. Nothing waits for the device."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.backends.flags import fault, report, report_offsets
from latenta.backends.pytorch.cache import BAD_SLOT, picked, sequences_of, write_rows
from latenta.cache.paged import LatentCache
from latenta.reference.compressed import turned
from latenta.reference.rope import normed

_LENGTH = fault("compress", "seq_lens or cu_seqlens_q did not fit the tokens or a table")
_STATE = fault("compress", "state_table had a page outside state, so an entry is NaN")
_POSITION = fault("compress", "positions had no row of cos_sin for an entry, so it is NaN")


class Places(NamedTuple):
    """Of each new token."""

    sequence: Tensor
    place: Tensor
    length: Tensor  # Of its sequence
    new: Tensor  # How many of those tokens are new
    bad: Tensor

    @classmethod
    def of(cls, seq_lens: Tensor, offsets: Tensor, tokens: int, longest: int = 2**62) -> "Places":
        b = sequences_of(offsets, tokens, seq_lens)
        known = b < len(seq_lens)
        length, begin, end = (
            picked(x, known, i).long() for x, i in ((seq_lens, b), (offsets, b), (offsets, b + 1))
        )
        bad = ~known | (length < end - begin) | (length > longest)
        bad = report(_LENGTH, bad | report_offsets(_LENGTH, offsets, tokens))
        place = length - end + torch.arange(tokens, device=b.device)
        return cls(b * ~bad, place * ~bad, length, end - begin, bad)

    def slots(self, rows: Tensor, table: Tensor, pages: Tensor, ring: bool = False) -> Tensor:
        """Of `rows` [T, k]: -1 for a negative one; a slot past the end if it has no page."""
        count, size = pages.shape[:2]
        column = rows // size % max(table.shape[1], 1) if ring else rows // size
        known = (rows >= 0) & (column < table.shape[1])
        page = picked(table, known, self.sequence[:, None], column).long()
        slots = (page * size + rows % size).where(
            known & (page >= 0) & (page < count), count * size
        )
        return slots.where(rows >= 0, -1).masked_fill(self.bad[:, None], count * size)


def _pooled(given: dict[str, Any], places: Places, closes: Tensor) -> Tensor:
    """[T, D]. Only as many rows are worked out as can close a group."""
    values, gates, state, rate = given["values"], given["gates"], given["state"], given["rate"]
    if state is None:
        pooled: Tensor = values.float() * closes[:, None]
        return pooled
    span, width = rate * (1 + given["overlap"]), values.shape[1] // (1 + given["overlap"])
    tokens = (~closes).argsort(stable=True)[: len(values) // rate + len(given["seq_lens"])]
    own = Places(*(x[tokens] for x in places))
    back = torch.arange(span - 1, -1, -1, device=values.device)
    wanted = own.place[:, None] - back
    exists = (wanted >= 0) & closes[tokens, None]
    is_new = exists & (wanted >= (own.length - own.new)[:, None])
    slots = own.slots(wanted.where(exists & ~is_new, -1), given["state_table"], state, ring=True)
    lost = report(_STATE, slots >= state.shape[0] * state.shape[1])
    old = picked(state, (slots >= 0) & ~lost, slots // state.shape[1], slots % state.shape[1])
    new = picked(torch.cat([values, gates], 1).to(state.dtype), is_new, tokens[:, None] - back)
    a, z = (old + new).float().masked_fill(lost[..., None], math.nan).chunk(2, 2)
    if given["position_bias"] is not None:
        z = z + given["position_bias"].float().repeat(span // rate, 1)
    if given["overlap"]:
        a, z = (torch.cat([x[:, :rate, :width], x[:, rate:, width:]], 1) for x in (a, z))
    sums = (z.where(exists[..., None], -math.inf).softmax(1) * a).sum(1)
    return sums.new_zeros(len(values), width).index_copy_(
        0, tokens, sums.where(closes[tokens, None], 0)
    )


def cache_entries(
    entries: Tensor,
    places: Places,
    rate: int,
    angles: tuple[Tensor, Tensor | None],
    cache: LatentCache,
    table: Tensor,
) -> None:
    """Rotates and caches the rows of `entries` [T, D] whose tokens close a group."""
    (cos_sin, positions), closes = angles, (places.place + 1) % rate == 0
    rows = places.place + 1 - rate if positions is None else positions.long()
    lost = report(_POSITION, closes & ((rows < 0) | (rows >= len(cos_sin))))
    own = picked(cos_sin, closes & ~lost, rows).masked_fill(lost[:, None], math.nan)
    rounded = turned(entries, own).to(cache.dtype)
    slots = places.slots((places.place // rate).where(closes, -1)[:, None], table, cache.latent)
    write_rows(rounded, rounded[:, :0], cache, slots[:, 0], BAD_SLOT)


def compress(**given: Any) -> None:
    values, state, rate = given["values"], given["state"], given["rate"]
    places = Places.of(given["seq_lens"], given["cu_seqlens_q"], len(values))
    sums = _pooled(given, places, ((places.place + 1) % rate == 0) & ~places.bad)
    entries = normed(sums, given["norm"])
    if given["unturned"] is not None:
        given["unturned"].copy_(entries)
    angles = given["cos_sin"], given["positions"]
    cache_entries(entries, places, rate, angles, given["cache"], given["block_table"])
    if state is not None:
        table = given["state_table"]
        is_kept = places.place >= places.length - table.shape[1] * state.shape[1]
        slots = places.slots(places.place.where(is_kept, -1)[:, None], table, state, ring=True)
        write_rows(values, given["gates"], LatentCache(*state.chunk(2, 2)), slots[:, 0], BAD_SLOT)
