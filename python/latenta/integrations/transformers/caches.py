"""Uses transformers' own caches in place, as latenta caches with pages of one token.

An MLA layer there keeps the latent as `keys` [B, 1, S, C] and the rope key as `values`
[B, 1, S, R]. Both stay exactly what the stock model would hold, so a cache may cross `enable` and
`disable` in either direction.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from latenta._core.errors import UnsupportedError
from latenta._core.pickled import offer_in
from latenta.cache.entries import EntryLayout
from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.cache_layers import (
    GrowingLayer,
    GrowingSparseLayer,
    QuantisedStaticLayer,
)
from latenta.integrations.transformers.compressed_caches import Stream
from latenta.integrations.transformers.rows import Rows, RowShape, cache_of, passing_rows, rows_of


def open_rows(past: Any, index: int, hidden: Tensor, shape: RowShape) -> Rows:
    batch, new = hidden.shape[:2]
    layout = shape.layout
    if past is None:
        return passing_rows(hidden, shape)
    check_usable(past, {index: (shape.is_sparse, shape.window)})
    while past.layer_class_to_replicate is not None and len(past.layers) <= index:
        past.layers.append(past.layer_class_to_replicate())
    layer = past.layers[index]
    if not layer.is_initialized:
        layer.lazy_initialization(*(hidden.new_empty(batch, 1, 0, x) for x in shape.widths))
    length = int(layer.get_seq_length())
    if length > 0 or isinstance(layer, StaticLayer):
        _check_contents(layer, batch, shape)
    if type(layer) is DynamicSlidingWindowLayer:
        return _sliding_rows(layer, hidden, shape)
    if isinstance(layer, StaticLayer):
        return _static_rows(past.layers, index, length, new, layout)
    if type(layer) is DynamicLayer:
        layer = past.layers[index] = GrowingLayer(layer)
    elif shape.is_sparse:
        layer = sparse_layer(past, index)
    rows: Rows = layer.open(hidden, shape.widths, layout)
    return rows if shape.index_key is None else layer.with_keys(rows, hidden, shape.index_key)


def open_head_rows(
    past: Any, index: int, like: Tensor, heads: int, widths: tuple[int, int]
) -> tuple[GrowingLayer, Rows] | None:
    """Makes space for the keys and values of tokens [B, S, ...], if the cache can grow in place."""
    if why_unusable(past, {index: (False, None)}) is not None:
        return None
    while len(past.layers) <= index:
        past.layers.append(past.layer_class_to_replicate())
    layer, batch = past.layers[index], like.shape[0]
    if isinstance(layer, StaticLayer):
        return None
    if not layer.is_initialized:
        layer.lazy_initialization(*(like.new_empty(batch, heads, 0, x) for x in widths))
    held = layer.keys
    if held.numel() and (held.shape[:2], held.dtype) != ((batch, heads), like.dtype):
        return None
    if type(layer) is DynamicLayer:
        layer = past.layers[index] = GrowingLayer(layer)
    return layer, layer.open(like, widths, None, heads)


def open_heads(
    past: Any, index: int, k: Tensor, v: Tensor
) -> tuple[Any, Callable[[], object], dict[str, Tensor]] | None:
    """Does the same for keys and values [B, S, heads, D].

    Returns the cache's layer, the commit, and the arguments with which `mrope` fills that space.
    """
    batch, new, heads, _ = k.shape
    if (opened := open_head_rows(past, index, k, heads, (k.shape[3], v.shape[3]))) is None:
        return None
    layer, rows = opened
    slots = torch.arange(rows.past, rows.past + new)
    if batch > 1:
        slots = (slots + torch.arange(batch)[:, None] * rows.capacity).flatten()
    k_cache, v_cache = layer.by_token
    writes = {"k_cache": k_cache, "slots": slots, "v": v.flatten(0, 1), "v_cache": v_cache}
    return layer, rows.commit, writes


def sparse_layer(past: Any, index: int) -> GrowingSparseLayer:
    if type(past.layers[index]) is indexer_keys.StockLayer:
        past.layers[index] = GrowingSparseLayer(past.layers[index])
    layer: GrowingSparseLayer = past.layers[index]
    return layer


def shared_rows(source: Rows, past: Any, index: int, hidden: Tensor, shape: RowShape) -> Rows:
    """For a layer that reads the latents of another. Only an indexer's keys are its own."""
    rows = Rows(*source[:4])
    if shape.index_key is None:
        return rows
    if past is None:
        keys = hidden.new_empty(*hidden.shape[:2], shape.index_key)
        return rows._replace(key_cache=indexer_keys.key_cache_of(keys))
    check_usable(past, {index: (True, None)})
    return sparse_layer(past, index).with_keys(rows, hidden, shape.index_key)


