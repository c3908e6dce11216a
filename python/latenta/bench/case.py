"""What a benchmark case is, and what measuring it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import TypeVar

import torch
from torch import Tensor

from latenta.bench.machine import rotation_bytes

Call = Callable[[], Tensor]
Buffers = TypeVar("Buffers")


@dataclass(frozen=True)
class Work:
    """The least that any kernel must do. Flops are useful ones: half the square when causal."""

    flops: float
    bytes: float
    copies: bool = False  # Writes about as much as it reads, so is held against copy bandwidth
    in_place: bool = False  # Writes where it read, which may be faster than a copy
    unquantised_flops: float = 0  # Those of an int8 case whose inputs are bfloat16


@dataclass(frozen=True)
class Race:
    """Calls that give the same result."""

    latenta: Call
    peers: dict[str, Call]
    work: Work | None  # None: it is held against no limit
    dtype: torch.dtype = torch.bfloat16
    compilable: dict[str, Call] = field(default_factory=dict)  # Peers that need torch.compile
    optional: dict[str, Call] = field(default_factory=dict)  # Peers that some machines cannot run
    shown: tuple[str, ...] = ()  # Peers whose ratio is reported even if they are not the best
    beside: dict[str, Call] = field(default_factory=dict)  # Other paths of latenta; no peers
    lossy: bool = False  # latenta rounds to 8 bits where a peer does not


@dataclass(frozen=True)
class Timing:
    """In seconds. The spread is the distance between the quartiles, as a share of the median."""

    median: float
    spread: float


@dataclass(frozen=True)
class Result:
    name: str
    time: Timing | None = None
    limit: float | None = None  # The least time that this machine could take
    bound: str | None = None  # "arithmetic" or "memory"
    peers: dict[str, Timing] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)  # Anything else, named with its unit

    @property
    def share(self) -> float | None:
        return self.limit / self.time.median if self.limit and self.time else None

    @property
    def best_peer(self) -> tuple[str, float] | None:
        """Its name, and its time over latenta's."""
        if not self.peers or not self.time:
            return None
        name = min(self.peers, key=lambda peer: self.peers[peer].median)
        return name, self.peers[name].median / self.time.median


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[], Race | Result]  # A case that is no race measures itself
    needs_transformers: bool = False


def copies_of(first: Buffers, size: int, clone: Callable[[Buffers], Buffers]) -> list[Buffers]:
    """Enough equal copies of `size` bytes to defeat the last-level cache, as a deep model does."""
    return [first, *(clone(first) for _ in range(rotation_bytes() // size))]


def rotating(call: Callable[[Buffers], Tensor], copies: Sequence[Buffers]) -> Call:
    turn = cycle(copies)
    return lambda: call(next(turn))
