"""The weights of a sparse layer's indexer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from latenta._core.arguments import require, require_count
from latenta._core.provided import PROVIDED
from latenta._core.types import Pairing
from latenta.weights.projections import AnyProjection, check_form, mapped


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
        keys: Tensor = PROVIDED["indexer_keys"](self, hidden, cos_sin, positions)
        return keys

    def queries(
        self, hidden: Tensor, q_inner: Tensor, cos_sin: Tensor | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[T, I, W], and the heads' weights [T, I]."""
        q, weights = PROVIDED["indexer_queries"](self, hidden, q_inner, cos_sin, positions)
        return q, weights
