"""Makes sure that ranks which exchange tensors are in the same call, with the same arguments.

Before a call sends anything else, its ranks exchange a header whose size never varies. It holds a
hash of what they must share, or says that a rank has refused its input. So either all of them go
on, with messages of one size, or all raise. A CUDA graph cannot capture that comparison; there, a
stamp that ends each message turns a disagreement into NaN.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from latenta._core.internals import process_group_named
from latenta._core.library import register_in_python

# Ranks may compute a tensor such as the queries with different roundings. So the header has a few
# signed sums of its values, which may differ by a share of its norm, and then that norm.
_SUMS, _TOLERANCE, _MOST_TENSORS = 8, 0.1, 3
HEADER_BYTES = 8 * (1 + _MOST_TENSORS * (_SUMS + 1))

_REFUSAL = "refusal"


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
            f"{op}: another rank did not answer; it may have died ({error})"
        ) from error


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _hash_of(facts: object) -> int:
    """It has 48 bits, which a float64 holds exactly."""
    return int.from_bytes(blake2b(repr(facts).encode(), digest_size=6).digest(), "little")


def _summary_of(values: Tensor) -> list[float]:
    flat = values.flatten().float()
    even, odd = pad(flat, (0, -len(flat) % (2 * _SUMS))).view(-1, 2, _SUMS).sum(0)
    return [*(even - odd).tolist(), float(flat.norm())]


def _headers(op: str, group: ProcessGroup, own: list[float]) -> Tensor:
    """Returns the header of each rank, on the host."""
    config = dist.get_backend_config(group)
    device = "cpu" if "cpu:" in config else config.partition(":")[0]
    own = own + [0.0] * (HEADER_BYTES // 8 - len(own))
    sent = torch.tensor([own] * group.size(), dtype=torch.float64, device=device)
    received = torch.empty_like(sent)
    with waiting_for_ranks(op):
        dist.all_to_all_single(received, sent, group=group)
    return received.cpu()


def _compare(
    op: str, group: ProcessGroup, facts: dict[str, str], similar: Mapping[str, Tensor]
) -> ValueError | None:
    """Returns the same error on every rank, or None on all."""
    if group.size() == 1:
        return None
    summaries = [x for values in similar.values() for x in _summary_of(values)]
    headers = _headers(op, group, [_hash_of(facts), *summaries])
    if len(set(headers[:, 0].tolist())) > 1:
        every: list[Any] = [None] * group.size()
        with waiting_for_ranks(op):
            dist.all_gather_object(every, facts, group)
        return _first_difference(op, every)
    for name, each in zip(similar, headers[:, 1:].split(_SUMS + 1, 1), strict=False):
        distances = (each[:, :_SUMS] - each[0, :_SUMS]).norm(dim=1)
        if distances.max() > _TOLERANCE * each[:, _SUMS].max():
            return ValueError(
                f"{op}: {name} must be the same on all ranks, got other values on rank "
                f"{int(distances.argmax())} than on rank 0"
            )
    return None


def _first_difference(op: str, every: Sequence[dict[str, str]]) -> ValueError:
    for rank, theirs in enumerate(every):
        if _REFUSAL in theirs:
            return ValueError(f"{op}: rank {rank} refused its input ({theirs[_REFUSAL]})")
    rank, theirs = next((rank, x) for rank, x in enumerate(every) if x != every[0])
    name = next(x for x in every[0] | theirs if every[0].get(x) != theirs.get(x))
    return ValueError(
        f"{op}: {name} must be the same on all ranks, got {every[0].get(name, 'none')[:200]} on "
        f"rank 0 and {theirs.get(name, 'none')[:200]} on rank {rank}"
    )


def agree(
    op: str,
    group: ProcessGroup,
    facts: Mapping[str, object],
    similar: Mapping[str, Tensor] | None = None,
) -> None:
    """Raises on every rank unless all have the same facts, and none has refused its input."""
    own = {"the call": op} | {name: str(fact) for name, fact in facts.items()}
    if error := _compare(op, group, own, similar or {}):
        raise error


class OwnWork:
    """Encloses what a rank checks and computes by itself, just before `agree` or `stamp_of`.

    If that raises, this rank tells the others in place of agreeing, so they raise too.
    """

    def __init__(self, op: str, group: ProcessGroup) -> None:
        self.op, self.group = op, group

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not (torch.compiler.is_compiling() or is_capturing()):
            _compare(self.op, self.group, {_REFUSAL: str(error)}, {})


def _begin(
    after: Tensor,
    shaped: list[Tensor],
    lengths: list[Tensor],
    settings: list[float],
    names: str,
    op: str,
    group_name: str,
    similar: Sequence[Tensor] | None = None,
) -> Tensor:
    shapes = [f"{x.dtype} of shape {list(x.shape)}" for x in shaped]
    if not is_capturing():
        values = [*shapes, *(x.tolist() for x in lengths), *(f"{x:.15g}" for x in settings)]
        labels = names.split()
        facts = dict(zip(labels, values, strict=False))
        tensors = dict(zip(labels[len(values) :], similar or (), strict=True))
        agree(op, group_named(group_name), facts | {"the tensors": list(tensors)}, tensors)
    own = _hash_of((op, shapes, names, settings))
    counts = torch.cat([after.new_full((1,), own, dtype=torch.int64), *lengths]).long()
    return (counts * torch.arange(1, 2 * len(counts), 2, device=after.device)).sum(0, keepdim=True)


_begin_op = register_in_python(
    "begin_exchanges",
    "(Tensor like, Tensor[] shaped, Tensor[] lengths, float[] settings, str names, str op, "
    "str group, Tensor[]? similar=None) -> Tensor",
    _begin,
    lambda after, *_: after.new_empty(1, dtype=torch.int64),
)


def stamp_of(
    op: str,
    group: ProcessGroup,
    after: Tensor,
    *,
    shaped: Mapping[str, Tensor],
    lengths: Mapping[str, Tensor | None],
    settings: Mapping[str, float | None],
    similar: Mapping[str, Tensor],
) -> Tensor:
    """`agree` as an operator, for arguments that have been checked. Returns the call's stamp.

    Args:
        after: The last result of this rank's own work, which a compiled graph thus does first.
        shaped: Tensors whose shapes and dtypes must be the same.
        lengths: Vectors of integers that must be the same.
        similar: At most three tensors that must be the same but for rounding.
    """
    vectors = {name: x for name, x in lengths.items() if x is not None}
    numbers = {name: float(x) for name, x in settings.items() if x is not None}
    names = " ".join([*shaped, *vectors, *numbers, *similar])
    parts: Sequence[Mapping[str, Any]] = shaped, vectors, numbers
    stamp: Tensor = _begin_op(
        after,
        *[list(part.values()) for part in parts],
        names,
        op,
        group.group_name,
        [*similar.values()],
    )
    return stamp
