"""One step on a grid: which tokens this rank computes, and where those that it owns are cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import require, require_count, require_one_device, require_size
from latenta.context_parallel.agreement import OwnWork, agree, stamp_of
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.grid import Grid
from latenta.context_parallel.ownership import Shard, head_and_tail
from latenta.layer.batch import (
    SpreadBatch,
    checked_counts,
    pages_needed,
    require_per_token,
    visible_lengths,
)
from latenta.layer.pages import Pages, check_new_tokens
from latenta.ops.cache import slots_of

# Up to so many new tokens, their states cost less to send than a longer context does.
DECODE_TOKENS = 128


class Decoded(NamedTuple):
    """The sequences whose new tokens every rank computes. Lengths count this rank's keys."""

    cu_seqlens_q: Tensor
    block_table: Tensor
    lengths: Tensor
    visible: Tensor  # For each token
    slots: Tensor  # Negative for another rank's token
    ends: Tensor  # The keys of all ranks up to each token


class Prefilled(NamedTuple):
    """The sequences whose new tokens the prefill ranks split."""

    new: list[range]  # The positions of each one's new tokens
    reach: list[range]  # From the position of this rank's first token of each to past its last
    offsets: list[int]  # Of this rank's tokens of each
    places: Tensor  # Of this rank's tokens in their sequences
    block_table: Tensor
    most_held: int  # By any rank
    order: Tensor  # Where each token is among the [prefill ranks * most_held] rows
    slots: Tensor  # For the tokens of all ranks, in their own order


