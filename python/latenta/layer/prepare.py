"""The prepare stage as calls of operators, for back ends that have no C++. See src/layer/mla."""

from typing import Any

import torch
from torch import Tensor

from latenta._core.types import LayerQueries, Pairing, Projected
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch
from latenta.layer.indexer import Keys
from latenta.ops.cache import write_cache
from latenta.ops.compress import compress
from latenta.ops.indexer import indexer_queries, rotated, unrotated_keys
from latenta.ops.preprocess import mla_preprocess
from latenta.ops.project import project, project_heads
from latenta.weights.heads import StageWeights
from latenta.weights.indexer import HeadScaling
from latenta.weights.mla import UNFUSED, MLAWeights
from latenta.weights.parts import RMSNorm


def prepare(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None,
    absorb: bool,
    chooses: bool,
) -> LayerQueries:
    """With `chooses`, the result has an indexer's queries too."""
    is_fused = not any(getattr(weights, name) for name in UNFUSED)
    given, gates, index_weights = Projected(), None, None
    if is_fused:
        step = cos_sin, batch.positions, cache, batch.slots
        q, q_rope, q_inner = mla_preprocess(
            hidden, weights, *step, absorb=absorb, query_scale=batch.query_scale
        )
    else:
        given, q_inner, gates = _projections(weights, hidden)
    if weights.gate is not None:
        gates = project(hidden, weights.gate).unflatten(1, (weights.heads, -1))
    if (indexer := weights.indexer) is not None:
        pooling = None if indexer.pooling is None else project(hidden, indexer.pooling.gates)
        given = given._replace(index_k=unrotated_keys(indexer, hidden), index_gates=pooling)
        if chooses:
            inner = hidden if q_inner is None else q_inner
            index_q, index_weights = indexer_queries(indexer, hidden, inner, None, batch.positions)
            given = given._replace(index_q=index_q)
    done = rotate_and_cache(weights, given, cos_sin, cache, batch, keys, hidden.dtype)
    if not is_fused:
        q, q_rope = done.q, done.q_rope
        q = project_heads(q, weights.kv_up, range(weights.nope_dim), True) if absorb else q
    return LayerQueries(q, q_rope, absorb, done.index_q, index_weights, gates)


def _normed(x: Tensor, norm: RMSNorm | None) -> Tensor:
    if norm is None:
        return x
    x = torch.rms_norm(x, norm.weight.shape, norm.weight.float(), norm.eps)
    return x if norm.bias is None else x + norm.bias


def _projections(
    weights: MLAWeights, hidden: Tensor
) -> tuple[Projected, Tensor | None, Tensor | None]:
    """Also returns q_inner, and any gates that come with the queries."""
    inputs, inner, latent, k_rope = hidden, None, None, None
    if weights.q_down is not None:
        plain = project(hidden, weights.q_down, out_dtype=torch.float32)
        inputs = inner = _normed(plain, weights.q_norm).to(hidden.dtype)
        if weights.gated_queries:
            inputs = torch.cat([inner, plain.to(hidden.dtype)], 1)
    heads = project(inputs, weights.q_up).unflatten(1, (weights.heads, -1))
    nope, rope = weights.nope_dim, weights.rope_dim
    q, q_rope, gates = heads.tensor_split([nope, nope + rope], 2)
    if not weights.shares_latents:
        both = project(hidden, weights.kv_down, out_dtype=torch.float32)
        latent, k_rope = both.tensor_split([weights.latent_dim], 1)
        latent = _normed(latent, weights.kv_norm) * weights.latent_scale
        k_rope = _normed(k_rope, weights.rope_norm)
    return Projected(q, q_rope, latent, k_rope), inner, gates if weights.gated_queries else None


def rotate_and_cache(
    weights: StageWeights,
    given: Projected,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: Batch,
    keys: Keys | None,
    dtype: torch.dtype | None = None,
) -> LayerQueries:
    """With `dtype`, keys are rounded to it after their rotation."""

    def rotate(rows: Tensor, pairing: Pairing, last: bool = False) -> Tensor:
        if not cache.rope_dim or cos_sin is None or pairing == "none":
            return rows
        # The position of a token that is not cached may hold anything.
        return rotated(rows.clone(), cos_sin, batch.positions * (batch.slots >= 0), pairing, last)

    def scaled(q: Tensor, scaling: HeadScaling | None) -> Tensor:
        scale = batch.query_scale
        factor = q.new_ones(1, 1, dtype=torch.float32) if scale is None else scale[:, None]
        if scaling is not None:
            factor = scaling.slope.float() * (factor - 1) + scaling.bias.float()
        return (q * factor[..., None]).to(q.dtype)

    q: Any = None
    q_rope: Any = None
    if given.q is not None and given.q_rope is not None:
        q = scaled(given.q, weights.head_scaling)
        q_rope = scaled(rotate(given.q_rope, weights.pairing), weights.head_scaling)
    if given.latent is not None and given.rope is not None:
        rope = rotate(given.rope[:, None], weights.pairing)[:, 0]
        write_cache(given.latent.to(dtype=dtype), rope.to(dtype=dtype), cache, batch.slots)
    if (indexer := weights.indexer) is None or keys is None:
        return LayerQueries(q, q_rope)

    if (index_q := given.index_q) is not None:
        index_q = rotate(index_q, indexer.pairing, indexer.turns_last)
        index_q = index_q if indexer.head_scaling is None else scaled(index_q, indexer.head_scaling)
    if given.index_k is not None:
        k = rotate(given.index_k[:, None], indexer.pairing, indexer.turns_last)[:, 0]
        k = k.to(dtype=dtype)
        if indexer.pooling is None:
            write_cache(k, k[:, :0], keys.cache, keys.slots)
        elif batch.causal:  # Other tokens join no sequence, and so no group.
            compress(
                k,
                given.index_gates,
                k.new_empty(batch.capacity, 0),
                keys.cache,
                keys.block_table,
                batch.seq_lens,
                batch.cu_seqlens_q,
                rate=indexer.rate,
                norm=None,
                position_bias=indexer.pooling.position_bias,
                state=keys.state,
                state_table=batch.block_table if keys.state_table is None else keys.state_table,
            )
    return LayerQueries(q, q_rope, index_q=index_q)
