"""The collectives. Several tensors travel as one message of bytes, which ends in the call's stamp.

They are registered operators, so torch.compile and CUDA graphs take them as they take kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.library import register_in_python
from latenta.context_parallel.agreement import group_named, is_capturing, waiting_for_ranks

# Of each part of a message, as the GPU's fast kernels need it.
ALIGNMENT = 16

# Up to this size a message goes to each rank directly, in one hop, and not around a ring.
DIRECT_BYTES = 1 << 20


def _bytes_of(part: Tensor) -> int:
    """For each rank: the first axis of a part counts ranks."""
    return math.prod(part.shape[1:]) * part.element_size()


def _starts(parts: Sequence[Tensor]) -> list[int]:
    """Of each part, and of the stamp."""
    starts = [0]
    for part in parts:
        starts.append(starts[-1] + (_bytes_of(part) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
    return starts


def _views(messages: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    return [
        messages[:, start : start + _bytes_of(part)]
        .view(part.dtype)
        .view(len(messages), *part.shape[1:])
        for start, part in zip(_starts(parts)[:-1], parts, strict=True)
    ]


def _new_messages(parts: Sequence[Tensor], ranks: int) -> Tensor:
    return parts[0].new_empty(ranks, _starts(parts)[-1] + ALIGNMENT, dtype=torch.uint8)


def _spoil_strangers(received: Tensor, stamps: Tensor, expected: Tensor) -> None:
    """Ranks that replay a CUDA graph have compared nothing on the host, and cannot raise."""
    if is_capturing():
        received.view(torch.uint8).masked_fill_(
            (stamps != expected).any(), 0xFF
        )  # NaN as any float


def _exchange(parts: list[Tensor], stamp: Tensor, op: str, group_name: str, ranks: int) -> Tensor:
    """Parts [1, ...] go to all ranks, and parts [ranks, ...] are dealt out."""
    group = group_named(group_name)
    sent, received = _new_messages(parts, len(parts[0])), _new_messages(parts, ranks)
    for view, part in zip(_views(sent, parts), parts, strict=True):
        view.copy_(part)
    sent.view(torch.int64)[:, -1] = stamp
    with waiting_for_ranks(op):
        if len(sent) > 1 or sent.nbytes <= DIRECT_BYTES:
            dist.all_to_all_single(received, sent.expand_as(received).contiguous(), group=group)
        else:  # The function has a new name from torch 2.13 on.
            getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(received, sent, group)
    _spoil_strangers(received, received.view(torch.int64)[:, -1], stamp)
    return received


def _sum(values: Tensor, stamp: Tensor, op: str, group_name: str) -> Tensor:
    group, digits = group_named(group_name), stamp.view(torch.uint8).float()
    message = torch.cat([values.flatten(), digits])
    with waiting_for_ranks(op):
        dist.all_reduce(message, group=group)
    _spoil_strangers(message, message[values.numel() :], digits * group.size())
    return message[: values.numel()].view(values.shape)


_exchange_op = register_in_python(
    "exchange",
    "(Tensor[] parts, Tensor stamp, str op, str group, int ranks) -> Tensor",
    _exchange,
    lambda parts, _stamp, _op, _group, ranks: _new_messages(parts, ranks),
)
_sum_op = register_in_python(
    "sum_over_ranks",
    "(Tensor values, Tensor stamp, str op, str group) -> Tensor",
    _sum,
    lambda values, *_: values.new_empty(values.shape),
)


class Link(NamedTuple):
    """One call's use of a group; None is the group of this rank alone."""

    op: str
    stamp: Tensor
    group: ProcessGroup | None

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    def gather(self, *parts: Tensor) -> list[Tensor]:
        """Each part as [ranks, ...], from all ranks."""
        return self.deal(*[part[None] for part in parts])

    def deal(self, *parts: Tensor) -> list[Tensor]:
        """Sends row r of each part [ranks, ...] to rank r, and returns the rows sent here."""
        if self.group is None or self.ranks == 1:
            return list(parts)
        name = self.group.group_name
        return _views(_exchange_op(list(parts), self.stamp, self.op, name, self.ranks), parts)

    def sum(self, values: Tensor) -> Tensor:
        """Of float32 values."""
        if self.group is None:
            return values
        total: Tensor = _sum_op(values, self.stamp, self.op, self.group.group_name)
        return total
