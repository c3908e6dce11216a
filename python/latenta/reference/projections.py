import torch
from torch import Tensor

from latenta.cache import LatentCache
from latenta.preprocess import Queries
from latenta.projections import AnyProjection, Int8Projection, StaticInt8Projection
from latenta.quantization import dequantize, narrow, quantize, scale_for
from latenta.reference.cache import write_cache
from latenta.reference.rope import at_least_float32, rotate
from latenta.weights import MLAWeights, RMSNorm


def bmm_transpose(a: Tensor, b: Tensor, *, bias: Tensor | None = None) -> Tensor:
    out = torch.einsum("thk,hkn->thn", a.double(), b.double())
    return out if bias is None else out + bias.double()


def bmm_transpose_fp8(
    a: Tensor, b: Tensor, b_scale: Tensor | float, *, group_size: int = 128
) -> Tensor:
    rounded = a.double()
    for first in range(0, a.shape[2], group_size):
        group = a[..., first : first + group_size].float()
        scale = scale_for(group.abs().amax(2, keepdim=True).clamp(min=1e-10), b.dtype)
        rounded[..., first : first + group_size] = narrow(group / scale, b.dtype).double() * scale
    factor = torch.as_tensor(b_scale, dtype=torch.float32, device=a.device).reshape(-1, 1)
    return bmm_transpose(rounded, b) * factor


def project(x: Tensor, projection: AnyProjection) -> Tensor:
    return _project(x.double(), projection)


def _project(x: Tensor, projection: AnyProjection) -> Tensor:
    """Inputs are quantised in float32, whatever their dtype."""
    bias = None if projection.bias is None else projection.bias.to(x.dtype)
    if isinstance(projection, Int8Projection):
        codes, scale = quantize(x, torch.int8, (1,))
        sums = codes.double() @ projection.weight.double().T * scale
    elif isinstance(projection, StaticInt8Projection):
        _, _, input_scale, offset, int_bias, _ = projection
        codes = narrow(x.float() / input_scale + (0 if offset is None else offset), torch.int8)
        sums = codes.double() @ projection.weight.double().T + (0 if int_bias is None else int_bias)
        sums = sums.masked_fill(x.isnan().any(1, keepdim=True), torch.nan)
    else:
        return torch.nn.functional.linear(x, dequantize(projection, x.dtype), bias)
    return (sums * projection.scale + (0 if bias is None else bias)).to(x.dtype)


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
) -> Queries:
    """With a narrower `dtype`, these are the unfused steps that a PyTorch model takes."""
    x, q_inner = hidden.to(dtype), None
    if weights.q_down is not None and weights.q_norm is not None:
        q_inner = _normalise(_project(x, weights.q_down), weights.q_norm)
    q = _project(x if q_inner is None else q_inner, weights.q_up)
    q = q.unflatten(1, (weights.heads, weights.nope_dim + weights.rope_dim))
    if query_scale is None:
        query_scale = weights.query_scale(positions)
    if query_scale is not None:
        q = q * query_scale.to(dtype)[:, None, None]
    q, q_rope = q.split([weights.nope_dim, weights.rope_dim], dim=2)

    latent, rope = _project(x, weights.kv_down).split([weights.latent_dim, weights.rope_dim], dim=1)
    latent = _normalise(latent, weights.kv_norm) * weights.latent_scale
    if weights.pairing != "none" and weights.rope_dim > 0:
        assert cos_sin is not None
        assert positions is not None
        # Only an uncached token may lie outside the table; it is left unrotated.
        inside = (positions >= 0) & (positions < len(cos_sin))
        angles = cos_sin[positions * inside][:, None]
        turned = rotate(q_rope, angles, weights.pairing)
        q_rope = turned.where(inside[:, None, None], q_rope)
        rope = rotate(rope, angles[:, 0], weights.pairing)
    write_cache(latent, rope, cache, slots)

    if absorb:
        by_head = dequantize(weights.kv_up, dtype).unflatten(0, (weights.heads, -1))
        q = torch.einsum("thn,hnc->thc", q, by_head[:, : weights.nope_dim])
    return Queries(q, q_rope, q_inner)
