"""Reads transformers' attention masks as padding and sequence boundaries, or refuses them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers.key_ranges import hidden_by


class Layout(NamedTuple):
    """Under a causal mask, who sees what. None stands for the simplest case."""

    real: Tensor | None  # [B, past + new]: False for padding, which nobody sees
    starts: Tensor | None  # [B, new]: True where a packed sequence starts, and sees nothing before


def read_mask(
    mask: Any, batch: int, past: int, new: int, packed_positions: Tensor | None
) -> Layout:
    if mask is None:
        return Layout(None, _restarts(packed_positions, batch))
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        kind = f"{mask.dim()} axes" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"
        raise UnsupportedError(f"latenta: an attention_mask of {kind} is not supported")
    total = past + new
    full = mask.dim() == 4
    if len(mask) not in (1, batch) or mask.shape[-1] < total or (full and mask.shape[2] != new):
        expected = f"[{batch}, 1, {new}, {total}]" if full else f"[{batch}, {total}]"
        raise ValueError(
            f"latenta: attention_mask must cover the {past} cached and {new} new tokens, "
            f"{expected}, got {list(mask.shape)}"
        )
    if full:
        return _read_full_mask(mask.expand(batch, -1, -1, -1), past, new)
    real = mask[:, :total].bool()
    return Layout(None if real.all() else real.expand(batch, -1), None)


def _restarts(positions: Tensor | None, batch: int) -> Tensor | None:
    """Without a mask or a cache, transformers takes a jump in position for a new sequence."""
    if positions is None:
        return None
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1
    return starts.expand(batch, -1) if starts.any() else None


def _read_full_mask(mask: Tensor, past: int, new: int) -> Layout:
    """Guesses the layout from the diagonal and the last row, then checks it against every entry."""
    total = past + new
    if mask.is_floating_point():
        sees = mask == 0
        plain = bool((sees | hidden_by(mask)).all())
    else:
        sees, plain = mask, mask.dtype == torch.bool
    if plain:
        seen = sees[:, 0, :, :total]
        real = torch.cat([seen[:, -1, :past], seen[:, :, past:].diagonal(dim1=1, dim2=2)], dim=1)
        expected = real[:, None, :] & seen.new_ones(new, total).tril(past)
        starts = None
        if past == 0 and real.all():
            follows = seen.diagonal(offset=-1, dim1=1, dim2=2)
            starts = torch.cat([torch.zeros_like(real[:, :1]), ~follows], dim=1)
            sequence = starts.cumsum(1)
            expected &= sequence[:, :, None] == sequence[:, None, :]
        # transformers opens all keys to a row that has none, to keep its softmax finite.
        matches = (sees[..., :total] == expected[:, None]).all(-1) & ~sees[..., total:].any(-1)
        if (matches | (sees.all(-1) & ~expected[:, None].any(-1))).all():
            return Layout(real, starts)
    raise UnsupportedError(
        "latenta: this 4-D attention_mask is not supported; it must be causal, with nothing but "
        "padding or packed sequences besides"
    )
