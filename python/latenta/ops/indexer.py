"""An indexer's projections, as calls of other operators."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from latenta._core.arguments import VALUE_DTYPES, Renamed, require_dtype, shape_of
from latenta._core.types import Pairing
from latenta.ops.project import project
from latenta.ops.rope import mrope
from latenta.weights.indexer import IndexerWeights, LayerNorm
from latenta.weights.projections import as_input


def rotated(
    rows: Tensor, cos_sin: Tensor | None, positions: Tensor, pairing: Pairing, last: bool = False
) -> Tensor:
    """Rotates the first or the `last` channels of `rows` [T, heads, width] in place."""
    if cos_sin is None or pairing == "none":
        return rows
    part = rows.narrow(2, rows.shape[2] - cos_sin.shape[1] if last else 0, cos_sin.shape[1])
    if pairing == "adjacent_to_halves":
        part.copy_(torch.cat([part[..., 0::2], part[..., 1::2]], 2))
    mrope(part, None, positions, cos_sin, pairing="adjacent" if pairing == "adjacent" else "halves")
    return rows


def _normed(x: Tensor, norm: LayerNorm) -> Tensor:
    return layer_norm(
        x.float(), norm.weight.shape, norm.weight.float(), norm.bias.float(), norm.eps
    )


def _check(op: str, weights: IndexerWeights, hidden: Tensor, cos_sin: Tensor | None) -> None:
    shape_of(op, "hidden", hidden, "T, D", None, weights.k.weight.shape[1])
    require_dtype(op, VALUE_DTYPES, hidden=hidden)
    if cos_sin is not None and shape_of(op, "cos_sin", cos_sin, "P, R")[1] > weights.width:
        raise ValueError(
            f"{op}: cos_sin must be at most {weights.width} wide, got {cos_sin.shape[1]}"
        )


def unrotated_keys(weights: IndexerWeights, hidden: Tensor) -> Tensor:
    """Returns the normalised keys [T, W] in float32."""
    return _normed(project(hidden, weights.k, out_dtype=torch.float32), weights.k_norm)


def indexer_keys(
    weights: IndexerWeights, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor
) -> Tensor:
    op = "IndexerWeights.keys"
    _check(op, weights, hidden, cos_sin)
    with Renamed(op, {"x": "hidden", "projection": "k"}):
        k = unrotated_keys(weights, hidden)
    k = rotated(k[:, None], cos_sin, positions, weights.pairing, weights.turns_last)
    return k[:, 0].to(hidden.dtype)


def indexer_queries(
    weights: IndexerWeights,
    hidden: Tensor,
    q_inner: Tensor,
    cos_sin: Tensor | None,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    op = "IndexerWeights.queries"
    _check(op, weights, hidden, cos_sin)
    if weights.input_norm is not None:
        q_inner = _normed(hidden, weights.input_norm).to(hidden.dtype)
    shape_of(op, "q_inner", q_inner, "T, Q", len(hidden), weights.q.weight.shape[1])
    with Renamed(op, {"x": "q_inner", "projection": "q"}):
        q = project(q_inner, weights.q).unflatten(1, (weights.heads, weights.width))
    hidden = as_input(hidden, weights.head_weights)
    with Renamed(op, {"x": "hidden", "projection": "head_weights"}):
        head_weights = project(hidden, weights.head_weights, out_dtype=torch.float32)
    return rotated(q, cos_sin, positions, weights.pairing, weights.turns_last), head_weights
