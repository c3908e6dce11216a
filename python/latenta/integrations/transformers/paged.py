"""Reads and writes the pages of transformers' continuous batching in place.

Its row for a token is the latent, then the rope key, and it learns their widths from a trial pass.
latenta answers that pass with space for what else it keeps there: an 8-bit entry in place of both,
and an indexer's key after them.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latenta._core.errors import UnsupportedError
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers.rows import Rows, RowShape
from latenta.integrations.transformers.step import Plan
from latenta.layer.batch import Batch
from latenta.models.families import Traits
from latenta.weights.mla import query_scale_of

_HOME = "transformers.generation.continuous_batching.cache"


def is_trial(past: Any) -> bool:
    return (type(past).__module__, type(past).__name__) == (_HOME, "HookedDummyCache")


def is_paged(past: Any) -> bool:
    return (type(past).__module__, type(past).__name__) == (_HOME, "PagedAttentionCache")


def _row_widths(shape: RowShape, config: Any) -> tuple[int, int]:
    """In values of the model's dtype. All layers have the same, with an indexer or without."""
    size, index_key = shape.dtype.itemsize, config.index_head_dim if shape.is_sparse else 0
    if (layout := shape.layout) is None:
        return shape.latent, shape.rope + index_key
    return layout.size // size, index_key + -index_key % (16 // size)  # Entries stay aligned.


def answer_trial(past: Any, attention: Any, hidden: Tensor, shape: RowShape) -> None:
    widths = _row_widths(shape, attention.config)
    rows = (hidden.new_empty(len(hidden), 1, hidden.shape[1], width) for width in widths)
    past.update(*rows, attention.layer_idx, kwargs={})


def _allocator(past: Any, index: int) -> Any:
    allocator = getattr(past, "layer_to_allocator", {}).get(index)
    if type(allocator).__name__ != "MLACacheAllocator":
        raise UnsupportedError(
            "latenta: continuous batching is not supported with this cache, which keeps no "
            "latents; it needs transformers 5.27 or later, and no sliding window"
        )
    return allocator


def open_pages(past: Any, attention: Any, shape: RowShape) -> Rows:
    allocator = _allocator(past, attention.layer_idx)
    widths, size = _row_widths(shape, attention.config), allocator.tokens_per_page
    found = allocator.kv_lora_rank, allocator.qk_rope_head_dim
    if (found, allocator.cache_dtype) != (widths, shape.dtype):
        raise ValueError(
            f"latenta: the cache of continuous batching must have rows of {widths} in "
            f"{shape.dtype}, got {found} in {allocator.cache_dtype}; start it after latenta.enable"
        )
    # A block holds one page of each layer, and indices count from the layer's first page.
    rows = allocator.cache_tensor[allocator.layer_indices.index(attention.layer_idx) * size :]
    pages = rows.unflatten(0, (-1, size))
    if (layout := shape.layout) is None:
        end = shape.latent + shape.rope
        cache = LatentCache.from_packed(pages[..., :end], latent_dim=shape.latent)
    else:
        end = widths[0]
        cache = LatentCache.from_entries(pages[..., :end].view(torch.uint8), layout)
    keys = None
    if shape.index_key is not None:
        keys = LatentCache(pages[..., end : end + shape.index_key], pages[..., :0])
    return Rows(cache, 0, 0, True, key_cache=keys)


def table_of(allocator: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns a step's block table, and the slots of all its keys."""
    size = allocator.tokens_per_page
    keys = arguments["cu_seq_lens_k"][allocator.layer_type].tolist()
    # Where no request has earlier tokens, it lists only the slots that it writes.
    slots = arguments["read_index"][allocator.index]
    slots = (slots if len(slots) else arguments["write_index"][allocator.index])[: keys[-1]]
    pages = [slots[first:end:size] // size for first, end in pairwise(keys)]
    return pad_sequence(pages, batch_first=True, padding_value=-1), slots


def plan_pages(past: Any, index: int, arguments: dict[str, Any], traits: Traits) -> Plan:
    allocator = _allocator(past, index)
    table, slots = table_of(allocator, arguments)
    queries = arguments["cu_seq_lens_q"].tolist()
    scale = query_scale_of(traits.position_scaling, arguments.get("position_ids"))
    batch = Batch.build(
        table,
        arguments["cu_seq_lens_k"][allocator.layer_type].diff().tolist(),
        allocator.tokens_per_page,
        new_tokens=[end - first for first, end in pairwise(queries)],
        positions=torch.arange(queries[-1], device=slots.device),
        query_scale=None if scale is None else scale[0, : queries[-1]],
    )
    return Plan([batch], [(batch.block_table, batch.slots)], slots[None])
