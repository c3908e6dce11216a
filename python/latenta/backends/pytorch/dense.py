"""Projections and rotations. None waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latenta import reference
from latenta._core.library import by_name
from latenta._core.types import HeadNorm
from latenta.backends.flags import fault, report
from latenta.backends.operands import cache_of, projection_of
from latenta.backends.pytorch.cache import PAST_THE_END, picked, write_rows
from latenta.cache.paged import LatentCache
from latenta.reference import projections
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import Projection, shape_of
from latenta.weights.quantization import dequantize

_WRITE_SLOT = fault("mla_preprocess", PAST_THE_END)
_NO_ANGLES = "positions had no row of cos_sin for a token, so its rotated channels are NaN"
_PREPROCESS_POSITION = fault("mla_preprocess", _NO_ANGLES)
_MROPE_SLOT = fault("mrope", PAST_THE_END)
_MROPE_POSITION = fault("mrope", _NO_ANGLES)


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: list[Tensor | None] | None,
    first_row: int | None,
    transposed: bool,
    out: Tensor,
) -> None:
    projection = projection_of(weight, bias, scales)
    plain = isinstance(projection, Projection) and bias is None
    x = x if plain and out.dtype == x.dtype else x.float()
    if first_row is None:
        out[:, 0] = projections.apply(x[:, 0], projection)
    elif heads := x.shape[1]:
        by_head = dequantize(projection, x.dtype).unflatten(
            0, (heads, shape_of(projection)[0] // heads)
        )
        rows = by_head.narrow(1, first_row, (x if transposed else out).shape[2])
        out.copy_((x.transpose(0, 1) @ (rows if transposed else rows.mT)).transpose(0, 1))


def bmm_transpose(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    sums = (a.float().transpose(0, 1) @ b.float()).transpose(0, 1)
    out.copy_(sums if bias is None else sums + bias)


def bmm_transpose_fp8(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    group_size: int,
    out: Tensor,
    bias: Tensor | None,
    round_to_bias: bool,
) -> None:
    rounded = projections.rounded_in_groups(a, b.dtype, group_size, torch.float32)
    sums = (rounded.transpose(0, 1) @ b.float()).transpose(0, 1) * b_scale[:, None]
    out.copy_(projections.with_bias(sums, bias, round_to_bias))


def _angles(cos_sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `cos_sin`, and which positions have none."""
    outside = (positions < 0) | (positions >= len(cos_sin))
    return picked(cos_sin, ~outside, positions), outside


def mrope(*args: Any) -> None:
    given = by_name("mrope", args)
    q, k, positions, cos_sin = args[:4]
    slots, axes = given["slots"], given["axes"]
    angles, outside = _angles(cos_sin, positions)
    outside = outside.any(0) if positions.dim() == 2 else outside
    if slots is not None:  # Such a token is not turned.
        unturned = outside & (slots < 0)
        identity = torch.arange(cos_sin.shape[1], device=q.device) < cos_sin.shape[1] // 2
        angles, outside = angles.where(~unturned[:, None], identity), outside & ~unturned
    if axes is not None:
        known = (axes >= 0) & (axes < (len(positions) if positions.dim() == 2 else 1))
        axes, outside = axes * known, outside | ~known.all()
    norms: dict[str, Any] = {
        f"{x}_norm": numbers and HeadNorm(given[f"{x}_weight"], *numbers)
        for x, numbers in (("q", given["q_numbers"]), ("k", given["k_numbers"]))
    }
    options = ("sections", "interleave_sections", "per_channel", "inverse", "norm_after")
    reference.mrope(
        q,
        k,
        torch.arange(positions.numel(), device=q.device).view(positions.shape),
        angles.masked_fill_(report(_MROPE_POSITION, outside)[:, None], torch.nan).flatten(0, -2),
        pairing="adjacent" if given["adjacent"] else "halves",
        axes=axes,
        first_channel=given["first_channel"] or 0,
        **{name: given[name] for name in options},
        **norms,
    )
    for rows, pages in ((k, given["k_cache"]), (given["v"], given["v_cache"])):
        for head in range(0 if pages is None else rows.shape[1]):
            cache = LatentCache(pages[:, :, head], pages[:, :, head, :0])
            write_rows(rows[:, head], rows[:, head, :0], cache, slots, _MROPE_SLOT)


def mla_preprocess(
    hidden: Tensor, heads: int, *flat: Any, write: Callable[..., None] = write_rows
) -> None:
    q_down, q_norm, q_up, kv_down, kv_norm = flat[:2], flat[2:5], flat[5:7], flat[7:9], flat[9:12]
    kv_up, pairing, latent_scale, cos_sin, positions, latents, ropes, slots = flat[12:20]
    query_scale, absorb, q, q_rope, q_inner, *cache_scales = flat[20:28]
    scales, q_factors, _, ascend_rounding = flat[28:]
    to_queries = projection_of(q_up[0], q_up[1], scales, 1)
    nope = shape_of(to_queries)[0] // heads - q_rope.shape[2]
    weights = MLAWeights(
        heads=heads,
        scale=1.0,
        q_down=None if q_down[0] is None else projection_of(q_down[0], q_down[1], scales, 0),
        q_norm=None if q_norm[0] is None else RMSNorm(*q_norm),
        q_up=to_queries,
        kv_down=projection_of(kv_down[0], kv_down[1], scales, 2),
        kv_norm=RMSNorm(*kv_norm),
        kv_up=projection_of(kv_up, None, scales, 3),
        out=Projection(hidden.new_empty(0, len(kv_up) - heads * nope)),
        pairing=pairing,
        latent_scale=latent_scale,
    )
    if pairing != "none" and weights.rope_dim:
        cos_sin, outside = _angles(cos_sin, positions)
        cos_sin.masked_fill_(
            report(_PREPROCESS_POSITION, outside & (slots >= 0))[:, None], torch.nan
        )
        positions = torch.arange(len(hidden), device=hidden.device)
        positions.masked_fill_(outside & (slots < 0), -1)
    cache = cache_of(latents, ropes, *cache_scales)
    # An 8-bit cache takes the latent unrounded.
    wide, ascend = hidden.float(), hidden.dtype if ascend_rounding else None
    rows = projections.keys_of(wide, weights, cos_sin, positions, ascend)
    write(*rows, cache, slots, _WRITE_SLOT, ascend_rounding)
    inputs = wide if ascend_rounding else hidden, weights, cos_sin, positions
    queries = projections.queries_of(*inputs, absorb, query_scale, ascend)
    queries = projections.coded(queries, hidden.dtype, q_factors, ascend_rounding)
    for target, values in zip((q, q_rope, q_inner), queries, strict=True):
        if target is not None:
            target.copy_(values)
