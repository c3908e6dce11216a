"""The steps of a layer that use W_uk and W_uv: into the latent space, out of it, and around it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.types import AttentionState, CacheRows
from latenta.layer.options import Options
from latenta.ops.attention import varlen_attention
from latenta.ops.bmm import bmm_transpose_fp8
from latenta.ops.project import project_heads
from latenta.weights.indexer import HeadScaling
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import AnyProjection

# Tokens of a sparse prefill that are in the latent space at once.
SPARSE_CHUNK = 256


class HeadWeights(NamedTuple):
    """The part of `MLAWeights` that follows `mla_preprocess`, but for the output projection."""

    kv_up: AnyProjection
    heads: int
    latent_dim: int
    nope_dim: int
    value_dim: int
    scale: float
    top_k: int | None
    sink: Tensor | None = None
    window: int | None = None


def scaled(q: Tensor, query_scale: Tensor | None, scaling: HeadScaling | None) -> Tensor:
    """Of queries [T, H, width]."""
    factor = q.new_ones(1, 1, dtype=torch.float32) if query_scale is None else query_scale[:, None]
    if scaling is not None:
        factor = scaling.slope.float() * (factor - 1) + scaling.bias.float()
    return (q * factor[..., None]).to(q.dtype)


def gated(values: Tensor, gates: Tensor | None) -> Tensor:
    """Of values [T, H, V], by gates [T, H * (1 or V)]."""
    if gates is None:
        return values
    return values.mul_(gates.unflatten(1, (values.shape[1], -1)).float().sigmoid())


class Heads:
    def __init__(self, weights: MLAWeights | HeadWeights, options: Options) -> None:
        self.weights, self.options = weights, options
        # What attention in the latent space is told
        self.softmax: dict[str, Any] = {"scale": weights.scale, **options.switches}
        self.softmax["sink"] = weights.sink
        self.expanded_softmax = {x: y for x, y in self.softmax.items() if x != "integer_products"}
        self.expanded_softmax["window"] = weights.window

    def into_latent(self, q_nope: Tensor) -> Tensor:
        if self.options.fp8_heads is not None:
            return bmm_transpose_fp8(q_nope, *self.options.fp8_heads.absorb)
        return project_heads(q_nope, self.weights.kv_up, range(self.weights.nope_dim), True)

    def out_of_latent(self, out: Tensor) -> Tensor:
        if self.options.fp8_heads is not None:
            return bmm_transpose_fp8(out, *self.options.fp8_heads.expand)
        first = self.weights.nope_dim
        return project_heads(
            out, self.weights.kv_up, range(first, first + self.weights.value_dim), False
        )

    def attend_expanded(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        keys: CacheRows,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        **options: Any,
    ) -> AttentionState:
        """`varlen_attention` over keys that are expanded for each head."""
        weights = self.weights
        rows = range(len(weights.kv_up.weight))
        both = project_heads(keys.latent[:, None], weights.kv_up, rows, False)
        both = both[:, 0].unflatten(1, (weights.heads, -1))
        k_nope, v = both.split([weights.nope_dim, weights.value_dim], dim=2)
        options = {
            "q_rope": q_rope,
            "k_rope": keys.rope[:, None],
            **self.expanded_softmax,
        } | options
        return varlen_attention(q_nope, k_nope, v, cu_seqlens_q, cu_seqlens_k, **options)
