"""Grouped-query attention over the pages of transformers' continuous batching, in place."""

from typing import Any

from torch import Tensor

from latenta.integrations.transformers.decoder import STEP
from latenta.integrations.transformers.paged import table_of
from latenta.integrations.transformers.step import Step
from latenta.ops.attention import paged_attention, varlen_attention


def pages_of(past: Any, index: int) -> tuple[Tensor, ...] | None:
    """Returns a layer's keys and values as pages. A sliding layer has a ring instead."""
    allocator = past.layer_to_allocator[index]
    if allocator.layer_type != "full_attention":
        return None
    # Pages of keys and of values alternate, and each of its two views covers both kinds.
    return tuple(pages[::2] for pages in allocator.get_cache_for_block_table(index))


def places_of(past: Any, index: int, arguments: dict[str, Any], step: Step) -> dict[str, Tensor]:
    allocator = past.layer_to_allocator[index]

    def make() -> dict[str, Tensor]:
        slots, size = arguments["write_index"][allocator.index], allocator.tokens_per_page
        return {
            "slots": slots // (2 * size) * size + slots % size,
            "block_table": table_of(allocator, arguments)[0] // 2,
            "seq_lens": arguments["cu_seq_lens_k"][allocator.layer_type].diff(),
            "cu_seqlens_q": arguments["cu_seq_lens_q"],
        }

    return step.plan(allocator.layer_type, [], make)


def attend(
    attention: Any, past: Any, heads: list[Tensor], arguments: dict[str, Any], rounds: bool
) -> Tensor:
    """Caches the keys and values among `heads`, which are [1, T, heads, D], and then attends."""
    index, allocator = attention.layer_idx, past.layer_to_allocator[attention.layer_idx]
    q, k, v = (x[0].to(allocator.cache_dtype) for x in heads)
    common = {"scale": attention.scaling, "round_probabilities": rounds, "lse": False}
    if (pages := pages_of(past, index)) is None:
        rows = past.update(*(x.transpose(0, 1)[None] for x in (k, v)), index, kwargs=arguments)
        k, v = (x[0].transpose(0, 1) for x in rows)
        offsets = arguments["cu_seq_lens_q"], arguments["cu_seq_lens_k"]
        return varlen_attention(q, k, v, *offsets, window=allocator.sliding_window, **common).out
    places: dict[str, Any] = dict(places_of(past, index, arguments, arguments.get(STEP) or Step()))
    slots = places.pop("slots")
    for cache, rows in zip(pages, (k, v), strict=True):
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
    return paged_attention(q, pages[0], pages[1], **places, **common).out
