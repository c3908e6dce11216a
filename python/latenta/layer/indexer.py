"""The indexer of a sparse layer: its cached keys, and the slots that it chooses."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch, causal_lengths
from latenta.layer.routing import Route
from latenta.ops.cache import slots_of, write_cache
from latenta.ops.sparse import index_scores, topk_indices

# The most scores that a prefill holds at once.
CHUNK_SCORES = 1 << 22


def require_selection(selections: Container[int], top_k: int | None) -> None:
    if top_k not in selections:
        raise ValueError(
            f"MLAAttention: batch must first pass a layer whose indexer has top_k={top_k}, "
            "as this layer has none"
        )


class Projections(Protocol):
    """What `IndexerWeights` does, and an engine's own modules may do in its place."""

    def keys(self, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor) -> Tensor: ...

    def queries(
        self, hidden: Tensor, q_inner: Tensor, cos_sin: Tensor | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class Keys(NamedTuple):
    """Where a batch's indexer keys lie; usually at the places of its latents."""

    cache: LatentCache
    block_table: Tensor
    slots: Tensor


class Selection(NamedTuple):
    slots: Tensor  # [T, top_k]
    counts: Tensor  # [T]


class Indexer:
    """One layer's indexer in one step. Making it caches the new keys."""

    def __init__(
        self,
        weights: Projections,
        hidden: Tensor,
        cos_sin: Tensor | None,
        batch: Batch,
        keys: Keys,
    ) -> None:
        self.weights, self.hidden, self.cos_sin = weights, hidden, cos_sin
        self.batch, self.keys = batch, keys
        # The position of a token that is not cached may hold anything.
        self.positions = batch.positions * (batch.slots >= 0)
        k = weights.keys(hidden, cos_sin, self.positions)
        write_cache(k, k[:, :0], keys.cache, keys.slots)

    def queries(self, q_inner: Tensor) -> tuple[Tensor, Tensor]:
        return self.weights.queries(self.hidden, q_inner, self.cos_sin, self.positions)


def visible_keys(batch: Batch, route: Route, tokens: int) -> Tensor:
    if batch.causal:
        return causal_lengths(route.seq_lens, route.cu_seqlens_q, tokens)
    return route.seq_lens.repeat_interleave(route.cu_seqlens_q.diff(), output_size=tokens)


def select(
    batch: Batch, route: Route, keys: Keys, q: Tensor, head_weights: Tensor, out: Tensor
) -> None:
    """Writes the slots that the route's tokens choose to `out` [tokens, top_k]."""
    top_k, visible = out.shape[1], visible_keys(batch, route, len(q))
    if batch.decode_only:  # A captured step may be replayed with any lengths.
        table, width = keys.block_table, batch.capacity
    else:
        table = keys.block_table[route.sequences[0] : route.sequences[-1] + 1]
        width = max(batch.lengths[b] for b in route.sequences)

    places = q.new_empty(len(q), top_k, dtype=torch.int32)
    step = max(CHUNK_SCORES // width if len(route.sequences) == 1 else len(q), 1)
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        offsets, lengths = route.cu_seqlens_q, route.seq_lens
        if step < len(q):
            offsets, lengths = offsets.new_tensor([0, len(q[rows])]), visible[rows][-1:]
        scores = q.new_empty(len(q[rows]), width, dtype=torch.float32)
        # With no more than top_k keys all are taken, so none is scored.
        pages = keys.cache, table, lengths * (lengths > top_k)
        options: dict[str, Any] = {"cu_seqlens_q": offsets, "causal": batch.causal, "out": scores}
        index_scores(q[rows], head_weights[rows], *pages, **options)
        topk_indices(scores, visible[rows], top_k, out=places[rows])
    offsets, table = route.cu_seqlens_q * top_k, route.block_table
    slots_of(places.flatten(), table, batch.page_size, cu_seqlens=offsets, out=out.view(-1))
