"""Which rank holds which token. Integer arithmetic alone, on ints or on tensors of them."""

from typing import NamedTuple, TypeVar

from torch import Tensor

from latenta._core.arguments import (
    INDEX_DTYPES,
    require,
    require_count,
    require_dtype,
    require_size,
)

Count = TypeVar("Count", int, Tensor)


def _require_rank(op: str, rank: int, ranks: int) -> None:
    require_size(op, 1, ranks=ranks)
    require_size(op, 0, rank=rank)
    if rank >= ranks:
        raise ValueError(f"{op}: rank must be below ranks={ranks}, got {rank}")


class Shard(NamedTuple):
    """One rank's part of a cache. The ranks take turns, `interleave` tokens at a time."""

    rank: int
    ranks: int
    interleave: int = 1

    def _check(self, method: str, name: str, value: object) -> None:
        op = f"Shard.{method}"
        _require_rank(op, self.rank, self.ranks)
        require_size(op, 1, interleave=self.interleave)
        if isinstance(value, Tensor):
            require_dtype(op, INDEX_DTYPES, **{name: value})
        else:
            require(op, int, **{name: value})

    def owner(self, position: Count) -> Count:
        self._check("owner", "position", position)
        return position // self.interleave % self.ranks

    def local(self, position: Count) -> Count:
        """Where a token is stored among those of its owner."""
        self._check("local", "position", position)
        turn = self.interleave
        return position // (turn * self.ranks) * turn + position % turn

    def position(self, local: Count) -> Count:
        """Where this rank's token stands in its sequence."""
        self._check("position", "local", local)
        turn = self.interleave
        return (local // turn * self.ranks + self.rank) * turn + local % turn

    def count(self, length: Count) -> Count:
        """How many of a sequence's first `length` tokens this rank holds."""
        self._check("count", "length", length)
        turn, cycle = self.interleave, self.interleave * self.ranks
        shifted = length + (cycle - turn - self.rank * turn)  # Cycles now end with this rank's turn
        begun = shifted % cycle - (cycle - turn)
        return shifted // cycle * turn + begun * (begun > 0)


def head_and_tail(tokens: int, rank: int, ranks: int) -> tuple[range, range]:
    """The two of 2 * ranks even chunks that a rank prefills. Each pair has as much causal work."""
    require_count("head_and_tail", 0, tokens=tokens)
    _require_rank("head_and_tail", rank, ranks)
    chunks = 2 * ranks

    def chunk(i: int) -> range:
        return range(i * tokens // chunks, (i + 1) * tokens // chunks)

    return chunk(rank), chunk(chunks - 1 - rank)
