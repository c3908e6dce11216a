"""The steps of a layer that use W_uk and W_uv: into the latent space, out of it, and around it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.attention import AttentionState, varlen_attention
from latenta.bmm import bmm_transpose_fp8
from latenta.cache import CacheRows
from latenta.projections import AnyProjection, project_heads
from latenta.quantization import quantize
from latenta.weights import MLAWeights

CONTEXT_CHUNK = 2048

# Tokens of a sparse prefill that are in the latent space at once.
SPARSE_CHUNK = 256


class Fp8Heads(NamedTuple):
    """W_uk and W_uv, each with a scale for each head."""

    absorb: tuple[Tensor, Tensor]
    expand: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, weights: MLAWeights) -> Fp8Heads:
        both = (weights.w_uk.mT.contiguous().mT, weights.w_uv)  # Dense along the summed axis
        pairs = (quantize(each, torch.float8_e4m3fn, (1, 2)) for each in both)
        return cls(*((codes, scale.flatten()) for codes, scale in pairs))


class Options(NamedTuple):
    context_chunk: int = CONTEXT_CHUNK
    round_probabilities: bool = False
    fp8_heads: Fp8Heads | None = None
    stored: torch.dtype | None = None  # Of the latent, for a caller that makes the caches


class HeadWeights(NamedTuple):
    """The part of `MLAWeights` that follows `mla_preprocess`, but for the output projection."""

    kv_up: AnyProjection
    heads: int
    latent_dim: int
    nope_dim: int
    value_dim: int
    scale: float
    top_k: int | None


class Heads:
    def __init__(self, weights: MLAWeights | HeadWeights, options: Options) -> None:
        self.weights, self.options = weights, options
        # What every attention operator is told
        self.softmax: dict[str, Any] = {
            "scale": weights.scale,
            "round_probabilities": options.round_probabilities,
        }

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
        options |= {"q_rope": q_rope, "k_rope": keys.rope[:, None], **self.softmax}
        return varlen_attention(q_nope, k_nope, v, cu_seqlens_q, cu_seqlens_k, **options)