def with_pooled_keys(rows: Rows, layer: Any, hidden: Tensor, counts: Tensor, form: Any) -> Rows:
    stream = Stream(layer, "indexer", hidden, counts, form)

    def commit() -> None:
        rows.commit()
        stream.commit()

    return rows._replace(commit=commit, pooled=stream)


def _sliding_rows(layer: Any, hidden: Tensor, shape: RowShape) -> Rows:
    """A window is short, so a step works on a copy of it with room for the new tokens."""
    (batch, new), length = hidden.shape[:2], layer.get_seq_length()
    held = min(length, layer.sliding_window - 1)
    packed = hidden.new_empty(batch, 1, held + new, sum(shape.widths))
    parts = packed.split(list(shape.widths), 3)
    for part, kept in zip(parts, (layer.keys, layer.values), strict=True) if held else ():
        part[:, :, :held] = kept[:, :, -held:]
    cache = cache_of(packed.view(-1, 1, packed.shape[3]), None, shape.latent)
    commit = partial(layer.update, *(part[:, :, held:] for part in parts))
    return Rows(cache, held + new, held, True, commit, forgotten=length - held)


Kinds = Mapping[int, tuple[bool, int | None]]  # By layer: whether it is sparse, and its window


def why_unusable(past: Any, kinds: Kinds) -> str | None:
    """Names a cache in which one of those layers cannot be used in place."""
    if not isinstance(past, Cache) or type(past).update is not Cache.update or past.offloading:
        return "an offloaded cache" if getattr(past, "offloading", False) else type(past).__name__
    for index, (is_sparse, window) in kinds.items():
        layer = past.layers[index] if index < len(past.layers) else None
        kind = past.layer_class_to_replicate if layer is None else type(layer)
        if kind is DynamicSlidingWindowLayer and getattr(layer, "sliding_window", 0) == window:
            continue
        dense = (DynamicLayer, GrowingLayer, StaticLayer, QuantisedStaticLayer)
        if kind not in ((indexer_keys.StockLayer, GrowingSparseLayer) if is_sparse else dense):
            return f"a cache of {kind.__name__}" if kind else f"a cache without layer {index}"
    return None


def check_usable(past: Any, kinds: Kinds) -> None:
    if (problem := why_unusable(past, kinds)) is not None:
        is_plain = all(kind == (False, None) for kind in kinds.values())
        advice = " or a StaticCache" if is_plain else "(config=model.config)"
        raise UnsupportedError(f"latenta: {problem} is not supported; use a DynamicCache{advice}")


def _check_contents(layer: Any, batch: int, shape: RowShape) -> None:
    dtype, widths = shape.dtype, shape.widths
    if (layout := getattr(layer, "layout", None)) is not None:
        if (layout.dtype, layout.latent_dim, layout.rope_dim) != (dtype, *widths):
            raise ValueError(
                f"latenta: the cache must be for {dtype} of widths {widths}, got {layout}"
            )
        dtype, widths = torch.uint8, (layout.size, 0)
    for name, width in zip(("keys", "values"), widths, strict=True):
        held = getattr(layer, name)
        expected = (batch, 1, layer.keys.shape[2], width)
        if held.shape != expected or held.dtype != dtype:
            raise ValueError(
                f"latenta: the cache's {name} must be {dtype} of shape {list(expected)}, "
                f"got {held.dtype} of shape {list(held.shape)}"
            )


def _static_rows(
    layers: list[Any], index: int, length: int, new: int, layout: EntryLayout | None
) -> Rows:
    layer = layers[index]
    if length + new > (capacity := layer.keys.shape[2]):
        raise ValueError(
            f"latenta: the StaticCache must have room for {length + new} tokens, got {capacity}"
        )
    if layout is not None and getattr(layer, "layout", None) is None:
        layer = layers[index] = QuantisedStaticLayer(layer, layout, length)
    rows = rows_of(layer.keys, layer.values, length, getattr(layer, "layout", None))
    return rows._replace(commit=lambda: layer.cumulative_length.add_(new))


offer_in(__name__)
