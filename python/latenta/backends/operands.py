"""From an operator's flat arguments back to the objects that they came from."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from latenta.cache.entries import EntryLayout
from latenta.cache.paged import LatentCache
from latenta.cache.parts import has_parts, parts_from
from latenta.weights.projections import (
    STORED,
    AnyProjection,
    Fp8Projection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
)


def _layout_of(entry: Sequence[int] | None) -> EntryLayout | None:
    """Other counts of numbers stand for parts, or for the NZ layout."""
    is_layout = entry is not None and len(entry) == len(EntryLayout._fields)
    return EntryLayout.from_numbers(entry) if entry and is_layout else None


def cache_of(
    latent: Tensor,
    rope: Tensor | None,
    scale: Tensor | None,
    static_scale: Tensor | None,
    entry: Sequence[int] | None,
) -> LatentCache:
    if layout := _layout_of(entry):
        return LatentCache(*layout.views(latent))
    assert rope is not None
    if entry and has_parts(entry):
        return LatentCache(latent, rope, parts=parts_from(entry))
    if static_scale is not None:
        return LatentCache(latent, rope, static_scale, static_scale=True, nz=bool(entry))
    return LatentCache(latent, rope, scale, nz=bool(entry))


def cache_in(given: Mapping[str, Any], prefix: str) -> LatentCache:
    """Among a layer's arguments by name, in a form that other operators can write."""
    latent, *others, entry = (
        given[prefix + x] for x in ("latent", "rope", "scale", "static_scale", "entry")
    )
    if layout := _layout_of(entry):
        return LatentCache.from_entries(latent, layout)
    return cache_of(latent, *others, entry)  # type: ignore[call-arg]


def projection_of(
    weight: Tensor, bias: Tensor | None, scales: Sequence[Tensor | None] | None, place: int = 0
) -> AnyProjection:
    scale, input_scale, offset, int_bias = scales[4 * place :][:4] if scales else [None] * 4
    if scale is None:
        return Projection(weight, bias)
    if input_scale is not None:
        return StaticInt8Projection(weight, scale, input_scale, offset, int_bias, bias)
    is_fp8 = weight.dtype == STORED[Fp8Projection]
    return (Fp8Projection if is_fp8 else Int8Projection)(weight, scale, bias)
