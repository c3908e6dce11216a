"""From hidden states to queries and cached keys."""

from typing import NamedTuple

from torch import Tensor

from latenta._arguments import allow, require, result
from latenta._registry import register
from latenta.cache import LatentCache, scale_schema
from latenta.projections import scales_of
from latenta.weights import MLAWeights

_mla_preprocess = register(
    "mla_preprocess",
    "Tensor hidden, int heads, Tensor? q_down, Tensor? q_down_bias, "
    "Tensor? q_norm, Tensor? q_norm_bias, float q_eps, Tensor q_up, Tensor? q_up_bias, "
    "Tensor kv_down, Tensor? kv_down_bias, Tensor kv_norm, Tensor? kv_norm_bias, float kv_eps, "
    "Tensor kv_up, str pairing, float latent_scale, Tensor? cos_sin, Tensor? positions, "
    "Tensor(a!) cache_latent, Tensor(b!)? cache_rope, Tensor slots, Tensor? query_scale, "
    "bool absorb, Tensor(c!) q, Tensor(d!) q_rope, Tensor(e!)? q_inner, "
    + scale_schema("(f!)")
    + ", Tensor?[]? weight_scales=None",
)


class Queries(NamedTuple):
    q: Tensor  # [T, H, C] if absorbed, else [T, H, N]
    q_rope: Tensor  # [T, H, R]
    q_inner: Tensor | None  # [T, query rank]; None in a model without one


def mla_preprocess(
    hidden: Tensor,
    weights: MLAWeights,
    cos_sin: Tensor | None,
    positions: Tensor | None,
    cache: LatentCache,
    slots: Tensor,
    *,
    absorb: bool = True,
    query_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_rope: Tensor | None = None,
    q_inner: Tensor | None = None,
) -> Queries:
    """Projects, normalises and rotates in one call; caches the keys and returns the queries.

    Args:
        hidden: [T, hidden width], in the dtype of the cache and of any plain weights.
        cos_sin: [P, R]: for each position R/2 cosines, then R/2 sines. None if nothing rotates.
        positions: [T] rows of `cos_sin`.
        slots: [T]. A token with a negative slot is not cached, and its position may be anything.
        absorb: Multiply the query by W_uk, for `mla_decode`; otherwise leave it for
            `varlen_attention`.
        query_scale: [T], float32; multiplies each token's query. By default
            `weights.query_scale(positions)`.
        q, q_rope, q_inner: Tensors to write the results to.
    """
    op = "mla_preprocess"
    require(op, Tensor, hidden=hidden, slots=slots)
    require(op, MLAWeights, weights=weights)
    require(op, LatentCache, cache=cache)
    require(op, bool, absorb=absorb)
    allow(op, Tensor, cos_sin=cos_sin, positions=positions, query_scale=query_scale)
    if query_scale is None:
        query_scale = weights.query_scale(positions)
    rows = (*hidden.shape[:1], weights.heads)
    q = result(op, "q", q, hidden, (*rows, weights.latent_dim if absorb else weights.nope_dim))
    q_rope = result(op, "q_rope", q_rope, hidden, (*rows, weights.rope_dim))
    if weights.q_norm is not None:
        q_inner = result(op, "q_inner", q_inner, hidden, (*rows[:-1], *weights.q_norm.weight.shape))
    parts, scales = cache.operands()
    q_down, q_up, kv_down = weights.q_down, weights.q_up, weights.kv_down
    if weights.is_quantized:
        each = (q_down, q_up, kv_down, weights.kv_up)
        scales = (*scales, [x for part in each for x in scales_of(part)])
    _mla_preprocess(
        hidden,
        weights.heads,
        *((None, None) if q_down is None else (q_down.weight, q_down.bias)),
        *(weights.q_norm if weights.q_norm is not None else (None, None, 0.0)),
        *(q_up.weight, q_up.bias, kv_down.weight, kv_down.bias),
        *weights.kv_norm,
        weights.kv_up.weight,
        weights.pairing,
        weights.latent_scale,
        cos_sin,
        positions,
        *parts,
        slots,
        query_scale,
        absorb,
        q,
        q_rope,
        q_inner,
        *scales,
    )
    return Queries(q, q_rope, q_inner)
