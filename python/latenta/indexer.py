"""The indexer of a sparse layer: its weights, its cached keys, and the slots that it chooses."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from latenta._arguments import require, require_count
from latenta.batch import Batch, causal_lengths
from latenta.cache import LatentCache, slots_of, write_cache
from latenta.families import Pairing
from latenta.projections import AnyProjection, Projection, check_form, mapped, project
from latenta.rope import mrope
from latenta.routing import Route
from latenta.sparse import index_scores, topk_indices

# The most scores that a prefill holds at once.
CHUNK_SCORES = 1 << 22


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class IndexerWeights:
    """It has I heads of width W, whose first R channels turn by the layer's angles."""

    q: AnyProjection  # [I * W, query rank]
    k: AnyProjection  # [W, D]
    k_norm: LayerNorm  # [W]
    head_weights: AnyProjection  # [I, D]; it may be float32 in a 16-bit layer
    pairing: Pairing = "halves"

    def __post_init__(self) -> None:
        op = "IndexerWeights"
        require(op, LayerNorm, k_norm=self.k_norm)
        require(
            op, Tensor, **{"k_norm.weight": self.k_norm.weight, "k_norm.bias": self.k_norm.bias}
        )
        for name, part in self.projections().items():
            check_form(op, name, part)
        if self.pairing not in ("halves", "adjacent", "adjacent_to_halves"):
            raise ValueError(f"{op}: pairing must be one that rotates, got {self.pairing!r}")
        require_count(op, 1, heads=self.heads, width=self.width)
        if len(self.q.weight) != self.heads * self.width:
            raise ValueError(
                f"{op}: q must have {self.heads} heads of {self.width} rows, "
                f"got {len(self.q.weight)} rows"
            )
        if any(x.shape != (self.width,) for x in self.k_norm[:2]):
            shapes = [list(x.shape) for x in self.k_norm[:2]]
            raise ValueError(f"{op}: k_norm must have shape [{self.width}], got {shapes}")

    @property
    def heads(self) -> int:
        return len(self.head_weights.weight)

    @property
    def width(self) -> int:
        return len(self.k.weight)

    def projections(self) -> dict[str, AnyProjection]:
        return {"q": self.q, "k": self.k, "head_weights": self.head_weights}

    def map(self, convert: Callable[[Tensor], Tensor]) -> IndexerWeights:
        weight, bias, eps = self.k_norm
        q, k, head_weights = (mapped(part, convert) for part in self.projections().values())
        norm = LayerNorm(convert(weight), convert(bias), eps)
        return replace(self, q=q, k=k, head_weights=head_weights, k_norm=norm)

    def keys(self, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor) -> Tensor:
        """[T, W]"""
        gain, shift, eps = self.k_norm
        k = project(hidden, self.k, out_dtype=torch.float32)
        k = layer_norm(k, gain.shape, gain.float(), shift.float(), eps)
        return rotated(k[:, None], cos_sin, positions, self.pairing)[:, 0].to(hidden.dtype)

    def queries(
        self, hidden: Tensor, q_inner: Tensor, cos_sin: Tensor | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[T, I, W], and the heads' weights [T, I]."""
        q = project(q_inner, self.q).unflatten(1, (self.heads, self.width))
        if isinstance(self.head_weights, Projection):
            hidden = hidden.to(self.head_weights.weight.dtype)
        head_weights = project(hidden, self.head_weights, out_dtype=torch.float32)
        return rotated(q, cos_sin, positions, self.pairing), head_weights


def rotated(rows: Tensor, cos_sin: Tensor | None, positions: Tensor, pairing: Pairing) -> Tensor:
    """Turns the first channels of `rows` [T, heads, width] in place."""
    if cos_sin is None:
        return rows
    if pairing == "adjacent_to_halves":
        front = rows[..., : cos_sin.shape[1]]
        front.copy_(torch.cat([front[..., 0::2], front[..., 1::2]], 2))
    mrope(rows, None, positions, cos_sin, pairing="adjacent" if pairing == "adjacent" else "halves")
    return rows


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

    def select(self, route: Route, q_inner: Tensor, top_k: int) -> Selection:
        batch, tokens = self.batch, route.tokens
        q, head_weights = self.weights.queries(
            self.hidden[tokens], q_inner[tokens], self.cos_sin, self.positions[tokens]
        )
        if batch.causal:
            visible = causal_lengths(route.seq_lens, route.cu_seqlens_q, len(q))
        else:
            visible = route.seq_lens.repeat_interleave(
                route.cu_seqlens_q.diff(), output_size=len(q)
            )
        if batch.decode_only:  # A captured step may be replayed with any lengths.
            table, width = self.keys.block_table, batch.capacity
        else:
            table = self.keys.block_table[route.sequences]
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
            pages = self.keys.cache, table, lengths * (lengths > top_k)
            index_scores(
                q[rows],
                head_weights[rows],
                *pages,
                cu_seqlens_q=offsets,
                causal=batch.causal,
                out=scores,
            )
            topk_indices(scores, visible[rows], top_k, out=places[rows])
        offsets = route.cu_seqlens_q * top_k
        slots = slots_of(places.flatten(), route.block_table, batch.page_size, cu_seqlens=offsets)
        return Selection(slots.view_as(places), visible.clamp(max=top_k))
