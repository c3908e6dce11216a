"""Rotary position embedding, and tables of its angles."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, require_count
from latenta.backends.dispatch import register

_mrope = register("mrope")


def mrope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    pairing: Literal["halves", "adjacent"] = "halves",
) -> None:
    """Rotates the first R channels of queries and keys in place, by up to three positions a token.

    Args:
        q, k: [T, heads, D] with D >= R; they may be slices of one tensor.
        positions: Rows of `cos_sin`: [T] for plain RoPE, or [3, T] for time, height and width.
        cos_sin: [P, R]: for each position R/2 cosines, then R/2 sines.
        sections: How many of the R/2 frequencies follow each row of [3, T] positions.
        interleave_sections: The rows take turns, as in Qwen3-VL, and do not come in three chunks.
        pairing: Frequency i turns channels i and i + R/2, or 2i and 2i + 1.
    """
    op = "mrope"
    require(op, Tensor, q=q, positions=positions, cos_sin=cos_sin)
    allow(op, Tensor, k=k)
    require(op, bool, interleave_sections=interleave_sections)
    if pairing not in ("halves", "adjacent"):
        raise ValueError(f"{op}: pairing must be halves or adjacent, got {pairing!r}")
    if sections is not None:
        if not isinstance(sections, (tuple, list, Sequence)) or not all(
            isinstance(x, int) for x in sections
        ):
            raise TypeError(f"{op}: sections must be a sequence of ints, got {sections!r}")
        if len(sections) != 3:
            raise ValueError(f"{op}: sections must have 3 entries, got {len(sections)}")
    _mrope(q, k, positions, cos_sin, sections, interleave_sections, pairing == "adjacent")


def rope_table(
    positions: int, width: int, *, theta: float = 10_000.0, device: torch.device | str = "cpu"
) -> Tensor:
    """The float32 `cos_sin` table [positions, width] of plain RoPE: cosines, then sines.

    A model with scaled RoPE, such as YaRN, needs `rope_table_for`.
    """
    require_count("rope_table", 0, positions=positions, width=width)
    if width % 2:
        raise ValueError(f"rope_table: width must be even, got {width}")
    if not theta > 0:
        raise ValueError(f"rope_table: theta must be positive, got {theta}")
    frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
    angles = torch.outer(torch.arange(positions, dtype=torch.float64, device=device), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()
