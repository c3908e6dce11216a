"""The weights of a sparse layer's indexer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from latenta._core.arguments import (
    allow,
    require,
    require_callable,
    require_count,
    require_number,
    require_one_device,
)
from latenta._core.types import Pairing
from latenta.weights.projections import AnyProjection, check_form, mapped


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float = 1e-6


class HeadScaling(NamedTuple):
    """Head h of a query is multiplied by `slope[h] * (query_scale - 1) + bias[h]`."""

    slope: Tensor
    bias: Tensor


class KeyPooling(NamedTuple):
    """An index key pools the keys of m tokens, as `compress` does."""

    gates: AnyProjection  # [W, D]
    position_bias: Tensor  # [m, W]


def check_vectors(op: str, name: str, part: Any, kind: type, length: int, like: Tensor) -> None:
    """Of a norm or a scaling, whose first two members are vectors on the device of `like`."""
    require(op, kind, **{name: part})
    members = {f"{name}.{member}": x for member, x in zip(part._fields, part[:2], strict=False)}
    require(op, Tensor, **members)
    require_one_device(op, **{"the projections": like}, **members)
    if isinstance(part, LayerNorm):
        require_number(op, f"{name}.eps", part.eps, 0)
    if any(x.shape != (length,) for x in part[:2]):
        shapes = [list(x.shape) for x in part[:2]]
        raise ValueError(f"{op}: {name} must have shape [{length}], got {shapes}")


def converted(part: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A norm or a scaling, or None."""
    return part and type(part)(*(convert(x) if isinstance(x, Tensor) else x for x in part))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class IndexerWeights:
    """It has I heads of width W, whose first R channels rotate by the layer's angles."""

    q: AnyProjection  # [I * W, query rank]
    k: AnyProjection  # [W, D]
    k_norm: LayerNorm  # [W]
    head_weights: AnyProjection  # [I, D]; it may be float32 in a 16-bit layer
    pairing: Pairing = "halves"
    turns_last: bool = False  # The last R channels rotate, and not the first
    input_norm: LayerNorm | None = None  # [D]; `q` then takes the normalised hidden state
    head_scaling: HeadScaling | None = None  # [I]
    pooling: KeyPooling | None = None

    def __post_init__(self) -> None:
        op = "IndexerWeights"
        require(op, bool, turns_last=self.turns_last)
        allow(op, KeyPooling, pooling=self.pooling)
        for name, part in self.projections().items():
            check_form(op, name, part)
        if self.pairing not in ("halves", "adjacent", "adjacent_to_halves"):
            raise ValueError(f"{op}: pairing must be one that rotates, got {self.pairing!r}")
        like = self.k.weight
        require_one_device(op, **{name: x.weight for name, x in self.projections().items()})
        require_count(op, 1, **{"head_weights' rows": self.heads, "k's rows": self.width})
        if len(self.q.weight) != self.heads * self.width:
            raise ValueError(
                f"{op}: q must have {self.heads} heads of {self.width} rows, "
                f"got {len(self.q.weight)} rows"
            )
        check_vectors(op, "k_norm", self.k_norm, LayerNorm, self.width, like)
        if self.input_norm is not None:
            check_vectors(op, "input_norm", self.input_norm, LayerNorm, like.shape[-1], like)
        if self.head_scaling is not None:
            check_vectors(op, "head_scaling", self.head_scaling, HeadScaling, self.heads, like)
        if self.pooling is not None:
            gates, bias = self.pooling
            require(op, Tensor, **{"pooling.position_bias": bias})
            require_one_device(op, k=like, **{"pooling.position_bias": bias})
            if len(gates.weight) != self.width or bias.shape[1:] != (self.width,) or len(bias) < 2:
                raise ValueError(
                    f"{op}: pooling must have shapes [{self.width}, D] and [m, {self.width}] with "
                    f"m > 1, got {list(gates.weight.shape)} and {list(bias.shape)}"
                )

    @property
    def heads(self) -> int:
        return len(self.head_weights.weight)

    @property
    def width(self) -> int:
        return len(self.k.weight)

    @property
    def rate(self) -> int:
        """Tokens to a key."""
        return 1 if self.pooling is None else len(self.pooling.position_bias)

    def projections(self) -> dict[str, AnyProjection]:
        gates = {} if self.pooling is None else {"gates": self.pooling.gates}
        return {"q": self.q, "k": self.k, "head_weights": self.head_weights, **gates}

    def map(self, convert: Callable[[Tensor], Tensor]) -> IndexerWeights:
        require_callable("IndexerWeights.map", "convert", convert)
        parts: dict[str, Any] = {x: mapped(y, convert) for x, y in self.projections().items()}
        for name in ("k_norm", "input_norm", "head_scaling"):
            parts[name] = converted(getattr(self, name), convert)
        if self.pooling is not None:
            parts["pooling"] = KeyPooling(parts.pop("gates"), convert(self.pooling.position_bias))
        return replace(self, **parts)

    def keys(self, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor) -> Tensor:
        """[T, W], before any pooling."""
        from latenta.ops.indexer import indexer_keys

        return indexer_keys(self, hidden, cos_sin, positions)

    def queries(
        self, hidden: Tensor, q_inner: Tensor, cos_sin: Tensor | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[T, I, W], before any `head_scaling`; and the heads' weights [T, I]."""
        from latenta.ops.indexer import indexer_queries

        return indexer_queries(self, hidden, q_inner, cos_sin, positions)
