"""A set of keys for one softmax."""

from typing import NamedTuple

from torch import Tensor

from latenta.cache.paged import LatentCache


class Segment(NamedTuple):
    """Keys and values, a way to name their rows, and a mask of their own.

    The keys are `cache` or `k`. The values are `value_cache` or `v`; without either, the keys are
    also the values. A segment has the widths of the call's own keys, in any format.

    Exactly one of `indices`, `block_table`, `cu_seqlens_k` and `k_lens` names the rows. Each member
    means what it does in the function that has it: `sparse_mla`, `mla_decode`, `paged_attention` or
    `varlen_attention`. `nz` declares that tensors of four axes have pages in the NZ layout.
    """

    cache: LatentCache | None = None
    indices: Tensor | None = None
    counts: Tensor | None = None
    block_table: Tensor | None = None
    seq_lens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    causal: bool = True
    window: int | None = None
    visible: Tensor | None = None
    first_visible: Tensor | None = None
    hide: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    k_lens: Tensor | None = None
    k_starts: Tensor | None = None
    value_cache: LatentCache | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    k_rope: Tensor | None = None
    k_scale: Tensor | float | None = None
    v_scale: Tensor | float | None = None
    nz: bool = False
    bias: Tensor | None = None
    bias_slopes: Tensor | None = None


def has_ranges(segment: Segment) -> bool:
    """Says whether the keys are packed or padded."""
    return segment.block_table is None and segment.indices is None


def has_values(segment: Segment) -> bool:
    return segment.v is not None or segment.value_cache is not None


def key_heads(segment: Segment, width: int) -> int:
    """Returns Hkv, for queries of `width` channels."""
    if segment.k is not None:
        return segment.k.shape[1 if has_ranges(segment) else 2]
    assert segment.cache is not None
    return max(segment.cache.latent_dim // width, 1) if has_values(segment) and width else 1


def as_pages(segment: Segment, tensor: Tensor) -> Tensor:
    """Returns a view [page, row, head, channel] of the segment's `k`, `v` or `k_rope`.

    Packed keys are one page, and padded keys have a page for each sequence.
    """
    if segment.cu_seqlens_k is not None:
        return tensor[None]
    return tensor if segment.k_lens is None else tensor.transpose(1, 2)


def scales_as_pages(segment: Segment, codes: Tensor, scale: Tensor | float | None) -> Tensor | None:
    """Returns the scales of `k` or `v` as a view [page, row, head, group]."""
    if not isinstance(scale, Tensor):
        return None
    return as_pages(segment, scale.expand(*codes.shape[:-1], (1, *scale.shape)[-1]))


def page_shape(segment: Segment) -> tuple[int, int]:
    """Returns the keys' number of pages, and their size."""
    if segment.k is not None:
        return as_pages(segment, segment.k).shape[:2]  # type: ignore[return-value]
    assert segment.cache is not None
    return segment.cache.pages, segment.cache.page_size
