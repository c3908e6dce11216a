import torch
from torch import Tensor

from latenta._core.types import CacheRows, Queries
from latenta.cache.paged import LatentCache
from latenta.reference.cache import write_cache
from latenta.reference.rope import at_least_float32, rotate
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import (
    AnyProjection,
    Int8Projection,
    StaticInt8Projection,
    matrix_of,
)
from latenta.weights.quantization import dequantize, narrow, quantize, scale_for


def bmm_transpose(a: Tensor, b: Tensor, *, bias: Tensor | None = None) -> Tensor:
    out = torch.einsum("thk,hkn->thn", a.double(), b.double())
    return out if bias is None else out + bias.double()


def rounded_in_groups(a: Tensor, stored: torch.dtype, size: int, dtype: torch.dtype) -> Tensor:
    rounded = a.to(dtype, copy=True)
    for first in range(0, a.shape[2], size):
        group = a[..., first : first + size].float()
        scale = scale_for(group.abs().amax(2, keepdim=True).clamp(min=1e-10), stored)
        rounded[..., first : first + size] = narrow(group / scale, stored).to(dtype) * scale
    return rounded


def bmm_transpose_fp8(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor | float,
    *,
    group_size: int = 128,
    bias: Tensor | None = None,
    round_to_bias: bool = False,
    weight_only: bool = False,
) -> Tensor:
    rounded = a if weight_only else rounded_in_groups(a, b.dtype, group_size, torch.float64)
    factor = torch.as_tensor(b_scale, dtype=torch.float32, device=a.device).reshape(-1, 1)
    return with_bias(bmm_transpose(rounded, b) * factor, bias, round_to_bias)


def with_bias(sums: Tensor, bias: Tensor | None, rounds: bool) -> Tensor:
    if bias is None:
        return sums
    return (sums.to(bias.dtype) + bias).to(sums.dtype) if rounds else sums + bias


def project(x: Tensor, projection: AnyProjection) -> Tensor:
    return apply(x.double(), projection)


def apply(x: Tensor, projection: AnyProjection, through_float16: bool = False) -> Tensor:
    """Inputs are quantised in float32, whatever their dtype."""
    bias = None if projection.bias is None else projection.bias.to(x.dtype)
    if isinstance(projection, Int8Projection):
        codes, scale = quantize(x, torch.int8, (1,), through_float16)
        sums = codes.double() @ matrix_of(projection).double().T * scale
    elif isinstance(projection, StaticInt8Projection):
        _, _, input_scale, offset, int_bias, _ = projection
        codes = narrow(
            x.float() / input_scale + (0 if offset is None else offset), torch.int8, through_float16
        )
        sums = codes.double() @ matrix_of(projection).double().T + (
            0 if int_bias is None else int_bias
        )
        sums = sums.masked_fill(x.isnan().any(1, keepdim=True), torch.nan)
    else:
        return torch.nn.functional.linear(x, dequantize(projection, x.dtype), bias)
    return (sums * projection.scale + (0 if bias is None else bias)).to(x.dtype)


def _projected(x: Tensor, projection: AnyProjection, ascend: torch.dtype | None) -> Tensor:
    """`ascend` is the activations' dtype, if steps round as Ascend's do."""
    if ascend is None:
        return apply(x, projection)
    is_int8 = isinstance(projection, Int8Projection | StaticInt8Projection)
    return (
        apply(x if is_int8 else x.to(ascend).to(x.dtype), projection, True).to(ascend).to(x.dtype)
    )


def _normalise(x: Tensor, norm: RMSNorm) -> Tensor:
    wide = at_least_float32(x)
    unit = wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    scaled = unit.to(x.dtype) * norm.weight.to(x.dtype)
    return scaled if norm.bias is None else scaled + norm.bias.to(x.dtype)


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
    dtype: torch.dtype = torch.float64,
    q_factors: Tensor | None = None,
    per_channel: bool = False,
    ascend_rounding: bool = False,
) -> Queries:
    """With a narrower `dtype`, these are the unfused steps that a PyTorch model takes."""
    x, ascend = hidden.to(dtype), hidden.dtype if ascend_rounding else None
    write_cache(*keys_of(x, weights, cos_sin, positions, ascend), cache, slots, ascend_rounding)
    queries = queries_of(x, weights, cos_sin, positions, absorb, query_scale, ascend)
    return coded(queries, hidden.dtype, q_factors, ascend_rounding)


def coded(queries: Queries, dtype: torch.dtype, factors: Tensor | None, ascend: bool) -> Queries:
    if factors is None:
        return queries
    return queries._replace(
        q=narrow(queries.q.to(dtype).float() * factors[:, None], torch.int8, ascend)
    )


def _rotated(
    x: Tensor, weights: MLAWeights, cos_sin: Tensor | None, positions: Tensor | None
) -> Tensor:
    if weights.pairing == "none" or weights.rope_dim == 0:
        return x
    assert cos_sin is not None
    assert positions is not None
    # Only an uncached token may lie outside the table; it is left unrotated.
    inside = (positions >= 0) & (positions < len(cos_sin))
    angles = cos_sin[positions * inside][:, None]
    if angles.shape[2] == x.shape[2]:
        turned = rotate(x, angles, weights.pairing)
    else:  # For each channel
        (a, b), (cos, sin) = at_least_float32(x).chunk(2, 2), angles.chunk(2, 2)
        turned = (torch.cat([a, b], 2) * cos + torch.cat([-b, a], 2) * sin).to(x.dtype)
    return turned.where(inside[:, None, None], x)


def keys_of(
    x: Tensor,
    weights: MLAWeights,
    cos_sin: Tensor | None,
    positions: Tensor | None,
    ascend: torch.dtype | None = None,
) -> CacheRows:
    latent, rope = _projected(x, weights.kv_down, ascend).split(
        [weights.latent_dim, weights.rope_dim], dim=1
    )
    latent = _normalise(latent, weights.kv_norm) * weights.latent_scale
    return CacheRows(latent, _rotated(rope[:, None], weights, cos_sin, positions)[:, 0])


def queries_of(
    x: Tensor,
    weights: MLAWeights,
    cos_sin: Tensor | None,
    positions: Tensor | None,
    absorb: bool,
    query_scale: Tensor | None,
    ascend: torch.dtype | None = None,
) -> Queries:
    q_inner = None
    if weights.q_down is not None and weights.q_norm is not None:
        q_inner = _normalise(_projected(x, weights.q_down, ascend), weights.q_norm)
    q = _projected(x if q_inner is None else q_inner, weights.q_up, ascend)
    q = q.unflatten(1, (weights.heads, weights.nope_dim + weights.rope_dim))
    if query_scale is None:
        query_scale = weights.query_scale(positions)
    if query_scale is not None:
        q = q * query_scale.to(x.dtype)[:, None, None]
    q, q_rope = q.split([weights.nope_dim, weights.rope_dim], dim=2)
    if absorb:
        by_head = dequantize(weights.kv_up, x.dtype).unflatten(0, (weights.heads, -1))
        q = torch.einsum("thn,hnc->thc", q, by_head[:, : weights.nope_dim])
    return Queries(q, _rotated(q_rope, weights, cos_sin, positions), q_inner)
