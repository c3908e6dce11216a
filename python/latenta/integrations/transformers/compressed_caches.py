"""Shows compressed layers of transformers' cache to latenta, and takes a step's results back.

Their entries are used in place. The window and the compressors' tails are short, so a step works on
copies of them with room for its new tokens. The cache stays what the stock model would hold.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta.cache.paged import LatentCache
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches
from latenta.weights.compressed import CompressedWeights
from latenta.weights.projections import shape_of


class Columns(NamedTuple):
    """A padded step [B, S]. A window counts columns, and a compressor only real tokens."""

    counts: Tensor  # [B, past + S + 1]: the real tokens before each column
    held: int  # Earlier columns that a window reaches
    tokens: Tensor | None  # The real ones among the B * S; None if all are
    batch: CompressedBatch  # Of those, without the tables that depend on a layer's rate
    sizes: Tensor  # [B, S]: the real tokens in each column's window

    @classmethod
    def of(cls, counts: Tensor, new: int, window: int) -> "Columns":
        arange = partial(torch.arange, device=counts.device)
        rows, total = len(counts), counts.shape[1] - 1
        held = min(total - new, window - 1)
        recent, width = counts[:, -(held + new + 1) :], held + new
        real = recent.diff() > 0
        ends = arange(total - new, total) + 1
        sizes = counts[:, ends] - counts[:, (ends - window).clamp(min=0)]
        tokens = None if real[:, held:].all() else real[:, held:].flatten().nonzero()[:, 0]
        # Padding goes to a column that is dropped.
        columns = (recent[:, :-1] % width).where(real, width)
        table = counts.new_full((rows, width + 1), -1).scatter_(
            1, columns, arange(rows * width).view(rows, width)
        )
        batch = CompressedBatch(
            seq_lens=counts[:, -1],
            cu_seqlens_q=pad((counts[:, -1] - counts[:, -new - 1]).cumsum(0), (1, 0)),
            longest=total,
            window_table=table[:, :-1],
            entry_table=arange(rows)[:, None],
            positions=arange(rows * new) if tokens is None else tokens,
            window_sizes=sizes.flatten() if tokens is None else sizes.flatten()[tokens],
        )
        return cls(counts, held, tokens, batch, sizes)

    @property
    def new(self) -> int:
        return self.sizes.shape[1]

    def groups_before(self, rate: int) -> Tensor:
        """[B, 1]"""
        return self.counts[:, -self.new - 1, None] // rate


def _as_cache(rows: Tensor) -> LatentCache:
    return LatentCache(rows, rows[..., :0])


class Stream:
    """One compressor's entries and state, in a step of `like` [B, new, any]."""

    def __init__(
        self, layer: Any, name: str, like: Tensor, counts: Tensor, form: tuple[int, int, bool]
    ) -> None:
        """`counts` is that of `Columns`, and `form` an entry's width, the rate and any overlap."""
        width, self.rate, self.earlier = form
        self.layer, self.name, self.counts, self.new = layer, name, counts, like.shape[1]
        self.before = counts[:, -self.new - 1, None] // self.rate
        self.entries = self._entries(like, width)
        # The tail, and then a row for each new token
        front, room = (1 + self.earlier) * self.rate, self.new + -self.new % self.rate
        self.state = like.new_zeros(len(like), front + room, 2 * (1 + self.earlier) * width)
        if (tail := layer.compression_tails.get(name)) is not None:
            self.state[:, :front] = _checked(f"{name} tail", tail, self.state[:, :front])

    def _entries(self, like: Tensor, width: int) -> Tensor:
        held: Tensor | None = self.layer.compressed_states.get(self.name)
        needed = -(-(self.counts.shape[1] - 1) // self.rate)
        if held is not None:
            _checked(f"{self.name} entries", held[:, :0], like.new_empty(len(like), 0, width))
            if held.shape[1] >= needed and held.stride(2) == 1 and not held.requires_grad:
                return held
        # Growing by an eighth makes copying a constant cost a token.
        entries = like.new_zeros(len(like), needed + needed // 8 + 1, width)
        if held is not None:
            entries[:, : min(held.shape[1], needed)] = held[:, :needed]
        return entries

    def cache(self) -> LatentCache:
        """Each row of the batch is a page."""
        return _as_cache(self.entries)

    def state_pages(self) -> Tensor:
        return self.state.view(-1, self.rate, self.state.shape[2])

    def state_table(self) -> Tensor:
        """Each group is a page, and the first page is that of the tail's first group."""
        arange = partial(torch.arange, device=self.state.device)
        pages, first = self.state.shape[1] // self.rate, self.before - int(self.earlier)
        return (arange(pages) - first) % pages + arange(len(first))[:, None] * pages

    def commit(self) -> None:
        state, rate = self.state, self.rate
        groups = state.unfold(1, (1 + self.earlier) * rate, rate).mT
        closed = self.counts[:, -1] // rate - self.before[:, 0]
        tail = groups[torch.arange(len(state), device=state.device), closed]
        self.layer.compressed_states[self.name] = self.entries
        known = self.counts, self.new, rate, self.name, tail, groups[:, :-1]
        self.layer.update_compressed_states(self.entries[:, :0], *known)


class OpenLayer:
    """Of DeepSeek-V4."""

    def __init__(
        self, layer: Any, weights: CompressedWeights, hidden: Tensor, columns: Columns
    ) -> None:
        self.layer, self.columns = layer, columns
        self.rows = hidden.new_zeros(len(hidden), columns.held + columns.new, weights.head_dim)
        if columns.held:
            keys = _checked("keys", layer.keys[:, 0, -columns.held :], self.rows[:, : columns.held])
            self.rows[:, : columns.held] = keys
        compressors = {
            "compressor": weights.compressor,
            "indexer": weights.indexer and weights.indexer.compressor,
        }
        self.streams: dict[str, Stream] = {}
        for name, each in compressors.items():
            if each is not None:
                form = shape_of(each.values)[0] // (1 + each.overlap), weights.rate, each.overlap
                self.streams[name] = Stream(layer, name, hidden, columns.counts, form)

    def caches(self) -> CompressedCaches:
        streams = [self.streams.get(name) for name in ("compressor", "indexer")]
        entries, states = (
            [x and x.cache() for x in streams],
            [x and x.state_pages() for x in streams],
        )
        return CompressedCaches(_as_cache(self.rows.flatten(0, 1)[:, None]), *entries, *states)  # type: ignore[arg-type]

    def commit(self) -> None:
        new_rows = self.rows[:, None, self.columns.held :]
        self.layer.update(new_rows, new_rows)
        for stream in self.streams.values():
            stream.commit()


def _checked(name: str, held: Tensor, like: Tensor) -> Tensor:
    if (held.shape, held.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"latenta: the cache's {name} must be {like.dtype} of shape {list(like.shape)}, "
            f"got {held.dtype} of shape {list(held.shape)}"
        )
    return held
