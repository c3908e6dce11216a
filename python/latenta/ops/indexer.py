"""An indexer's projections, as calls of other operators."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from latenta._core.provided import provide
from latenta._core.types import Pairing
from latenta.ops.project import project
from latenta.ops.rope import mrope
from latenta.weights.indexer import IndexerWeights
from latenta.weights.projections import Projection


def rotated(rows: Tensor, cos_sin: Tensor | None, positions: Tensor, pairing: Pairing) -> Tensor:
    """Turns the first channels of `rows` [T, heads, width] in place."""
    if cos_sin is None:
        return rows
    if pairing == "adjacent_to_halves":
        front = rows[..., : cos_sin.shape[1]]
        front.copy_(torch.cat([front[..., 0::2], front[..., 1::2]], 2))
    mrope(rows, None, positions, cos_sin, pairing="adjacent" if pairing == "adjacent" else "halves")
    return rows


@provide
def indexer_keys(
    weights: IndexerWeights, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor
) -> Tensor:
    gain, shift, eps = weights.k_norm
    k = project(hidden, weights.k, out_dtype=torch.float32)
    k = layer_norm(k, gain.shape, gain.float(), shift.float(), eps)
    return rotated(k[:, None], cos_sin, positions, weights.pairing)[:, 0].to(hidden.dtype)


@provide
def indexer_queries(
    weights: IndexerWeights,
    hidden: Tensor,
    q_inner: Tensor,
    cos_sin: Tensor | None,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    q = project(q_inner, weights.q).unflatten(1, (weights.heads, weights.width))
    if isinstance(weights.head_weights, Projection):
        hidden = hidden.to(weights.head_weights.weight.dtype)
    head_weights = project(hidden, weights.head_weights, out_dtype=torch.float32)
    return rotated(q, cos_sin, positions, weights.pairing), head_weights
