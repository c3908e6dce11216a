"""The dense operators that have no Triton kernel, in PyTorch. None waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from latenta import reference
from latenta.cache import LatentCache
from latenta.projections import Projection
from latenta.quantization import dequantize
from latenta.reference import projections
from latenta.triton_backend.cache import PAST_THE_END, write_rows
from latenta.triton_backend.flags import fault, report, report_offsets
from latenta.triton_backend.operands import cache_of, projection_of
from latenta.weights import MLAWeights, RMSNorm

_READ_SLOT = fault("read_cache", "slots had a slot past the cache's end, so a row is NaN")
_OFFSETS = fault("slots_of", "cu_seqlens did not rise from 0 to the number of positions")
_POSITION = fault("slots_of", "positions had one past block_table's pages, so its slot is -1")
_PAGE = fault("slots_of", "block_table had no page for a position, so its slot is -1")
_WRITE_SLOT = fault("mla_preprocess", PAST_THE_END)
_NO_ANGLES = "positions had no row of cos_sin for a token, so its rotated channels are NaN"
_PREPROCESS_POSITION = fault("mla_preprocess", _NO_ANGLES)
_MROPE_POSITION = fault("mrope", _NO_ANGLES)


def picked(x: Tensor, valid: Tensor, *indices: Tensor) -> Tensor:
    """x[indices] where `valid`, and zeros elsewhere."""
    row = x.shape[len(indices) :]
    if 0 in x.shape[: len(indices)]:
        return x.new_zeros(*valid.shape, *row)
    is_fp8 = x.dtype == torch.float8_e4m3fn
    rows = (x.view(torch.uint8) if is_fp8 else x)[tuple(index * valid for index in indices)]
    return rows.where(valid[(..., *[None] * len(row))], 0).view(x.dtype)


def rows_at(cache: LatentCache, valid: Tensor, page: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """The latent in float32, and the rope."""
    latent = picked(cache.latent, valid, page, row).float()
    if cache.scale is not None:
        scales = picked(cache.scale, valid, page, row)
        latent *= scales.repeat_interleave(cache.latent_dim // cache.groups, -1)
    return latent, picked(cache.rope, valid, page, row)


def sequences_of(offsets: Tensor | None, tokens: int, like: Tensor) -> Tensor:
    """Of each token; past the last sequence for one that has none."""
    places = torch.arange(tokens, device=like.device)
    if offsets is None:
        return places
    return torch.searchsorted(offsets[1:].long().contiguous(), places, right=True)


def read_cache(
    latents: Tensor, ropes: Tensor | None, slots: Tensor, latent: Tensor, rope: Tensor, *scales: Any
) -> None:
    cache, slots = cache_of(latents, ropes, *scales), slots.long()
    bad = report(_READ_SLOT, slots >= cache.pages * cache.page_size)
    rows = rows_at(cache, (slots >= 0) & ~bad, slots // cache.page_size, slots % cache.page_size)
    for target, values in zip((latent, rope), rows, strict=True):
        target.copy_(values.masked_fill_(bad[:, None], torch.nan))


def slots_of(
    positions: Tensor, table: Tensor, page_size: int, offsets: Tensor | None, out: Tensor
) -> None:
    positions, b = positions.long(), sequences_of(offsets, len(positions), table)
    if offsets is not None:
        report_offsets(_OFFSETS, offsets, len(positions))
    column = positions // page_size
    valid = (positions >= 0) & (b < len(table)) & ~report(_POSITION, column >= table.shape[1])
    page = picked(table, valid, b, column).long()
    valid &= ~report(_PAGE, (page < 0) | (page >= torch.iinfo(page.dtype).max // page_size))
    out.copy_((page * page_size + positions % page_size).where(valid, -1))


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
        by_head = dequantize(projection, x.dtype).unflatten(0, (heads, len(weight) // heads))
        rows = by_head.narrow(1, first_row, (x if transposed else out).shape[2])
        out.copy_((x.transpose(0, 1) @ (rows if transposed else rows.mT)).transpose(0, 1))


def _angles(cos_sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `cos_sin`, and which positions have none."""
    outside = (positions < 0) | (positions >= len(cos_sin))
    return picked(cos_sin, ~outside, positions), outside


def mrope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    sections: list[int] | None,
    interleave_sections: bool,
    adjacent: bool,
) -> None:
    angles, outside = _angles(cos_sin, positions)
    bad = report(_MROPE_POSITION, outside.any(0) if positions.dim() == 2 else outside)
    reference.mrope(
        q,
        k,
        torch.arange(positions.numel(), device=q.device).view(positions.shape),
        angles.masked_fill_(bad[:, None], torch.nan).flatten(0, -2),
        sections=sections,
        interleave_sections=interleave_sections,
        pairing="adjacent" if adjacent else "halves",
    )


def mla_preprocess(hidden: Tensor, heads: int, *flat: Any) -> None:
    q_down, q_norm, q_up, kv_down, kv_norm = flat[:2], flat[2:5], flat[5:7], flat[7:9], flat[9:12]
    kv_up, pairing, latent_scale, cos_sin, positions, latents, ropes, slots = flat[12:20]
    query_scale, absorb, q, q_rope, q_inner, *cache_scales, scales = flat[20:]
    nope = len(q_up[0]) // heads - q_rope.shape[2]
    weights = MLAWeights(
        heads=heads,
        scale=1.0,
        q_down=None if q_down[0] is None else projection_of(q_down[0], q_down[1], scales, 0),
        q_norm=None if q_norm[0] is None else RMSNorm(*q_norm),
        q_up=projection_of(q_up[0], q_up[1], scales, 1),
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
    rows = projections.keys_of(hidden.float(), weights, cos_sin, positions)
    write_rows(*rows, cache, slots, _WRITE_SLOT)
    queries = projections.queries_of(hidden, weights, cos_sin, positions, absorb, query_scale)
    for target, values in zip((q, q_rope, q_inner), queries, strict=True):
        if target is not None:
            target.copy_(values)