@dataclass(frozen=True, kw_only=True, eq=False)
class GridBatch(SpreadBatch):
    """What `MLAAttention` takes on a grid, in place of a `Batch`.

    A layer then maps this rank's rows to this rank's rows: `local` picks those before the first
    layer, and `restore` collects all of them after the last. Make one with `GridBatch.build` or
    `GridAllocator.extend`, on all ranks together.
    """

    grid: Grid
    page_size: int
    pages_needed: int
    seq_lens: Tensor  # [B], of the whole sequences
    cu_seqlens_q: Tensor  # [B + 1], of all new tokens
    tokens: Tensor  # Which of those this rank computes: the decoded ones, then its prefilled ones
    positions: Tensor  # Theirs, as rows of the cos_sin table
    query_scale: Tensor | None
    decoded: Decoded | None
    prefilled: Prefilled | None
    order: Tensor  # Where each token is among all decoded ones, then all prefilled ones
    # The last indexer's top_k and choices, for later layers that have none
    selections: dict[int, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def build(
        cls,
        grid: Grid,
        block_table: Tensor,
        seq_lens: Sequence[int] | Tensor,
        page_size: int,
        *,
        new_tokens: Sequence[int] | Tensor | None = None,
        positions: Tensor | None = None,
        query_scale: Tensor | None = None,
        decode_tokens: int = DECODE_TOKENS,
    ) -> GridBatch:
        """As `Batch.build`; only `block_table` and `page_size` are this rank's own.

        Args:
            decode_tokens: A sequence is decoded if it has one new token, or at most this many and
                as many earlier ones. The others are prefilled.
        """
        op = "GridBatch.build"
        require(op, Grid, grid=grid)
        with OwnWork(op, grid.group):
            require(op, Tensor, block_table=block_table)
            require_size(op, 1, page_size=page_size)
            require_count(op, 1, decode_tokens=decode_tokens)
            lengths, new = checked_counts(op, seq_lens, new_tokens, True)
            per_token = {"positions": positions, "query_scale": query_scale}
            require_one_device(op, block_table=block_table, **per_token)
            require_per_token(op, sum(new), **per_token)
            needed = pages_needed(
                op, block_table, [grid.shard.count(n) for n in lengths], page_size
            )
            facts: dict[str, object] = {
                "seq_lens": lengths,
                "new_tokens": new,
                "decode_tokens": decode_tokens,
            }
            facts["positions"] = None if positions is None else positions.tolist()
        similar = {} if query_scale is None else {"query_scale": query_scale}
        agree(op, grid.group, facts | {"grid": grid, "query_scale": bool(similar)}, similar)

        step = _Step(grid, block_table, page_size, lengths, new)
        most = [
            max(min(decode_tokens, length - n), 1) for length, n in zip(lengths, new, strict=True)
        ]
        few = [b for b, n in enumerate(new) if 0 < n <= most[b]]
        many = [b for b, n in enumerate(new) if n > most[b]]
        held = [step.held(many, rank) for rank in range(grid.prefill_ranks)]
        tokens = torch.cat([step.tokens_of(few), held[grid.prefill_rank]])
        return cls(
            grid=grid,
            page_size=page_size,
            pages_needed=needed,
            seq_lens=step.tensor(lengths),
            cu_seqlens_q=step.tensor(step.starts),
            tokens=tokens,
            positions=(step.places if positions is None else positions)[tokens],
            query_scale=None if query_scale is None else query_scale[tokens],
            decoded=step.decoded(few) if few else None,
            prefilled=step.prefilled(many, held) if many else None,
            order=step.tokens_of(few + many).argsort(),
        )

    @property
    def decoded_tokens(self) -> int:
        return 0 if self.decoded is None else len(self.decoded.slots)

    def local(self, rows: Tensor) -> Tensor:
        """This rank's of `rows` [T, ...], such as token ids or hidden states."""
        self._require_rows("GridBatch.local", rows, len(self.order))
        return rows if self.prefilled is None else rows[self.tokens]

    def restore(self, rows: Tensor) -> Tensor:
        """All ranks' rows [T, ...] in token order, on every rank."""
        op = "GridBatch.restore"
        if self.prefilled is None:
            self._require_rows(op, rows, len(self.tokens))
            return rows
        with OwnWork(op, self.grid.group):
            self._require_rows(op, rows, len(self.tokens))
            require_one_device(op, batch=self.tokens, rows=rows)
        link = self.begin(op, {"rows": rows[:0]}, {})
        (prefilled,) = self.all_prefilled(link, rows[self.decoded_tokens :])
        return torch.cat([rows[: self.decoded_tokens], prefilled])[self.order]

    def begin(
        self,
        op: str,
        shaped: dict[str, Any],
        settings: dict[str, Any],
        similar: dict[str, Tensor] | None = None,
        after: Tensor | None = None,
    ) -> Link:
        """Starts a call of all ranks on this batch. The arguments are those of `stamp_of`."""
        lengths = {"seq_lens": self.seq_lens, "cu_seqlens_q": self.cu_seqlens_q}
        settings = settings | {
            "grid.decode_ranks": self.grid.decode_ranks,
            "grid.interleave": self.grid.shard.interleave,
            "batch.decoded_tokens": self.decoded_tokens,
        }
        stamp = stamp_of(
            op,
            self.grid.group,
            self.seq_lens if after is None else after,
            shaped=shaped,
            lengths=lengths,
            settings=settings,
            similar=similar or {},
        )
        return Link(op, stamp, self.grid.group)

    def all_prefilled(self, world: Link, *parts: Tensor) -> list[Tensor]:
        """From the rows of this rank's prefilled tokens to those of all, in their own order."""
        assert self.prefilled is not None
        link, most = world._replace(group=self.grid.prefill_group), self.prefilled.most_held
        order = self.prefilled.order
        gathered = link.gather(*[padded(part, most) for part in parts])
        return [part[order // most, order % most] for part in gathered]

    @staticmethod
    def _require_rows(op: str, rows: Tensor, count: int) -> None:
        require(op, Tensor, rows=rows)
        if rows.shape[:1] != (count,):
            raise ValueError(f"{op}: rows must have shape [{count}, ...], got {list(rows.shape)}")


def padded(rows: Tensor, count: int) -> Tensor:
    if len(rows) == count:
        return rows
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def own_slots(
    shard: Shard, places: Tensor, block_table: Tensor, page_size: int, offsets: Tensor
) -> Tensor:
    """`slots_of` positions in whole sequences; -1 for one that is negative or another rank's."""
    local = shard.local(places).where((shard.owner(places) == shard.rank) & (places >= 0), -1)
    return slots_of(local, block_table, page_size, cu_seqlens=offsets)


class _Step:
    """Works out the parts of a GridBatch."""

    def __init__(
        self, grid: Grid, table: Tensor, page_size: int, lengths: Sequence[int], new: Sequence[int]
    ) -> None:
        self.grid, self.table, self.lengths, self.new = grid, table, lengths, new
        self.starts = [0, *accumulate(new)]
        offsets = self.tensor(self.starts)
        self.places = visible_lengths(self.tensor(lengths), offsets, self.starts[-1]) - 1
        self.slots = own_slots(grid.shard, self.places, table, page_size, offsets)

    def tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.table.device)

    def _joined(self, runs: list[tuple[int, range]]) -> Tensor:
        """Returns the tokens of these runs, each within one sequence's new tokens."""
        each = [torch.arange(x.start, x.stop, device="cpu") + self.starts[b] for b, x in runs]
        return torch.cat(each).to(self.table.device) if each else self.tensor([])

    def tokens_of(self, sequences: list[int]) -> Tensor:
        return self._joined([(b, range(self.new[b])) for b in sequences])

    def _chunks(self, b: int, rank: int) -> tuple[range, range]:
        return head_and_tail(self.new[b], rank, self.grid.prefill_ranks)

    def held(self, sequences: list[int], rank: int) -> Tensor:
        return self._joined([(b, chunk) for b in sequences for chunk in self._chunks(b, rank)])

    def decoded(self, sequences: list[int]) -> Decoded:
        tokens, shard = self.tokens_of(sequences), self.grid.shard
        return Decoded(
            self.tensor([0, *accumulate(self.new[b] for b in sequences)]),
            self.table[sequences],
            self.tensor([shard.count(self.lengths[b]) for b in sequences]),
            shard.count(self.places[tokens] + 1),
            self.slots[tokens],
            self.places[tokens] + 1,
        )

    def prefilled(self, sequences: list[int], held: list[Tensor]) -> Prefilled:
        new = [range(self.lengths[b] - self.new[b], self.lengths[b]) for b in sequences]
        own = [self._chunks(b, self.grid.prefill_rank) for b in sequences]
        most = max(map(len, held))
        rows = torch.cat([torch.arange(len(x)) + rank * most for rank, x in enumerate(held)])
        return Prefilled(
            new=new,
            reach=[x[head.start : tail.stop] for x, (head, tail) in zip(new, own, strict=True)],
            offsets=[0, *accumulate(len(head) + len(tail) for head, tail in own)],
            places=self.places[held[self.grid.prefill_rank]],
            block_table=self.table[sequences],
            most_held=most,
            order=rows.to(self.table.device)[torch.cat(held).argsort()],
            slots=self.slots[self.tokens_of(sequences)],
        )


class GridAllocator(Pages[GridBatch]):
    """A `PageAllocator` for one rank's cache. Every rank has one, and makes the same calls.

    A sequence takes as many pages on each rank as on the fullest, so all run out together.
    """

    def __init__(
        self,
        grid: Grid,
        pages: int,
        page_size: int,
        *,
        device: torch.device | str = "cpu",
        decode_tokens: int = DECODE_TOKENS,
    ) -> None:
        op = "GridAllocator"
        require(op, Grid, grid=grid)
        with OwnWork(op, grid.group):
            require_count(op, 1, decode_tokens=decode_tokens)
            super().__init__(pages, page_size, device=device)
        agree(
            op, grid.group, {"pages": pages, "page_size": page_size, "decode_tokens": decode_tokens}
        )
        self.grid, self.decode_tokens = grid, decode_tokens

    def extend(self, new_tokens: Mapping[Any, int]) -> GridBatch:
        """Reserves pages for each sequence's new tokens, and returns their batch, in that order."""
        op = "GridAllocator.extend"
        with OwnWork(op, self.grid.group):
            check_new_tokens(op, new_tokens)
        # Keys of other types need not print alike on all ranks.
        counts = [
            (key if isinstance(key, (str, int)) else None, n) for key, n in new_tokens.items()
        ]
        lengths = [self.length(key) for key in new_tokens]
        facts = {"new_tokens": counts, "the sequences' lengths": lengths}
        agree(op, self.grid.group, facts | {"free_pages": self.free_pages})
        return super().extend(new_tokens)

    def pages_for(self, tokens: int) -> int:
        require_count("GridAllocator.pages_for", 0, tokens=tokens)
        return super().pages_for(self.grid.shard._replace(rank=0).count(tokens))

    def _batch(self, table: Tensor, lengths: list[int], new: list[int]) -> GridBatch:
        return GridBatch.build(
            self.grid,
            table,
            lengths,
            self.page_size,
            new_tokens=new,
            decode_tokens=self.decode_tokens,
        )
