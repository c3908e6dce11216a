"""Reads a 4-D attention mask as sequences for `varlen_attention`, or else as its bias.

A mask needs no bias if each query sees one unbroken range of keys, once the keys that nobody sees
are taken out. That covers causal and full attention, padding anywhere, packed sequences, sliding
windows, chunks, and prefixes or images that see themselves whole.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.errors import UnsupportedError


class KeyRanges(NamedTuple):
    """Runs of queries, which cover all [B * Q] in order."""

    order: Tensor | None  # [B, K]: how to gather the keys first, if padding lies among them
    cu_seqlens_q: Tensor  # [runs + 1]
    rows: Tensor | None  # [runs]: the batch row of each; None if run b is row b
    starts: Tensor  # [runs]
    lengths: dict[bool, Tensor]  # [runs], by whether causal; a run of the other kind has length 0
    window: int | None = None  # The most keys that a query sees, if some run slides


def _refuse(problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"latenta: this attention_mask is not supported, as {problem}; "
        'use attn_implementation="sdpa"'
    )


def _checked(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Returns the mask without its surplus keys."""
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        raise _refuse("it is not a tensor with four axes")
    if len(mask) not in (1, batch) or mask.shape[2] not in (1, queries) or mask.shape[3] < keys:
        raise ValueError(
            f"latenta: attention_mask must have shape [{batch}, 1, {queries}, {keys}], "
            f"got {list(mask.shape)}"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise _refuse("it is neither boolean nor floating-point")
    return mask[..., :keys]


def hidden_by(mask: Tensor) -> Tensor:
    """True where a boolean or an additive mask hides the key."""
    return ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min


def read_bias(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Returns what the mask adds to the scores, which is -inf for a key that it hides."""
    mask = _checked(mask, batch, queries, keys)
    added = mask if mask.is_floating_point() else mask.new_zeros((), dtype=torch.float16)
    return added.where(~hidden_by(mask), -math.inf)


def _visible(mask: Tensor) -> Tensor | None:
    """Returns [B, Q, K] booleans, or None if the mask has finite terms or differs between heads."""
    sees = mask
    if mask.dtype != torch.bool:
        sees = mask == 0
        if not (sees | hidden_by(mask)).all():
            return None
    return sees[:, 0] if sees.shape[1] == 1 or (sees == sees[:, :1]).all() else None


def _ranges(sees: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each query's first key, and the key after its last; None if some range has a gap."""
    marks = sees.view(torch.uint8)
    any_key, starts = marks.max(2)
    ends = (sees.shape[2] - marks.flip(2).argmax(2)) * any_key
    places = torch.arange(sees.shape[2], device=sees.device)
    unbroken = torch.equal(sees, (places >= starts[..., None]) & (places < ends[..., None]))
    return (starts, ends) if unbroken else None


def _one_query_each(sees: Tensor, batch: int) -> KeyRanges | None:
    """A decode step's mask is so small that searching its bytes beats a dozen tensor operations."""
    marks, keys = sees.cpu().numpy().tobytes(), sees.shape[2]
    table = [[*range(batch + 1)], [0] * (batch + 1), [0] * (batch + 1)]
    for b in range(batch):
        first = b % len(sees) * keys
        row = marks[first : first + keys]
        seen = row.strip(b"\0")
        if 0 in seen:
            return None
        table[1][b], table[2][b] = max(row.find(1), 0), len(seen)
    offsets, starts, lengths = torch.tensor(table, device=sees.device).unbind()
    return KeyRanges(None, offsets, None, starts[:-1], {True: lengths[:-1]})


def read_ranges(mask: Tensor, batch: int, queries: int, keys: int) -> KeyRanges | None:
    """Returns None if only a bias can express the mask."""
    sees = _visible(_checked(mask, batch, queries, keys))
    if sees is None:
        return None
    if queries == 1 and (single := _one_query_each(sees, batch)):
        return single
    return ranges_of_rows(lambda: [sees], batch, queries)


def _joined_ranges(parts: Iterable[Tensor]) -> list[Tensor] | None:
    found = []
    for part in parts:
        if (ranges := _ranges(part)) is None:
            return None
        found.append(ranges)
    return [torch.cat(each, 1) for each in zip(*found, strict=True)]


def ranges_of_rows(
    parts: Callable[[], Iterable[Tensor]], batch: int, queries: int
) -> KeyRanges | None:
    """`parts()` gives the mask's booleans [B or 1, some queries, K], one part after another."""
    order, ranges = None, _joined_ranges(parts())
    if ranges is None:
        seen = reduce(torch.logical_or, (part.any(1) for part in parts()))
        order = (~seen).argsort(dim=1, stable=True)
        ranges = _joined_ranges(x.gather(2, order[:, None].expand_as(x)) for x in parts())
        order = order.expand(batch, -1)
    if ranges is None:
        return None
    return runs_of(ranges[0].expand(batch, queries), ranges[1].expand(batch, queries), order)


def runs_of(starts: Tensor, ends: Tensor, order: Tensor | None) -> KeyRanges:
    """Joins queries [B, Q] into runs, given the range of keys that each one sees."""
    batch, queries = starts.shape
    # From one query to the next, a causal run sees one more key and a full run no more.
    # Where a range is as wide as any, a causal run may also drop its oldest key.
    steps, widths = ends.diff(), ends - starts
    window = int(widths.max()) if widths.numel() else 0
    slides = (starts.diff() == 1) & (steps == 1) & (widths[:, 1:] == window) & (window > 0)
    stays = (starts.diff() == 0) & (steps >= 0) & (steps <= 1)
    links = pad(steps.where(stays | slides, -1), (1, 0), value=-1).flatten()
    before = pad(links[:-1], (1, 0), value=-1)
    firsts = ((links < 0) | ((before >= 0) & (links != before))).nonzero()[:, 0]
    offsets = pad(firsts, (0, 1), value=batch * queries)
    lasts = offsets[1:] - 1
    starts = starts.flatten()[firsts]
    lengths = ends.flatten()[lasts] - starts
    either = (lasts == firsts) | (lengths == 0)
    causal, full = ((links[lasts] == step) & ~either for step in (1, 0))
    if causal.any() and full.any():
        by_kind = {True: lengths * ~full, False: lengths * full}
    else:
        by_kind = {not full.any(): lengths}
    rows = None if len(firsts) == batch else firsts // queries
    return KeyRanges(order, offsets, rows, starts, by_kind, window if slides.any() else None)
