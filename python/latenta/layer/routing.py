"""The native plan of a step, as the Python form of the layer follows it."""

from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from latenta._core.library import extension
from latenta.layer.batch import Batch


class Widths(NamedTuple):
    latent: int
    nope: int
    value: int
    top_k: int | None = None


class Path(Enum):
    """These are the values of latenta::Path."""

    ABSORBED = auto()
    FRESH = auto()
    CONTINUED = auto()
    SPARSE = auto()


class Route(NamedTuple):
    """Neighbouring sequences that take one path together."""

    path: Path
    sequences: list[int]
    tokens: slice
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor


def path_for(new: int, length: int, causal: bool, widths: Widths) -> Path:
    routes = extension.plan(widths[:3], widths.top_k, [length], [new], causal)
    return Path[routes[0][0]] if routes else Path.ABSORBED


def longest(batch: Batch) -> int:
    """On a GPU, a decode step may be captured, and replayed with any lengths that fit."""
    if batch.decode_only and not batch.slots.is_cpu:
        return batch.capacity
    return max(batch.lengths, default=0)


def routes_for(batch: Batch, widths: Widths) -> list[Route]:
    if batch.decode_only:
        whole = (batch.cu_seqlens_q, batch.seq_lens, batch.block_table)
        tokens = slice(0, len(batch.slots))
        sparse = widths.top_k is not None and longest(batch) > widths.top_k
        return [Route(Path.SPARSE if sparse else Path.ABSORBED, [], tokens, *whole)]
    plan = extension.plan(widths[:3], widths.top_k, batch.lengths, batch.new_tokens, batch.causal)
    return [
        Route(
            Path[path],
            list(range(first, first + count)),
            slice(token, token + tokens),
            batch.cu_seqlens_q[first : first + count + 1] - token,
            batch.seq_lens[first : first + count],
            batch.block_table[first : first + count],
        )
        for path, first, count, token, tokens in plan
    ]
