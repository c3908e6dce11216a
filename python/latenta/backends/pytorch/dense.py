"""Projections and rotations. None waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latenta import reference
from latenta.backends.flags import fault, report
from latenta.backends.pytorch.cache import PAST_THE_END, picked, write_rows
from latenta.cache.paged import LatentCache
from latenta.reference import projections
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import AnyProjection, Projection, matrices_of, shape_of
from latenta.weights.quantization import dequantize

_WRITE_SLOT = fault("mla_preprocess", PAST_THE_END)
_NO_ANGLES = "positions had no row of cos_sin for a token, so its rotated channels are NaN"
_PREPROCESS_POSITION = fault("mla_preprocess", _NO_ANGLES)
_MROPE_SLOT = fault("mrope", PAST_THE_END)
_MROPE_POSITION = fault("mrope", _NO_ANGLES)


def project(
    x: Tensor, projection: AnyProjection, out: Tensor, head_rows: dict[str, Any] | None = None
) -> None:
    plain = isinstance(projection, Projection) and projection.bias is None
    x = x if plain and out.dtype == x.dtype else x.float()
    if head_rows is None:
        out[:, 0] = projections.apply(x[:, 0], projection)
    elif heads := x.shape[1]:
        by_head = dequantize(projection, x.dtype).unflatten(
            0, (heads, shape_of(projection)[0] // heads)
        )
        transposed = head_rows["transposed"]
        rows = by_head.narrow(1, head_rows["first"], (x if transposed else out).shape[2])
        out.copy_((x.transpose(0, 1) @ (rows if transposed else rows.mT)).transpose(0, 1))


def bmm_transpose(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    sums = (a.float().transpose(0, 1) @ matrices_of(b).float()).transpose(0, 1)
    out.copy_(sums if bias is None else sums + bias)


def bmm_transpose_fp8(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    group_size: int,
    out: Tensor,
    bias: Tensor | None,
    round_to_bias: bool,
    weight_only: bool = False,
) -> None:
    if not weight_only:
        a = projections.rounded_in_groups(a, b.dtype, group_size, torch.float32)
    sums = (a.float().transpose(0, 1) @ b.float()).transpose(0, 1) * b_scale[:, None]
    out.copy_(projections.with_bias(sums, bias, round_to_bias))


def _angles(cos_sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `cos_sin`, and which positions have none."""
    outside = (positions < 0) | (positions >= len(cos_sin))
    return picked(cos_sin, ~outside, positions), outside


def mrope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    axes: Tensor | None,
    cache: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    slots = None if cache is None else cache["slots"]
    angles, outside = _angles(cos_sin, positions)
    outside = outside.any(0) if positions.dim() == 2 else outside
    if slots is not None:  # Such a token is not turned.
        unturned = outside & (slots < 0)
        identity = torch.arange(cos_sin.shape[1], device=q.device) < cos_sin.shape[1] // 2
        angles, outside = angles.where(~unturned[:, None], identity), outside & ~unturned
    if axes is not None:
        known = (axes >= 0) & (axes < (len(positions) if positions.dim() == 2 else 1))
        axes, outside = axes * known, outside | ~known.all()
    reference.mrope(
        q,
        k,
        torch.arange(positions.numel(), device=q.device).view(positions.shape),
        angles.masked_fill_(report(_MROPE_POSITION, outside)[:, None], torch.nan).flatten(0, -2),
        axes=axes,
        **options,
    )
    if cache is None:
        return
    pairs: Any = (
        (k, cache.get("key_cache") or cache["keys"]),
        (cache["v"], cache.get("value_cache") or cache.get("values")),
    )
    for rows, pages in pairs:
        if isinstance(pages, LatentCache):
            flat = rows.flatten(1)
            write_rows(flat, flat[:, :0], pages, cache["slots"], _MROPE_SLOT)
            continue
        for head in range(0 if pages is None else rows.shape[1]):
            own = LatentCache(pages[:, :, head], pages[:, :, head, :0])
            write_rows(rows[:, head], rows[:, head, :0], own, cache["slots"], _MROPE_SLOT)


def mla_preprocess(
    hidden: Tensor,
    weights: MLAWeights,
    cos_sin: Any,
    positions: Any,
    cache: LatentCache,
    slots: Tensor,
    query_scale: Tensor | None,
    absorb: bool,
    q: Tensor,
    q_rope: Tensor,
    q_inner: Tensor | None,
    q_factors: Tensor | None,
    per_channel: bool,
    ascend_rounding: bool,
    write: Callable[..., None] = write_rows,
) -> None:
    if weights.pairing != "none" and weights.rope_dim:
        cos_sin, outside = _angles(cos_sin, positions)
        cos_sin.masked_fill_(
            report(_PREPROCESS_POSITION, outside & (slots >= 0))[:, None], torch.nan
        )
        positions = torch.arange(len(hidden), device=hidden.device)
        positions.masked_fill_(outside & (slots < 0), -1)
    # An 8-bit cache takes the latent unrounded.
    wide, ascend = hidden.float(), hidden.dtype if ascend_rounding else None
    rows = projections.keys_of(wide, weights, cos_sin, positions, ascend)
    write(*rows, cache, slots, _WRITE_SLOT, ascend_rounding)
    inputs = wide if ascend_rounding else hidden, weights, cos_sin, positions
    queries = projections.queries_of(*inputs, absorb, query_scale, ascend)
    queries = projections.coded(queries, hidden.dtype, q_factors, ascend_rounding)
    for target, values in zip((q, q_rope, q_inner), queries, strict=True):
        if target is not None and values is not None:
            target.copy_(values)
