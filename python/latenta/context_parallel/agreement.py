"""Makes sure that ranks which exchange tensors are in the same call, with the same set-up.

The first time that a group meets some shapes, its ranks compare their set-ups on the host. Besides,
every call gets a stamp, a hash of its set-up, its lengths and its number, which travels with each
message. So a rank that has skipped a call cannot take part in the next one unnoticed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.internals import process_group_named
from latenta._core.library import register_in_python


@dataclass
class _History:
    calls: int = 0
    compared: set[int] = field(default_factory=set)  # Hashes of shapes


_histories: WeakKeyDictionary[ProcessGroup, _History] = WeakKeyDictionary()


def member_of(op: str, group: ProcessGroup | None) -> ProcessGroup:
    if group is None:
        if not dist.is_initialized():
            raise ValueError(f"{op}: group must exist; call torch.distributed.init_process_group")
        group = dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"{op}: group must be a ProcessGroup that has this rank, got {group!r}")
    return group


def group_named(name: Any) -> ProcessGroup:
    group: ProcessGroup = process_group_named(name)
    return group


@contextmanager
def waiting_for_ranks(op: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"{op}: another rank did not answer; it may have died or refused its input ({error})"
        ) from error


def agree(op: str, group: ProcessGroup, facts: Mapping[str, object]) -> None:
    """Raises on every rank unless all have the same facts."""
    own = {"the call": op} | {name: str(fact) for name, fact in facts.items()}
    every: list[Any] = [own] * group.size()
    if len(every) > 1:
        with waiting_for_ranks(op):
            dist.all_gather_object(every, own, group)
    for rank, theirs in enumerate(every):
        for name in every[0] | theirs:
            first, other = every[0].get(name, "none"), theirs.get(name, "none")
            if first != other:
                raise ValueError(
                    f"{op}: {name} must be the same on all ranks, got {first[:200]} on rank 0 "
                    f"and {other[:200]} on rank {rank}"
                )


def _begin(
    like: Tensor,
    shaped: list[Tensor],
    lengths: list[Tensor],
    settings: list[float],
    names: str,
    op: str,
    group_name: str,
) -> Tensor:
    group = group_named(group_name)
    history = _histories.setdefault(group, _History())
    history.calls += 1
    shapes = [f"{x.dtype} of shape {list(x.shape)}" for x in shaped]
    known = crc32(str((op, shapes)).encode())
    if known not in history.compared and not (
        like.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        values = [*shapes, *(x.tolist() for x in lengths), *(f"{x:.9g}" for x in settings)]
        facts = dict(zip(names.split(), values, strict=True))
        agree(op, group, facts | {"the number of calls": history.calls})
        history.compared.add(known)
    own = crc32(str((history.calls, known, names, settings)).encode())
    counts = torch.cat([like.new_full((1,), own, dtype=torch.int64), *lengths]).long()
    return (counts * torch.arange(1, 2 * len(counts), 2, device=like.device)).sum(0, keepdim=True)


_begin_op = register_in_python(
    "begin_exchanges",
    "(Tensor like, Tensor[] shaped, Tensor[] lengths, float[] settings, str names, str op, "
    "str group) -> Tensor",
    _begin,
    lambda like, *_: like.new_empty(1, dtype=torch.int64),
)


def stamp_of(
    op: str,
    group: ProcessGroup,
    shaped: Mapping[str, object],
    lengths: Mapping[str, object],
    settings: Mapping[str, object],
) -> Tensor:
    """Counts a call. Call it before any check: arguments of a wrong type are passed over."""
    tensors = {name: x for name, x in shaped.items() if isinstance(x, Tensor)}
    like = next(iter(tensors.values())) if tensors else torch.empty(0)
    vectors = {
        name: x
        for name, x in lengths.items()
        if isinstance(x, Tensor) and x.dim() == 1 and x.device == like.device
    }
    numbers = {name: float(x) for name, x in settings.items() if isinstance(x, (int, float))}
    parts: Sequence[Mapping[str, Any]] = tensors, vectors, numbers
    names = " ".join([name for part in parts for name in part])
    stamp: Tensor = _begin_op(
        like, *[list(part.values()) for part in parts], names, op, group.group_name
    )
    return stamp
