from collections.abc import Sequence

import torch
from torch import Tensor

from latenta._core.types import Pairing


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def rotate(x: Tensor, cos_sin: Tensor, pairing: Pairing) -> Tensor:
    wide = at_least_float32(x)
    cos, sin = cos_sin.to(wide.dtype).tensor_split(2, dim=-1)
    a, b = wide.tensor_split(2, -1) if pairing == "halves" else (wide[..., 0::2], wide[..., 1::2])
    turned = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(turned, dim=-1 if pairing == "adjacent" else -2).flatten(-2).to(x.dtype)


def mrope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    pairing: Pairing = "halves",
) -> None:
    """In place, so give it float64 tensors for exact results."""
    width = cos_sin.shape[1]
    angles = cos_sin[positions]
    if positions.dim() == 2:
        assert sections is not None
        i = torch.arange(width // 2, device=q.device).repeat(2)
        if interleave_sections:
            height, across = ((i % 3 == row) & (i < 3 * sections[row]) for row in (1, 2))
        else:
            height, across = i >= sections[0], i >= sections[0] + sections[1]
        angles = torch.where(across, angles[2], torch.where(height, angles[1], angles[0]))
    for heads in (q, k):
        if heads is not None:
            heads[..., :width] = rotate(heads[..., :width], angles[:, None], pairing)
