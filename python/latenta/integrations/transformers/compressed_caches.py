"""Shows one layer of transformers' DeepSeek-V4 cache to latenta, and takes a step's results back.

Its entries are used in place. The window and the compressors' tails are short, so a step works on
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


class OpenLayer:
    def __init__(
        self, layer: Any, weights: CompressedWeights, hidden: Tensor, columns: Columns
    ) -> None:
        self.layer, self.columns, self.rate = layer, columns, weights.rate
        self.rows = hidden.new_zeros(len(hidden), columns.held + columns.new, weights.head_dim)
        if columns.held:
            keys = _checked("keys", layer.keys[:, 0, -columns.held :], self.rows[:, : columns.held])
            self.rows[:, : columns.held] = keys
        compressors = {
            "compressor": weights.compressor,
            "indexer": weights.indexer and weights.indexer.compressor,
        }
        self.earlier = int(weights.compressor is not None and weights.compressor.overlap)
        self.entries: dict[str, Tensor] = {}
        self.states: dict[str, Tensor] = {}
        for name, each in compressors.items():
            if each is not None:
                width = shape_of(each.values)[0]
                self.entries[name] = self._entries(name, width // (1 + each.overlap))
                self.states[name] = self._state(name, 2 * width)

    def _entries(self, name: str, width: int) -> Tensor:
        held, needed = (
            self.layer.compressed_states.get(name),
            -(-self.columns.batch.longest // self.rate),
        )
        if held is not None:
            _checked(f"{name} entries", held[:, :0], self.rows.new_empty(len(self.rows), 0, width))
            if held.shape[1] >= needed and held.stride(2) == 1 and not held.requires_grad:
                entries: Tensor = held
                return entries
        # Growing by an eighth makes copying a constant cost a token.
        entries = self.rows.new_zeros(len(self.rows), needed + needed // 8 + 1, width)
        if held is not None:
            entries[:, : min(held.shape[1], needed)] = held[:, :needed]
        return entries

    def _state(self, name: str, width: int) -> Tensor:
        """The tail, and then a row for each new token."""
        front = (1 + self.earlier) * self.rate
        state = self.rows.new_zeros(
            len(self.rows), front + self.columns.new + -self.columns.new % self.rate, width
        )
        if (tail := self.layer.compression_tails.get(name)) is not None:
            state[:, :front] = _checked(f"{name} tail", tail, state[:, :front])
        return state

    def caches(self) -> CompressedCaches:
        names = "compressor", "indexer"
        entries = (_as_cache(self.entries[x]) if x in self.entries else None for x in names)
        states = (
            self.states[x].view(-1, self.rate, self.states[x].shape[2])
            if x in self.states
            else None
            for x in names
        )
        return CompressedCaches(_as_cache(self.rows.flatten(0, 1)[:, None]), *entries, *states)  # type: ignore[arg-type]

    def state_table(self) -> Tensor:
        """Each group is a page, and the first page is that of the tail's first group."""
        arange = partial(torch.arange, device=self.rows.device)
        pages = self.states["compressor"].shape[1] // self.rate
        first = self.columns.groups_before(self.rate) - self.earlier
        return (arange(pages) - first) % pages + arange(len(first))[:, None] * pages

    def commit(self) -> None:
        layer, columns, rate = self.layer, self.columns, self.rate
        new_rows = self.rows[:, None, columns.held :]
        layer.update(new_rows, new_rows)
        for name, state in self.states.items():
            groups = state.unfold(1, (1 + self.earlier) * rate, rate).mT
            closed = columns.counts[:, -1] // rate - columns.groups_before(rate)[:, 0]
            tail = groups[torch.arange(len(state), device=state.device), closed]
            entries = layer.compressed_states[name] = self.entries[name]
            known = columns.counts, columns.new, rate, name, tail, groups[:, :-1]
            layer.update_compressed_states(entries[:, :0], *known)


def _checked(name: str, held: Tensor, like: Tensor) -> Tensor:
    if (held.shape, held.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"latenta: the cache's {name} must be {like.dtype} of shape {list(like.shape)}, "
            f"got {held.dtype} of shape {list(held.shape)}"
        )
    return held
