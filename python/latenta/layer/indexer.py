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
from latenta.ops.compress import compress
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
    rate: int = 1  # Tokens to a key. With more than one, the rest is as `compress` takes it.
    state: Tensor | None = None
    state_table: Tensor | None = None


class PooledKeys(NamedTuple):
    """The `key_cache` of a layer whose indexer pools m tokens, on the pages of its `cache`."""

    keys: LatentCache  # With page_size / m keys in a page
    state: Tensor  # [pages, page_size, 2 * W]: each token's own key and gates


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
        pooling: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`pooling` has the tokens' gates, and the position bias."""
        self.weights, self.hidden, self.cos_sin = weights, hidden, cos_sin
        self.batch, self.keys = batch, keys
        # The position of a token that is not cached may hold anything.
        self.positions = batch.positions * (batch.slots >= 0)
        k = weights.keys(hidden, cos_sin, self.positions)
        if pooling is None:
            write_cache(k, k[:, :0], keys.cache, keys.slots)
        elif batch.causal:  # Other tokens join no sequence.
            compress(
                k,
                pooling[0],
                k.new_empty(batch.capacity, 0),
                keys.cache,
                keys.block_table,
                batch.seq_lens,
                batch.cu_seqlens_q,
                rate=keys.rate,
                norm=None,
                position_bias=pooling[1],
                state=keys.state,
                state_table=keys.state_table,
            )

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

    rate = keys.rate
    places, seen = q.new_empty(len(q), top_k // rate, dtype=torch.int32), visible // rate
    step = max(CHUNK_SCORES // width if len(route.sequences) == 1 else len(q), 1)
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        offsets, lengths = route.cu_seqlens_q, route.seq_lens
        if step < len(q):
            offsets, lengths = offsets.new_tensor([0, len(q[rows])]), visible[rows][-1:]
        scores = q.new_empty(len(q[rows]), width // rate, dtype=torch.float32)
        # With no more than top_k keys all are taken, so none is scored.
        pages = keys.cache, table, lengths * (lengths > top_k) // rate
        options: dict[str, Any] = {"cu_seqlens_q": offsets, "causal": False, "out": scores}
        index_scores(q[rows], head_weights[rows], *pages, visible=seen[rows], **options)
        topk_indices(scores, seen[rows], top_k // rate, out=places[rows])
    if rate > 1:
        places = _tokens_of(places, visible[:, None], rate)
    offsets, table = route.cu_seqlens_q * top_k, route.block_table
    slots_of(places.flatten(), table, batch.page_size, cu_seqlens=offsets, out=out.view(-1))


def _tokens_of(groups: Tensor, visible: Tensor, rate: int) -> Tensor:
    """The places of all tokens of `groups` [T, k] and of the unfinished group; then -1."""
    i = torch.arange((groups.shape[1] + 1) * rate - 1, device=groups.device)
    whole = (visible // rate).clamp(max=groups.shape[1]) * rate
    chosen = groups[:, (i // rate).clamp(max=groups.shape[1] - 1)] * rate + i % rate
    last = visible // rate * rate + i - whole
    return chosen.where(i < whole, last.where(last < visible, -1))
