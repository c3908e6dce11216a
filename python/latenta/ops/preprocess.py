"""From hidden states to queries and cached keys."""

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, result
from latenta._core.errors import UnsupportedError
from latenta._core.types import Queries
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of
from latenta.weights.mla import UNFUSED, MLAWeights

_mla_preprocess = register("mla_preprocess")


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
    q_factors: Tensor | None = None,
    per_channel: bool = False,
    ascend_rounding: bool = False,
) -> Queries:
    """Projects, normalises and rotates in one call; caches the keys and returns the queries.

    Args:
        hidden: [T, hidden width], in the dtype of the cache and of any plain weights, or float32.
        cos_sin: [P, R]: for each position R/2 cosines, then R/2 sines. None if nothing rotates.
        positions: [T] rows of `cos_sin`.
        slots: [T]. A token with a negative slot is not cached, and its position may be anything.
        absorb: Multiply the query by W_uk, for `mla_decode`; otherwise leave it for
            `varlen_attention`.
        query_scale: [T], float32; multiplies each token's query. By default
            `weights.query_scale(positions)`.
        q, q_rope, q_inner: Tensors to write the results to.
        q_factors: [H], float32. `q` is then int8: each absorbed query times its head's factor.
            Their reciprocals are `mla_decode`'s `q_scale`.
        per_channel: `cos_sin` is [P, 2R], with a cosine and a sine for each channel. Needs the
            pairing "halves".
        ascend_rounding: Rounds where Ascend's kernel does: each projection's result to the
            activations' dtype, and each value to float16 before it becomes int8. An int8 `q_up`
            takes the normalised query unrounded.
    """
    op = "mla_preprocess"
    require(op, Tensor, hidden=hidden, slots=slots)
    require(op, MLAWeights, weights=weights)
    for name in UNFUSED:
        if getattr(weights, name):
            raise UnsupportedError(f"{op}: weights.{name} is not supported; MLAAttention takes it")
    require(op, LatentCache, cache=cache)
    require(op, bool, absorb=absorb, per_channel=per_channel, ascend_rounding=ascend_rounding)
    allow(op, Tensor, q_factors=q_factors)
    allow(op, Tensor, cos_sin=cos_sin, positions=positions, query_scale=query_scale)
    allow(op, Tensor, q_inner=q_inner)
    if query_scale is None:
        query_scale = weights.query_scale(positions)
    rows = (*hidden.shape[:1], weights.heads)
    width = weights.latent_dim if absorb else weights.nope_dim
    q = result(op, "q", q, hidden, (*rows, width), None if q_factors is None else torch.int8)
    q_rope = result(op, "q_rope", q_rope, hidden, (*rows, weights.rope_dim))
    if weights.q_norm is not None:
        q_inner = result(op, "q_inner", q_inner, hidden, (*rows[:-1], *weights.q_norm.weight.shape))
    _mla_preprocess(
        (q, q_rope, q_inner, *buffers_of(cache)),
        hidden=hidden,
        weights=weights,
        cos_sin=cos_sin,
        positions=positions,
        cache=cache,
        slots=slots,
        query_scale=query_scale,
        absorb=absorb,
        q=q,
        q_rope=q_rope,
        q_inner=q_inner,
        q_factors=q_factors,
        per_channel=per_channel,
        ascend_rounding=ascend_rounding,
    )
    return Queries(q, q_rope, q_inner)
