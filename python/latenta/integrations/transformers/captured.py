"""A decode step that reads nothing on the host, so that a CUDA graph can hold it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta.integrations.transformers.key_ranges import hidden_by
from latenta.integrations.transformers.step import Plan
from latenta.layer.batch import Batch
from latenta.models.families import Traits
from latenta.weights.mla import query_scale_of


def may_be_captured(device: torch.device) -> bool:
    """Whether what runs now may become part of a CUDA graph."""
    if device.type != "cuda":
        return False
    return torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()


class Places(NamedTuple):
    """Where one new token of each row, and the keys that it sees, are in a `StaticCache`."""

    table: Tensor  # [B, capacity]: slots, with those of the keys first
    lengths: Tensor  # [B]; -1, which attention reports, where the mask is not understood
    slots: Tensor  # [B]


def takes_mask(mask: Any, batch: int, capacity: int) -> bool:
    if not isinstance(mask, Tensor):
        return mask is None
    is_full = mask.shape[1:] == (1, 1, capacity)
    is_full = is_full and (mask.dtype == torch.bool or mask.is_floating_point())
    return (mask.dim() == 2 or is_full) and len(mask) in (1, batch)


def places_of(mask: Tensor | None, batch: int, capacity: int, total: Tensor) -> Places:
    """`total` counts the columns in use, the new one included."""
    columns = torch.arange(capacity, device=total.device)
    seen, is_sound = columns < total, total <= capacity
    mask = None if mask is None else mask.to(total.device)
    if mask is not None and mask.dim() == 2:
        seen = seen & pad(mask != 0, (0, capacity - mask.shape[1]))
        is_sound = is_sound & (total <= mask.shape[1])
    elif mask is not None and mask.dtype == torch.bool:
        seen = seen & mask[:, 0, 0]
    elif mask is not None:
        row = mask[:, 0, 0]
        seen = seen & (row == 0)
        is_sound = is_sound & ((row == 0) | hidden_by(row)).all(1)
    seen = seen.expand(batch, capacity)
    starts = torch.arange(batch, device=total.device) * capacity
    table = starts[:, None] + (~seen).argsort(dim=1, stable=True)
    return Places(table, seen.sum(1).where(is_sound, -1), starts + total - 1)


def plan_of(places: Places, positions: Tensor | None, traits: Traits) -> Plan:
    batch, capacity = places.table.shape
    offsets = torch.arange(batch + 1, device=places.table.device)
    scale = query_scale_of(traits.position_scaling, positions)
    only = Batch(
        positions=offsets[:-1],
        slots=places.slots,
        seq_lens=places.lengths,
        cu_seqlens_q=offsets,
        block_table=places.table,
        page_size=1,
        query_scale=None if scale is None else scale.expand(batch, 1).flatten(),
        causal=True,
        new_tokens=(1,) * batch,
        lengths=(capacity,) * batch,
        decode_only=True,
        pages_needed=batch * capacity,
    )
    return Plan([only], [(places.table, places.slots)], places.table)
