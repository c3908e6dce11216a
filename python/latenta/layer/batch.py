"""What one step adds to which sequences. Built once, and shared by all layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import (
    allow,
    require,
    require_count,
    require_items,
    require_memory,
    require_size,
    shape_of,
)
from latenta.layer.history import Origin
from latenta.ops.cache import slots_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """The new tokens of B sequences, packed one sequence after another.

    Make one with `Batch.build` or `PageAllocator.extend`.
    """

    positions: Tensor  # [T] rows of the cos_sin table
    slots: Tensor  # [T]
    seq_lens: Tensor  # [B], the new tokens included
    cu_seqlens_q: Tensor  # [B + 1]
    block_table: Tensor  # [B, pages]
    page_size: int
    query_scale: Tensor | None  # [T]
    causal: bool

    # Known on the host, so that a layer never reads a tensor to decide what to run.
    new_tokens: tuple[int, ...]
    lengths: tuple[int, ...]
    decode_only: bool  # No sequence has more than one new token
    pages_needed: int  # The highest page in use, plus one
    routes: dict[Any, Any] = field(default_factory=dict, repr=False)  # Not read; the manual has it
    # By top_k, the slots [T, top_k] that the last indexer chose, for later layers that have none
    selections: dict[int, Any] = field(default_factory=dict, repr=False)
    origin: Origin | None = field(default=None, init=False, repr=False)  # Set by an allocator

    def __post_init__(self) -> None:
        op = "Batch"
        require(op, Tensor, positions=self.positions, seq_lens=self.seq_lens)
        shape_of(op, "slots", self.slots, "T")
        require(op, Tensor, cu_seqlens_q=self.cu_seqlens_q, block_table=self.block_table)
        allow(op, Tensor, query_scale=self.query_scale)
        require(op, bool, causal=self.causal, decode_only=self.decode_only)
        require_size(op, 1, page_size=self.page_size)
        require_count(op, 0, pages_needed=self.pages_needed)
        require_items(op, "new_tokens", self.new_tokens, int)
        require_items(op, "lengths", self.lengths, int)

    @classmethod
    def build(
        cls,
        block_table: Tensor,
        seq_lens: Sequence[int] | Tensor,
        page_size: int,
        *,
        new_tokens: Sequence[int] | Tensor | None = None,
        positions: Tensor | None = None,
        query_scale: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Batch:
        """Describes a step whose new tokens are the last of their sequences.

        Args:
            block_table: [B, pages].
            seq_lens: Each sequence's length, the new tokens included.
            new_tokens: How many of those are new; by default one each.
            positions: [T]; by default each token's place in its sequence.
            query_scale: [T], as `mla_preprocess` takes it.
            slots: [T]. If given, the new tokens are cached there instead, and do not join their
                sequences: `seq_lens` leaves them out, and each sees its whole sequence.
        """
        op = "Batch.build"
        require(op, Tensor, block_table=block_table)
        require_size(op, 1, page_size=page_size)
        allow(op, Tensor, positions=positions, query_scale=query_scale, slots=slots)
        causal = slots is None
        lengths, new = checked_counts(op, seq_lens, new_tokens, causal)
        require_per_token(op, sum(new), positions=positions, query_scale=query_scale, slots=slots)
        needed = pages_needed(op, block_table, lengths, page_size)

        device = block_table.device
        offsets = [0, *accumulate(new)]
        cu_seqlens_q = torch.tensor(offsets, device=device)
        seq_lens = torch.tensor(lengths, dtype=torch.int64, device=device)
        shifts = seq_lens - cu_seqlens_q[1:] if causal else seq_lens - cu_seqlens_q[:-1]
        places = torch.arange(offsets[-1], device=device)
        places += shifts.repeat_interleave(cu_seqlens_q.diff(), output_size=offsets[-1])
        if slots is None:
            slots = slots_of(places, block_table, page_size, cu_seqlens=cu_seqlens_q)
        return cls(
            positions=places if positions is None else positions,
            slots=slots,
            seq_lens=seq_lens,
            cu_seqlens_q=cu_seqlens_q,
            block_table=block_table,
            page_size=page_size,
            query_scale=query_scale,
            causal=causal,
            new_tokens=new,
            lengths=lengths,
            decode_only=max(new, default=0) <= 1,
            pages_needed=needed,
        )

    @property
    def capacity(self) -> int:
        """The longest sequence that the block table can hold."""
        return self.block_table.shape[1] * self.page_size


def visible_lengths(
    seq_lens: Tensor, cu_seqlens_q: Tensor, tokens: int, causal: bool = True
) -> Tensor:
    """Counts the keys that each new token sees. It reads nothing on the host, nor out of bounds."""
    places = torch.arange(tokens, dtype=cu_seqlens_q.dtype, device=cu_seqlens_q.device)
    sequences = torch.searchsorted(cu_seqlens_q[1:-1].contiguous(), places, right=True)
    if not causal:
        return seq_lens[sequences]
    # An engine may pad a step with tokens of a sequence that has no keys.
    return ((seq_lens - cu_seqlens_q[1:])[sequences] + places + 1).clamp(min=0)


def checked_counts(
    op: str,
    seq_lens: Sequence[int] | Tensor,
    new_tokens: Sequence[int] | Tensor | None,
    causal: bool,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    lengths = _counts(op, "seq_lens", seq_lens)
    new = (1,) * len(lengths) if new_tokens is None else _counts(op, "new_tokens", new_tokens)
    if len(new) != len(lengths):
        raise ValueError(f"{op}: new_tokens must have {len(lengths)} entries, got {len(new)}")
    for b, (count, length) in enumerate(zip(new, lengths, strict=True)):
        if causal and count > length:
            raise ValueError(
                f"{op}: new_tokens[{b}] must be at most seq_lens[{b}], {length}, got {count}"
            )
    require_memory(op, torch.device("cpu"), 8 * sum(new), new_tokens=sum(new))
    return lengths, new


def _require_readable(op: str, name: str, tensor: Tensor) -> None:
    require(op, Tensor, **{name: tensor})
    if tensor.is_meta:
        raise ValueError(f"{op}: {name} must be on a device that holds values, got meta")


def _counts(op: str, name: str, given: Sequence[int] | Tensor) -> tuple[int, ...]:
    if isinstance(given, Tensor):
        _require_readable(op, name, given)
    counts = given.tolist() if isinstance(given, Tensor) else given
    if not isinstance(counts, Sequence):
        raise TypeError(f"{op}: {name} must be a sequence, got {type(counts).__name__}")
    require_count(op, 0, **{f"{name}[{b}]": count for b, count in enumerate(counts)})
    return tuple(counts)


def require_per_token(op: str, tokens: int, **arguments: Tensor | None) -> None:
    for name, given in arguments.items():
        if given is not None and given.shape != (tokens,):
            raise ValueError(f"{op}: {name} must have shape [T={tokens}], got {list(given.shape)}")


def pages_needed(op: str, block_table: Tensor, lengths: Sequence[int], page_size: int) -> int:
    """Checks the table now, so that a layer cannot fail on it after it has written the cache."""
    _require_readable(op, "block_table", block_table)
    if block_table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: block_table must be int32 or int64, got {block_table.dtype}")
    used = [-(-length // page_size) for length in lengths]
    width = max(used, default=0)
    if block_table.dim() != 2 or len(block_table) != len(used) or block_table.shape[1] < width:
        raise ValueError(
            f"{op}: block_table must have shape [B={len(used)}, at least {width} pages] for "
            f"these seq_lens, got {list(block_table.shape)}"
        )
    if width == 0:
        return 0
    pages = block_table[:, :width]
    if min(used) < width:
        columns = torch.arange(width, device=pages.device)
        pages = pages.where(columns < pages.new_tensor(used)[:, None], 0)
    lowest, highest = map(int, pages.aminmax())
    if lowest < 0:
        raise ValueError(f"{op}: block_table must have a page for every token, got {lowest}")
    return highest + 1


class SpreadBatch:
    """A step whose context is stored on several ranks. `context_parallel` runs its layer."""
