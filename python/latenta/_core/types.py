"""Types that operators, their references and their back ends share."""

from typing import Literal, NamedTuple

from torch import Tensor

Pairing = Literal["halves", "adjacent", "adjacent_to_halves", "none"]


class AttentionState(NamedTuple):
    """Attention over some set of keys. A row that saw no key is (0, -inf)."""

    out: Tensor  # [T, H, width]
    lse: Tensor  # [T, H], float32: ln of the sum of exp(score). It is None after `lse=False`.


class Queries(NamedTuple):
    q: Tensor  # [T, H, C] if absorbed, else [T, H, N]
    q_rope: Tensor  # [T, H, R]
    q_inner: Tensor | None  # [T, query rank]; None in a model without one


class LayerQueries(NamedTuple):
    """What a layer's prepare stage leaves for its attend stage; `Queries` of layer.hpp."""

    q: Tensor  # [T, H, C] if absorbed, else [T, H, N]
    q_rope: Tensor  # [T, H, R]
    absorbed: bool = False
    index_q: Tensor | None = None  # [T, I, W]
    index_weights: Tensor | None = None  # [T, I]
    gates: Tensor | None = None  # [T, H, 1 or V]


class Projected(NamedTuple):
    """What an engine's own modules have projected and normalised; `Projected` of layer.hpp."""

    q: Tensor | None = None  # [T, H, N]
    q_rope: Tensor | None = None  # [T, H, R]
    latent: Tensor | None = None  # [T, C]
    rope: Tensor | None = None  # [T, R]
    index_q: Tensor | None = None  # [T, I, W]
    index_k: Tensor | None = None  # [T, W]
    index_gates: Tensor | None = None  # [T, W]


class CacheRows(NamedTuple):
    latent: Tensor  # [T, C]
    rope: Tensor  # [T, R]


class HeadNorm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight); without a weight, that last factor is 1."""

    weight: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0


class CompressedQueries(NamedTuple):
    q: Tensor  # [T, H, D]
    index_q: Tensor | None = None  # [T, I, W]; None unless an indexer has to choose
    index_weights: Tensor | None = None  # [T, I]
