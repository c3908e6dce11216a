"""`mla_preprocess` as separate steps, for the layers that it does not fit. See src/layer."""

import torch
from torch import Tensor

from latenta._core.types import Queries
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch
from latenta.ops.cache import write_cache
from latenta.ops.indexer import rotated
from latenta.ops.project import project
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm


def _normed(x: Tensor, norm: RMSNorm | None) -> Tensor:
    if norm is None:
        return x
    x = torch.rms_norm(x, norm.weight.shape, norm.weight.float(), norm.eps)
    return x if norm.bias is None else x + norm.bias


def preprocess_unfused(
    hidden: Tensor, weights: MLAWeights, cos_sin: Tensor | None, cache: LatentCache, batch: Batch
) -> tuple[Queries, Tensor | None]:
    """The queries, neither absorbed nor scaled, and any gates that come with them."""
    dtype, positions = hidden.dtype, batch.positions * (batch.slots >= 0)
    inputs, inner = hidden, None
    if weights.q_down is not None:
        plain = project(hidden, weights.q_down, out_dtype=torch.float32)
        inputs = inner = _normed(plain, weights.q_norm).to(dtype)
        if weights.gated_queries:
            inputs = torch.cat([inner, plain.to(dtype)], 1)
    heads = project(inputs, weights.q_up).unflatten(1, (weights.heads, -1))
    nope, rope = weights.nope_dim, weights.rope_dim
    q, q_rope, gates = heads.tensor_split([nope, nope + rope], 2)
    if not weights.shares_latents:
        keys = project(hidden, weights.kv_down, out_dtype=torch.float32)
        latent, k_rope = keys.tensor_split([weights.latent_dim], 1)
        latent = _normed(latent, weights.kv_norm) * weights.latent_scale
        k_rope = _normed(k_rope, weights.rope_norm)[:, None]
        k_rope = rotated(k_rope, cos_sin, positions, weights.pairing)[:, 0]
        write_cache(latent.to(dtype), k_rope.to(dtype), cache, batch.slots)
    queries = Queries(q, rotated(q_rope, cos_sin, positions, weights.pairing), inner)
    return queries, gates.flatten(1) if weights.gated_queries else None
