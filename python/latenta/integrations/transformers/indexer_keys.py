"""Uses the indexer keys of transformers' sparse cache layers in place.

They stay what the stock model would hold: [B, S, W], which later releases of transformers keep
without the padding, at the front of each row.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from latenta.cache.paged import LatentCache, as_key_cache

COMPACTED = hasattr(cache_utils, "DynamicCompressedLayer")
StockLayer: Any = getattr(
    cache_utils, "DynamicCompressedLayer" if COMPACTED else "DynamicIndexedLayer"
)


def held_keys(layer: Any) -> Tensor | None:
    keys: Tensor | None = (
        layer.compressed_states.get("indexer") if COMPACTED else layer.indexer_keys
    )
    return keys


def hold_keys(layer: Any, keys: Tensor) -> None:
    if COMPACTED:
        layer.compressed_states["indexer"] = keys
    else:
        layer.lazy_initialization_indexer(keys)
        layer.indexer_keys = keys


def with_room(
    layer: Any, buffer: Tensor | None, length: int, shape: tuple[int, int, int], like: Tensor
) -> Tensor:
    """A buffer of `shape` whose front holds the layer's keys: `buffer`, if that still does."""
    held = held_keys(layer) if length else None
    if length and (
        held is None or held.dtype != like.dtype or held.shape != (shape[0], length, shape[2])
    ):
        found = "none" if held is None else f"{held.dtype} of shape {list(held.shape)}"
        raise ValueError(
            f"latenta: the cache's indexer keys must be {like.dtype} of shape "
            f"{[shape[0], length, shape[2]]}, got {found}"
        )
    if (
        held is not None
        and buffer is not None
        and buffer.shape == shape
        and held.is_set_to(buffer[:, :length])
    ):
        return buffer
    buffer = like.new_zeros(shape)
    if held is not None:
        buffer[:, :length] = held
    return buffer


def key_cache_of(buffer: Tensor) -> LatentCache:
    return as_key_cache("latenta", buffer.flatten(0, 1)[:, None], buffer.dtype)


def key_slots(real: Tensor, capacity: int) -> Tensor:
    """From the slot of a latent to that of its compacted key; -1 for padding."""
    slots = real.new_full((len(real), capacity), -1, dtype=torch.int64)
    firsts = torch.arange(len(real), device=real.device)[:, None] * capacity
    slots[:, : real.shape[1]] = (firsts + real.cumsum(1) - 1).masked_fill(~real, -1)
    return slots.flatten()


def padding_of(mask: Any) -> Any:
    """Where keys are compacted, a layer's mask counts the real tokens before each column."""
    if COMPACTED and isinstance(mask, Tensor) and mask.dim() == 2:
        return mask.diff() > 0
    return mask
