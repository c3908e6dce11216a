"""Which rank holds which token. Integer arithmetic alone, on ints or on tensors of them."""

from typing import NamedTuple, TypeVar

from torch import Tensor

Count = TypeVar("Count", int, Tensor)


class Shard(NamedTuple):
    """One rank's part of a cache. The ranks take turns, `interleave` tokens at a time."""

    rank: int
    ranks: int
    interleave: int = 1

    def owner(self, position: Count) -> Count:
        return position // self.interleave % self.ranks

    def local(self, position: Count) -> Count:
        """Where a token lies among those of its owner."""
        turn = self.interleave
        return position // (turn * self.ranks) * turn + position % turn

    def position(self, local: Count) -> Count:
        """Where this rank's token lies in its sequence."""
        turn = self.interleave
        return (local // turn * self.ranks + self.rank) * turn + local % turn

    def count(self, length: Count) -> Count:
        """How many of a sequence's first `length` tokens this rank holds."""
        turn, cycle = self.interleave, self.interleave * self.ranks
        shifted = length + (cycle - turn - self.rank * turn)  # Cycles now end with this rank's turn
        begun = shifted % cycle - (cycle - turn)
        return shifted // cycle * turn + begun * (begun > 0)


def head_and_tail(tokens: int, rank: int, ranks: int) -> tuple[range, range]:
    """The two of 2 * ranks even chunks that a rank prefills. Each pair has as much causal work."""
    chunks = 2 * ranks

    def chunk(i: int) -> range:
        return range(i * tokens // chunks, (i + 1) * tokens // chunks)

    return chunk(rank), chunk(chunks - 1 - rank)
