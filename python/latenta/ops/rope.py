"""Rotary position embedding, and tables of its angles."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from latenta._core.arguments import (
    Renamed,
    allow,
    device_of,
    require,
    require_choice,
    require_items,
    require_memory,
    require_number,
    require_size,
)
from latenta._core.types import HeadNorm
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of

_mrope = register("mrope")
_CACHES = {
    "cache.keys": "k_cache",
    "cache.key_cache": "k_cache",
    "cache.values": "v_cache",
    "cache.value_cache": "v_cache",
}


def mrope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    pairing: Literal["halves", "adjacent"] = "halves",
    axes: Tensor | None = None,
    per_channel: bool = False,
    first_channel: int = 0,
    inverse: bool = False,
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
    norm_after: bool = False,
    k_cache: Tensor | LatentCache | None = None,
    slots: Tensor | None = None,
    v: Tensor | None = None,
    v_cache: Tensor | LatentCache | None = None,
) -> None:
    """Rotates R channels of queries and keys in place, by any number of positions a token.

    Head norms, the rotation and the write of a cache are one pass, with one rounding.

    Args:
        q, k: [T, heads, D] with D >= R; they may be slices of one tensor.
        positions: Rows of `cos_sin`: [T] for plain RoPE, or [3, T] for time, height and width.
        cos_sin: [P, R]: for each position R/2 cosines, then R/2 sines.
        sections: How many of the R/2 frequencies follow each row of [3, T] positions.
        interleave_sections: The rows take turns, as in Qwen3-VL, and do not come in three chunks.
        pairing: Frequency i rotates channels i and i + R/2, or 2i and 2i + 1.
        axes: In place of `sections`, for positions [A, T]: the row that each cosine follows.
        per_channel: `cos_sin` is [P, 2R], with a cosine and a sine for each channel.
        first_channel: The first of the R channels that rotate.
        inverse: Rotates back.
        q_norm, k_norm: Over each whole head; before the rotation, unless `norm_after`.
        k_cache, slots: [pages, page_size, Hkv, D] gets the finished keys at `slots` [T]. A token
            with a negative slot is not cached, and its positions may hold anything.
            A `LatentCache` with C = Hkv * D and R = 0 gets them in its format. With float32
            heads, a cache may have any dtype.
        v, v_cache: Values [T, Hkv, Dv], to be cached likewise.
    """
    op = "mrope"
    require(op, Tensor, q=q, positions=positions, cos_sin=cos_sin)
    allow(op, Tensor, k=k)
    require(op, bool, interleave_sections=interleave_sections)
    require_choice(op, "pairing", pairing, ("halves", "adjacent"))
    if sections is not None:
        require_items(op, "sections", sections, int, 3)
    require(op, int, first_channel=first_channel)
    require(op, bool, per_channel=per_channel, inverse=inverse, norm_after=norm_after)
    allow(op, Tensor, axes=axes, slots=slots, v=v)
    check_norm(op, "q_norm", q_norm)
    check_norm(op, "k_norm", k_norm)
    cache: dict[str, Any] | None = None
    written = [q, k]
    if not k_cache is slots is v is v_cache is None:
        cache = {"slots": slots, "v": v}
        for name, given, tensor, rows in (
            ("k_cache", k_cache, "keys", "key_cache"),
            ("v_cache", v_cache, "values", "value_cache"),
        ):
            if isinstance(given, LatentCache):
                cache[rows] = given
                written += buffers_of(given)
            else:
                allow(op, Tensor, **{name: given})
                cache[tensor] = given
                written.append(given)
        if k_cache is None or slots is None:
            raise ValueError(f"{op}: k_cache and slots must both be given to cache")
    with Renamed(op, _CACHES):
        _mrope(
            written,
            q=q,
            k=k,
            positions=positions,
            cos_sin=cos_sin,
            sections=sections,
            interleave_sections=interleave_sections,
            pairing=pairing,
            axes=axes,
            per_channel=per_channel,
            first_channel=first_channel,
            inverse=inverse,
            q_norm=q_norm,
            k_norm=k_norm,
            norm_after=norm_after,
            cache=cache,
        )


def check_norm(op: str, name: str, norm: HeadNorm | None) -> None:
    if norm is not None:
        require(op, HeadNorm, **{name: norm})
        allow(op, Tensor, **{f"{name}.weight": norm.weight})
        require_number(op, f"{name}.eps", norm.eps, 0)
        require_number(op, f"{name}.offset", norm.offset)


def rope_table(
    positions: int, width: int, *, theta: float = 10_000.0, device: torch.device | str = "cpu"
) -> Tensor:
    """The float32 `cos_sin` table [positions, width] of plain RoPE: cosines, then sines.

    A model with scaled RoPE, such as YaRN, needs `rope_table_for`.
    """
    op, device = "rope_table", device_of("rope_table", device)
    require_size(op, 0, positions=positions, width=width)
    require_memory(op, device, 16 * (positions + 1) * (width + 1), positions=positions, width=width)
    require_number(op, "theta", theta)
    if width % 2:
        raise ValueError(f"{op}: width must be even, got {width}")
    if not theta > 0:
        raise ValueError(f"{op}: theta must be positive, got {theta}")
    frequencies = float(theta) ** -(
        torch.arange(0, width, 2, dtype=torch.float64, device=device) / width
    )
    angles = torch.outer(torch.arange(positions, dtype=torch.float64, device=device), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()
