from collections.abc import Sequence

import torch
from torch import Tensor

from latenta._core.types import HeadNorm, Pairing


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def rotate(x: Tensor, cos_sin: Tensor, pairing: Pairing) -> Tensor:
    wide = at_least_float32(x)
    cos, sin = cos_sin.to(wide.dtype).tensor_split(2, dim=-1)
    a, b = wide.tensor_split(2, -1) if pairing == "halves" else (wide[..., 0::2], wide[..., 1::2])
    turned = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(turned, dim=-1 if pairing == "adjacent" else -2).flatten(-2).to(x.dtype)


def normed(x: Tensor, norm: HeadNorm | None) -> Tensor:
    if norm is None:
        return x
    wide = at_least_float32(x)
    wide = wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return (wide if norm.weight is None else wide * (norm.offset + norm.weight.to(wide.dtype))).to(
        x.dtype
    )


def _axes_of(sections: Sequence[int], interleaved: bool, i: Tensor) -> Tensor:
    if interleaved:
        return torch.where(i < 3 * torch.where(i % 3 == 1, sections[1], sections[2]), i % 3, 0)
    return (i >= sections[0]).long() + (i >= sections[0] + sections[1])


def mrope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
    pairing: Pairing = "halves",
    axes: Tensor | None = None,
    per_channel: bool = False,
    first_channel: int = 0,
    inverse: bool = False,
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
    norm_after: bool = False,
) -> None:
    """In place, so give it float64 tensors for exact results. It writes no cache."""
    angles, columns = cos_sin[positions], cos_sin.shape[1] // 2
    if positions.dim() == 2:
        if axes is None:
            assert sections is not None
            axes = _axes_of(sections, interleave_sections, torch.arange(columns, device=q.device))
        angles = angles.gather(0, axes.long().repeat(2).expand(1, *angles.shape[1:]))[0]
    cos, sin = angles[:, None].tensor_split(2, 2)
    along = -1 if pairing == "adjacent" else -2
    if not per_channel:
        cos, sin = (torch.stack([x, x], along).flatten(-2) for x in (cos, sin))
    turning = slice(first_channel, first_channel + cos.shape[2])
    for heads, norm in ((q, q_norm), (k, k_norm)):
        if heads is None:
            continue
        wide = at_least_float32(heads)
        wide = wide if norm_after else normed(wide, norm)
        x = wide[..., turning]
        a, b = (x[..., 0::2], x[..., 1::2]) if pairing == "adjacent" else x.tensor_split(2, 2)
        partners = torch.stack([b, -a] if inverse else [-b, a], along).flatten(-2)
        wide[..., turning] = x * cos.to(x.dtype) + partners * sin.to(x.dtype)
        heads.copy_(normed(wide, norm) if norm_after else wide)
