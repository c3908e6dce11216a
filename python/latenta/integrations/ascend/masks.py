"""torch_npu's lengths and sparse modes, as latenta's options."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.library import extension
from latenta.integrations.ascend.layouts import OP

COMPRESSED = 2048  # The side of the mask that modes 2 to 4 take


class Lengths(NamedTuple):
    """For each sequence."""

    rows: list[int]  # Of the queries' tensor; those past `queries` are padding
    queries: list[int]
    keys: list[int]


def listed(name: str, given: Sequence[int] | None) -> list[int]:
    if given is None:
        raise ValueError(f"{OP}: {name} must be given with a packed layout or a block_table")
    return list(given)


def from_sums(name: str, given: Sequence[int] | None, total: int) -> list[int]:
    ends = listed(name, given)
    counts = [end - begin for begin, end in pairwise([0, *ends])]
    if counts and (min(counts) < 0 or ends[-1] > total):
        raise ValueError(
            f"{OP}: {name} must be sums that rise to at most {total}, got {ends!r:.80}"
        )
    return counts


def for_each(name: str, given: Sequence[int] | None, count: int, most: int) -> list[int]:
    """One length serves all sequences, and those past the last sequence are not read."""
    lengths = listed(name, given)
    lengths = lengths * count if len(lengths) == 1 else lengths[:count]
    if len(lengths) != count or (count and not 0 <= min(lengths) <= max(lengths) <= most):
        raise ValueError(
            f"{OP}: {name} must have one length or {count}, from 0 to {most}, got {given!r:.80}"
        )
    return lengths


def tensor_of(counts: list[int], device: torch.device) -> Tensor:
    if device.type == "cpu" and counts:  # This takes a quarter of the time of `torch.tensor`.
        return torch.frombuffer(array("q", counts), dtype=torch.int64)
    return torch.tensor(counts, dtype=torch.int64, device=device)


def offsets_of(counts: list[int], device: torch.device) -> Tensor:
    return tensor_of([0, *accumulate(counts)], device)


def options_for(
    mode: int, mask: Tensor | None, before: int, after: int, lengths: Lengths, device: torch.device
) -> dict[str, Any]:
    """`causal`, and what else of `window`, `visible`, `first_visible` and `hide` the mode needs."""
    queries, keys = max(lengths.queries, default=0), max(lengths.keys, default=0)
    far, options = queries + keys, {"causal": False}
    if mode == 0 and mask is None:
        before = after = far
    elif mode <= 1:
        options["hide"] = _full(mask, lengths, queries, keys)  # type: ignore[assignment]
    elif mask is not None or not (mode == 3 and queries <= 1):
        _check_compressed(mode, mask, max(queries, keys))
    if mode in (1, 2, 3):
        before, after = far, far if mode == 1 else 0

    if lengths.rows == lengths.queries:
        if min(before, after) >= far:
            return options
        from_the_end = mode >= 3 or lengths.queries == lengths.keys
        if after == 0 and before >= 0 and from_the_end:
            return options | {"causal": True, "window": before + 1 if before < far else None}
    rows, own, seen = (torch.tensor(x, dtype=torch.int64) for x in lengths)
    b = torch.arange(len(rows)).repeat_interleave(rows)
    i = torch.arange(len(b)) - (rows.cumsum(0) - rows)[b]
    place = i + (seen - own)[b] if mode >= 3 else i
    return options | {
        "visible": ((place + max(min(after, far), -far) + 1) * (i < own[b])).to(device),
        "first_visible": (place - max(min(before, far), -far)).to(device),
    }


def _check_type(mode: str, mask: Tensor | None) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.int8, torch.uint8):
        found = mask.dtype if isinstance(mask, Tensor) else mask
        raise TypeError(
            f"{OP}: atten_mask must be bool, int8 or uint8 in sparse_mode {mode}, got {found}"
        )
    return mask


def _full(mask: Tensor | None, lengths: Lengths, queries: int, keys: int) -> Tensor:
    given, count = _check_type("0 or 1", mask), len(lengths.rows)
    mask = given
    if mask.dim() == 2:
        mask = (
            mask[:, None]
            if max(lengths.rows, default=0) == 1 and len(mask) == count
            else mask[None]
        )
    elif mask.dim() == 4 and mask.shape[1] == 1:
        mask = mask[:, 0]
    rows = max(lengths.rows, default=queries)
    if (
        mask.dim() != 3
        or len(mask) not in (1, count)
        or mask.shape[1] < rows
        or mask.shape[2] < keys
    ):
        raise ValueError(
            f"{OP}: atten_mask must have one mask, or one for each of {count} sequences, of at "
            f"least {rows} queries and {keys} keys, got shape {list(given.shape)}"
        )
    if mask.stride(2) != 1 and mask.shape[2] > 1:
        raise ValueError(
            f"{OP}: atten_mask must be dense along its keys, got strides {given.stride()}"
        )
    return mask


def _refuse_compressed(mode: int, found: str) -> None:
    raise ValueError(
        f"{OP}: atten_mask must be triu(ones({COMPRESSED}, {COMPRESSED}), 1) in sparse_mode "
        f"{mode}, got {found}"
    )


def _check_compressed(mode: int, mask: Tensor | None, longest: int) -> None:
    """Sequences of up to `longest` tokens can use only that corner of the mask."""
    mask = _check_type(str(mode), mask)
    if mask.shape[-2:] != (COMPRESSED, COMPRESSED) or mask.numel() != COMPRESSED**2:
        _refuse_compressed(mode, f"shape {list(mask.shape)}")
    # On another device, reading the mask would wait for that device.
    if mask.is_cpu and not extension.is_upper_triangle(mask, min(longest, COMPRESSED)):
        _refuse_compressed(mode, "other values")
