"""FlashMLA's fused module: norm and turn the queries, attend, turn back, and round to fp8.

Channel d of head h of `q` lies at `d // 16 * 16 * H + 16 * h + d % 16`. Within a group of n heads
of the output it lies at `d // 32 * 32 * n + 32 * h + d % 32`. Each 32 of those share a scale, which
is a power of two: its e8m0 byte, four to an int32.
"""

import math
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import (
    VALUE_DTYPES,
    Renamed,
    require,
    require_choice,
    require_dtype,
    require_items,
    require_number,
    require_size,
    shape_of,
)
from latenta._core.types import HeadNorm
from latenta.integrations.flash_mla.interface import flash_mla_sparse_fwd, flash_mla_with_kvcache
from latenta.ops.rope import mrope

__all__ = ["decode", "permute_q_b_proj", "permute_wv_proj", "prefill"]

_Q_RUN, _OUT_RUN = 16, 32


class _Around:
    """The steps before and after attention."""

    def __init__(
        self,
        op: str,
        positions: Tensor,
        neox: bool,
        rope_dim: int,
        cos_sin: Tensor,
        groups: int,
        *cast: Any,
    ) -> None:
        require(op, Tensor, token_positions=positions, cos_sin_cache=cos_sin)
        require(op, bool, is_rope_neox_style=neox)
        require_size(op, 0, rope_dim=rope_dim)
        require_size(op, 1, n_wv_group=groups)
        names = "num_per_channels", "use_tma_aligned_col_major_sf", "round_sf", "use_packed_ue8m0"
        for name, got, only in zip(names, cast, (_OUT_RUN, True, True, True), strict=True):
            require_choice(op, name, got, (only,))
        if cos_sin.shape[1:] != (rope_dim,):
            raise ValueError(
                f"{op}: cos_sin_cache must have shape [P, rope_dim={rope_dim}], got "
                f"{list(cos_sin.shape)}"
            )
        self.op, self.groups, self.angles = op, groups, (positions, cos_sin)
        self.pairing: Any = "halves" if neox else "adjacent"

    def _turn(self, heads: Tensor, **options: Any) -> Tensor:
        first = heads.shape[2] - self.angles[1].shape[1]
        with Renamed(self.op, {"positions": "token_positions", "cos_sin": "cos_sin_cache"}):
            mrope(heads, None, *self.angles, pairing=self.pairing, first_channel=first, **options)
        return heads

    def queries(self, q: Tensor, has_norm: bool, eps: float, width: int) -> Tensor:
        require(self.op, Tensor, q=q)
        require_dtype(self.op, VALUE_DTYPES, q=q)
        require(self.op, bool, enable_q_norm=has_norm)
        require_number(self.op, "rms_norm_eps", eps, 0)
        require_size(self.op, max(self.angles[1].shape[1], 1), d_v=width)
        if (
            q.dim() != 3
            or q.shape[2] != width
            or width % (4 * _OUT_RUN)
            or q.shape[1] % self.groups
            or q.shape[1] == 0
        ):
            raise ValueError(
                f"{self.op}: q must have shape [T, H, d_v={width}], with heads that n_wv_group="
                f"{self.groups} divides and a multiple of 128 channels, got {list(q.shape)}"
            )
        runs = q.reshape(len(q), width // _Q_RUN, q.shape[1], _Q_RUN).transpose(1, 2)
        heads = runs.clone(memory_format=torch.contiguous_format).view(q.shape)
        return self._turn(heads, q_norm=HeadNorm(None, eps) if has_norm else None)

    def rounded(self, out: Tensor) -> tuple[Tensor, Tensor]:
        heads = self._turn(out.float(), inverse=True).unflatten(1, (self.groups, -1))
        runs = heads.unflatten(3, (-1, _OUT_RUN)).transpose(2, 3).flatten(2, 3)
        ratio = runs.abs().amax(3, keepdim=True).clamp(min=1e-4) / 448
        powers = ((ratio.nan_to_num(math.inf, math.inf).view(torch.int32) + 0x7FFFFF) >> 23).to(
            torch.uint8
        )
        codes = (runs / powers.view(torch.float8_e8m0fnu).float()).to(torch.float8_e4m3fn)
        words = powers[..., 0].contiguous().view(torch.int32).transpose(0, 1)
        return codes.flatten(2), _column_major(words).transpose(0, 1)


def _column_major(words: Tensor) -> Tensor:
    """[..., rows, columns], dense along rows whose count is padded to a multiple of 4."""
    *others, rows, columns = words.shape
    return words.new_empty(*others, columns, rows + -rows % 4).mT[..., :rows, :].copy_(words)


def prefill(
    enable_q_norm: bool,
    rms_norm_eps: float,
    token_positions: Tensor,
    is_rope_neox_style: bool,
    rope_dim: int,
    cos_sin_cache: Tensor,
    n_wv_group: int,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns e4m3 [T, groups, H / groups * d_v], its scales, the largest scores and the LSE.

    The arguments from `q` on are those of `flash_mla_sparse_fwd`.
    """
    rope = token_positions, is_rope_neox_style, rope_dim, cos_sin_cache
    cast = num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    around = _Around("prefill", *rope, n_wv_group, *cast)
    q = around.queries(q, enable_q_norm, rms_norm_eps, d_v)
    with Renamed("prefill", {}):
        out, largest, lse = flash_mla_sparse_fwd(
            q,
            kv,
            indices,
            sm_scale,
            d_v,
            attn_sink,
            topk_length,
            round_probabilities=round_probabilities,
        )
    return *around.rounded(out), largest, lse


def decode(
    enable_q_norm: bool,
    rms_norm_eps: float,
    token_positions: Tensor,
    is_rope_neox_style: bool,
    rope_dim: int,
    cos_sin_cache: Tensor,
    n_wv_group: int,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    q: Tensor,
    k_cache: Tensor,
    indices_in_kvcache: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    planar: bool = False,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `prefill`, without the largest scores, from the caches of `flash_mla_with_kvcache`.

    Indices are [T, k], and their lengths [T].
    """
    rope = token_positions, is_rope_neox_style, rope_dim, cos_sin_cache
    cast = num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    around = _Around("decode", *rope, n_wv_group, *cast)
    q = around.queries(q, enable_q_norm, rms_norm_eps, d_v)
    require_number("decode", "sm_scale", sm_scale)
    shape_of("decode", "indices_in_kvcache", indices_in_kvcache, "T, k", len(q))
    if (extra := extra_indices_in_kvcache) is not None:
        shape_of("decode", "extra_indices_in_kvcache", extra, "T, k", len(q))
    with Renamed("decode", {"indices": "indices_in_kvcache", "head_dim_v": "d_v"}):
        out, lse = flash_mla_with_kvcache(
            q[:, None],
            *(k_cache, None, None, d_v, None),
            softmax_scale=sm_scale,
            is_fp8_kvcache=True,
            indices=indices_in_kvcache[:, None],
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=None if extra is None else extra[:, None],
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
            planar=planar,
            round_probabilities=round_probabilities,
        )
    return *around.rounded(out[:, 0]), lse[..., 0]


def _interleaved(op: str, x: Tensor, axis: int, heads: int, width: int, run: int) -> Tensor:
    """Along `axis`, the heads take turns, `run` channels at a time."""
    if x.shape[axis] != heads * width or width % run:
        raise ValueError(
            f"{op}: weight_and_sf must have {heads} heads of {width} along axis {axis}, "
            f"got shape {list(x.shape)}"
        )
    runs = torch.unflatten(x, axis, (heads, -1, run))
    return runs.transpose(axis, axis + 1).flatten(axis, axis + 2)


def _check_pair(op: str, pair: Any, axes: str, *sizes: int) -> None:
    """A weight and its scales differ only in their last axis."""
    require_items(op, "weight_and_sf", pair, Tensor, 2)
    shape = shape_of(op, "weight_and_sf[0]", pair[0], axes, *sizes)
    shape_of(op, "weight_and_sf[1]", pair[1], axes, *shape[:-1])


def permute_q_b_proj(
    weight_and_sf: tuple[Tensor, Tensor], h_q: int, d_q: int
) -> tuple[Tensor, Tensor]:
    """Reorders the rows of a weight [h_q * d_q, rank], and of its scales, to give `q`'s order."""
    op = "permute_q_b_proj"
    require_size(op, 1, h_q=h_q, d_q=d_q)
    _check_pair(op, weight_and_sf, "h_q * d_q, columns", h_q * d_q)
    weight, scales = (_interleaved(op, x, 0, h_q, d_q, _Q_RUN) for x in weight_and_sf)
    return weight, _column_major(scales)


def permute_wv_proj(
    weight_and_sf: tuple[Tensor, Tensor], wv_group_size: int, d_o: int
) -> tuple[Tensor, Tensor]:
    """Reorders the columns of a weight [groups, outputs, wv_group_size * d_o], and its scales."""
    op = "permute_wv_proj"
    require_size(op, 1, wv_group_size=wv_group_size, d_o=d_o)
    _check_pair(op, weight_and_sf, "groups, outputs, columns")
    weight, scales = weight_and_sf
    require_dtype(op, (torch.int32, torch.uint8), **{"weight_and_sf[1]": scales})
    if d_o % _OUT_RUN or wv_group_size * d_o % (4 * _OUT_RUN):
        raise ValueError(
            f"{op}: d_o must be a multiple of 32, and wv_group_size * d_o one of 128, got "
            f"{wv_group_size} * {d_o}"
        )
    powers = _interleaved(
        op, scales.contiguous().view(torch.uint8), 2, wv_group_size, d_o // _OUT_RUN, 1
    )
    words = _column_major(powers.contiguous().view(torch.int32))
    return _interleaved(op, weight, 2, wv_group_size, d_o, _OUT_RUN), words
