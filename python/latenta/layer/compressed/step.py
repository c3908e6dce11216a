"""What a compressed layer keeps, and what one step adds to it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, require_dtype, require_size, shape_of
from latenta.cache.paged import LatentCache
from latenta.layer.history import Origin


class CompressedCaches(NamedTuple):
    """Rows have any format with R = 0. Layers that share entries or keys hold the same cache."""

    window: LatentCache
    entries: LatentCache | None = None
    keys: LatentCache | None = None  # An indexer's
    state: Tensor | None = None  # The compressor's, as `compress` takes it
    key_state: Tensor | None = None  # That of the indexer's compressor


class Geometry(NamedTuple):
    """What an allocator assumes of the caches."""

    page_size: int  # Tokens whose entries share a page
    window_page_size: int
    window: int
    draft: int


@dataclass(frozen=True, kw_only=True, eq=False)
class CompressedBatch:
    """The new tokens of B sequences, packed one after another. All layers of a step share it.

    `CompressedAllocator.extend` makes one.

    Attributes:
        seq_lens: [B], the new tokens included.
        cu_seqlens_q: [B + 1].
        longest: No sequence is longer. A captured step can be replayed with any lengths up to it.
        window_table: [B, columns]. Token p is in the page of column `p // page_size % columns`.
            Only the pages of the new tokens and of their windows are read.
        entry_table: [B, pages], for entries and index keys.
        state_table: [B, columns], as in `compress`.
        positions: [T] rows of `cos_sin`; by default each token's place.
        entry_positions: [T], as `positions` of `compress`.
        window_sizes: [T], for tokens whose window is shorter than the layer's.
    """

    seq_lens: Tensor
    cu_seqlens_q: Tensor
    longest: int
    window_table: Tensor
    entry_table: Tensor | None = None
    state_table: Tensor | None = None
    positions: Tensor | None = None
    entry_positions: Tensor | None = None
    window_sizes: Tensor | None = None
    geometry: Geometry | None = None
    # What indexers have chosen, for later layers
    chosen: dict[tuple[Any, ...], Tensor] = field(default_factory=dict, repr=False)
    # An allocator's own: [M, 3], the rows of the batch with more new tokens than a state has spare
    # rows, each with two numbers that no other batch has.
    long_steps: Tensor | None = field(default=None, repr=False)
    origin: Origin | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        op = "CompressedBatch"
        require(op, Tensor, seq_lens=self.seq_lens, cu_seqlens_q=self.cu_seqlens_q)
        require(op, Tensor, window_table=self.window_table)
        allow(op, Tensor, entry_table=self.entry_table, state_table=self.state_table)
        allow(op, Tensor, positions=self.positions, entry_positions=self.entry_positions)
        allow(op, Tensor, window_sizes=self.window_sizes)
        if self.long_steps is not None:
            shape_of(op, "long_steps", self.long_steps, "M, 3", None, 3)
            require_dtype(op, torch.int64, long_steps=self.long_steps)
        require_size(op, 0, longest=self.longest)
        allow(op, Origin, origin=self.origin)
        allow(op, Geometry, geometry=self.geometry)
        if self.geometry is not None:
            sizes = zip(Geometry._fields, self.geometry, strict=True)
            require_size(op, 0, **{f"geometry.{name}": size for name, size in sizes})
