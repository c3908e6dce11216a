"""Uses transformers' own caches in place, as latenta caches with pages of one token.

An MLA layer there keeps the latent as `keys` [B, 1, S, C] and the rope key as `values`
[B, 1, S, R]. Both stay exactly what the stock model would hold, so a cache may cross `enable` and
`disable` in either direction. A quantised layer keeps whole entries of bytes as `keys`, and no
`values`; it becomes a plain one if the stock model updates it.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from latenta._core.errors import UnsupportedError
from latenta.cache.entries import EntryLayout
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.compressed_caches import Stream, restorer_of
from latenta.ops.cache import write_cache


class RowShape(NamedTuple):
    """What a layer caches for each token."""

    latent: int
    rope: int
    index_key: int | None  # None without an indexer
    is_sparse: bool
    dtype: torch.dtype
    stored: torch.dtype | None  # Of a quantised latent
    window: int | None = None

    @property
    def widths(self) -> tuple[int, int]:
        return self.latent, self.rope

    @property
    def layout(self) -> EntryLayout | None:
        if self.stored is None:
            return None
        return EntryLayout.of("latenta", self.stored, self.latent, None, self.dtype, self.rope)


class Rows(NamedTuple):
    """One layer's cache with room for a step: column j of batch row b is slot b * capacity + j."""

    cache: LatentCache
    capacity: int
    past: int  # Columns in use before the step
    kept: bool  # Whether the cache outlives the step
    commit: Callable[[], object] = lambda: None  # Makes the step's tokens part of the cache
    undo: Callable[[], object] = lambda: None  # Leaves the cache as it was before the step
    key_cache: LatentCache | None = None  # Of an indexer, with as many slots
    forgotten: int = 0  # Columns before the first, which a sliding layer no longer has
    pooled: Stream | None = None  # In the place of `key_cache`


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


def open_heads(
    past: Any, index: int, k: Tensor, v: Tensor
) -> tuple[Any, Callable[[], object], dict[str, Tensor]] | None:
    """Room for plain keys and values [B, S, heads, D], in a cache that can grow in place.

    Returns its layer, the commit, and the arguments with which `mrope` fills that room.
    """
    if why_unusable(past, {index: (False, None)}) is not None:
        return None
    while len(past.layers) <= index:
        past.layers.append(past.layer_class_to_replicate())
    layer, (batch, new, heads, _) = past.layers[index], k.shape
    if isinstance(layer, StaticLayer):
        return None
    if not layer.is_initialized:
        layer.lazy_initialization(k[:, :0].transpose(1, 2), v[:, :0].transpose(1, 2))
    if layer.get_seq_length() and (layer.keys.shape[:2], layer.keys.dtype) != (
        (batch, heads),
        k.dtype,
    ):
        return None
    if type(layer) is DynamicLayer:
        layer = past.layers[index] = GrowingLayer(layer)
    rows = layer.open(k, (k.shape[3], v.shape[3]), None, heads)
    slots = torch.arange(rows.past, rows.past + new)
    if batch > 1:
        slots = (slots + torch.arange(batch)[:, None] * rows.capacity).flatten()
    k_cache, v_cache = layer.by_token
    writes = {"k_cache": k_cache, "slots": slots, "v": v.flatten(0, 1), "v_cache": v_cache}
    return layer, rows.commit, writes


def sparse_layer(past: Any, index: int) -> "GrowingSparseLayer":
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
    stream, restore = Stream(layer, "indexer", hidden, counts, form), restorer_of(layer)

    def commit() -> None:
        rows.commit()
        stream.commit()

    def undo() -> None:
        restore()
        rows.undo()

    return rows._replace(commit=commit, undo=undo, pooled=stream)


def _sliding_rows(layer: Any, hidden: Tensor, shape: RowShape) -> Rows:
    """A window is short, so a step works on a copy of it with room for the new tokens."""
    (batch, new), length = hidden.shape[:2], layer.get_seq_length()
    held = min(length, layer.sliding_window - 1)
    packed = hidden.new_empty(batch, 1, held + new, sum(shape.widths))
    parts = packed.split(list(shape.widths), 3)
    for part, kept in zip(parts, (layer.keys, layer.values), strict=True) if held else ():
        part[:, :, :held] = kept[:, :, -held:]
    cache = _cache_of(packed.view(-1, 1, packed.shape[3]), None, shape.latent)
    commit = partial(layer.update, *(part[:, :, held:] for part in parts))
    return Rows(cache, held + new, held, True, commit, restorer_of(layer), forgotten=length - held)


def passing_rows(hidden: Tensor, shape: RowShape) -> Rows:
    """For a step without a cache."""
    batch, new = hidden.shape[:2]
    packed = _new_rows(hidden, (batch * new, 1), shape.layout, sum(shape.widths))
    keys = None
    if shape.index_key is not None:
        keys = indexer_keys.key_cache_of(hidden.new_empty(batch, new, shape.index_key))
    return Rows(_cache_of(packed, shape.layout, shape.latent), new, 0, False, key_cache=keys)


def rows_of(keys: Tensor, values: Tensor, past: int, layout: EntryLayout | None = None) -> Rows:
    """Of dense tensors [B, 1, capacity, width]."""
    batch, _, capacity, _ = keys.shape
    latent, rope = (part.view(batch * capacity, 1, part.shape[3]) for part in (keys, values))
    cache = LatentCache(latent, rope) if layout is None else _cache_of(latent, layout, 0)
    return Rows(cache, capacity, past, True)


def _new_rows(
    like: Tensor, shape: tuple[int, ...], layout: EntryLayout | None, width: int
) -> Tensor:
    if layout is None:
        return like.new_empty(*shape, width)
    return like.new_zeros(*shape, layout.size, dtype=torch.uint8)  # Writes leave its gaps alone.


def _cache_of(packed: Tensor, layout: EntryLayout | None, latent_dim: int) -> LatentCache:
    if layout is None:
        return LatentCache.from_packed(packed, latent_dim=latent_dim)
    return LatentCache.from_entries(packed, layout)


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
    before = layer = layers[index]
    if length + new > (capacity := layer.keys.shape[2]):
        raise ValueError(
            f"latenta: the StaticCache must have room for {length + new} tokens, got {capacity}"
        )
    if layout is not None and getattr(layer, "layout", None) is None:
        layer = layers[index] = QuantisedStaticLayer(layer, layout, length)
    if length == 0:  # An empty layer is as good as another, so the plain one may be freed.
        before = layer

    def undo() -> None:
        layers[index] = before
        before.cumulative_length.fill_(length)

    rows = rows_of(layer.keys, layer.values, length, getattr(layer, "layout", None))
    return rows._replace(commit=lambda: layer.cumulative_length.add_(new), undo=undo)


def _quantise(keys: Tensor, values: Tensor, cache: LatentCache, capacity: int) -> None:
    columns = torch.arange(keys.shape[2], device=keys.device)
    for row, parts in enumerate(zip(keys, values, strict=True)):
        latent, rope = (part[0].detach().contiguous() for part in parts)
        write_cache(latent, rope, cache, row * capacity + columns)


def _dequantised(entries: Tensor, layout: EntryLayout) -> tuple[Tensor, Tensor]:
    latent, rope, scale = layout.views(entries)
    groups = latent.float().unflatten(3, (layout.groups, -1)) * scale[..., None]
    return groups.flatten(3).to(layout.dtype), rope.contiguous()


class QuantisedStaticLayer(StaticLayer):
    keys: Any
    values: Any

    def __init__(self, plain: StaticLayer, layout: EntryLayout, length: int) -> None:
        vars(self).update(vars(plain))
        self.layout: EntryLayout | None = layout
        filled = self.keys[:, :, :length], self.values[:, :, :length]
        self.keys = _new_rows(self.keys, self.keys.shape[:3], layout, 0)
        self.values = self.keys.new_empty(*self.keys.shape[:3], 0)
        rows = rows_of(self.keys, self.values, length, layout)
        _quantise(*filled, rows.cache, rows.capacity)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        """Only the stock model calls this, and it needs plain values."""
        if self.layout is not None:
            (self.keys, self.values), self.layout = _dequantised(self.keys, self.layout), None
        return super().update(*args, **kwargs)


class GrowingLayer(DynamicLayer):
    """A DynamicLayer whose tensors are the front of a larger buffer, so that it grows in place."""

    keys: Any
    values: Any
    stock: Any = DynamicLayer

    def __init__(self, layer: DynamicLayer | None = None) -> None:
        vars(self).update(vars(layer or self.stock()))
        self.layout: EntryLayout | None = None  # Of `keys`, if they are quantised entries
        self._packed: Tensor | None = None  # [B, heads, capacity, C + R or an entry]
        self._cache: LatentCache | None = None
        self._views_given: list[weakref.ref[Tensor]] = []  # Views of it that may still be in use

    def open(
        self, hidden: Tensor, widths: tuple[int, int], layout: EntryLayout | None, heads: int = 1
    ) -> Rows:
        """Plain contents are quantised for a `layout`. Quantised ones keep their own."""
        length = self.get_seq_length()
        total = length + hidden.shape[1]
        converts = length > 0 and self.layout is None and layout is not None
        plain = (self.keys, self.values) if converts else None
        if length == 0 or converts:
            self.layout, self._packed = layout, None
        if not self._can_grow(length, total):
            cache = self._allocate(hidden, (len(hidden), heads), total, *widths)
            if converts:
                _quantise(self.keys, self.values, cache, cache.pages // len(hidden))
                self._show(length)
            elif length > 0:
                for target, source in zip(
                    self._views(length), (self.keys, self.values), strict=True
                ):
                    target.copy_(source)
        assert self._packed is not None
        assert self._cache is not None
        commit, undo = partial(self._show, total), partial(self._undo, length, plain)
        return Rows(self._cache, self._packed.shape[2], length, True, commit, undo)

    @property
    def by_token(self) -> tuple[Tensor, ...]:
        """All room for keys and for values, as [B, capacity, heads, width]."""
        assert self._packed is not None
        assert self._cache is not None
        return self._packed.transpose(1, 2).tensor_split([self._cache.latent_dim], 3)

    def _undo(self, length: int, plain: tuple[Tensor, Tensor] | None) -> None:
        if length == 0:
            self.reset()
        elif plain is None:
            self._show(length)
        else:
            self.layout = self._packed = self._cache = None
            self.keys, self.values = plain

    def update(self, *args: Any, **kwargs: Any) -> Any:
        """Only the stock model calls this, and it needs plain values."""
        if self.layout is not None and self.get_seq_length() > 0:
            self.keys, self.values = _dequantised(self.keys, self.layout)
        elif self.layout is not None:
            self.reset()
        self.layout = self._packed = self._cache = None
        return super().update(*args, **kwargs)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        """Beam search copies once, as it does without latenta, and lands in a buffer with room."""
        length, keys, values = self.get_seq_length(), self.keys, self.values
        if length == 0:
            return
        self._allocate(keys, (len(beam_idx), keys.shape[1]), length, keys.shape[3], values.shape[3])
        for target, source in zip(self._views(length), (keys, values), strict=True):
            for row, beam in enumerate(beam_idx.tolist()):
                target[row] = source[beam].detach()
        self._show(length)

    def reset(self) -> None:
        self.layout = self._packed = self._cache = None
        self.is_initialized = False
        super().reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of plain contents is transformers' own, and needs no latenta."""
        state = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in vars(self).items()
            if name not in ("_packed", "_cache", "_views_given", "_key_buffer")
        }
        if self.layout is not None:
            return type(self), (), state
        del state["layout"]
        return self.stock, (), state

    def _can_grow(self, length: int, total: int) -> bool:
        if self._packed is None or length == 0 or total > self._packed.shape[2]:
            return False
        # Someone may have put other tensors in their place; a crop only shortens them.
        for held, ours in zip((self.keys, self.values), self._views(length), strict=True):
            if not held.is_set_to(ours):
                return False
        # A tensor taken from before a crop must not change under whoever still holds it.
        self._views_given = [view for view in self._views_given if view() is not None]
        return all(
            view is None or view.shape[2] <= length for view in (r() for r in self._views_given)
        )

    def _allocate(
        self, like: Tensor, rows: tuple[int, int], total: int, latent: int, rope: int
    ) -> LatentCache:
        # Growing by an eighth makes copying a constant cost a token, however long the context.
        capacity = total + max(total // 8, 256)
        self._packed = _new_rows(like, (*rows, capacity), self.layout, latent + rope)
        self._packed[:, :, total:] = 0  # torch.save(keys) writes the whole buffer
        self._cache = _cache_of(self._packed.flatten(0, 2)[:, None], self.layout, latent)
        self._views_given = []
        return self._cache

    def _views(self, length: int) -> tuple[Tensor, Tensor]:
        assert self._packed is not None
        assert self._cache is not None
        front = self._packed[:, :, :length]
        latent = self._cache.latent_dim if self.layout is None else self.layout.size
        return front[..., :latent], front[..., latent:]

    def _show(self, length: int) -> None:
        self.keys, self.values = self._views(length)
        self._views_given += [weakref.ref(self.keys), weakref.ref(self.values)]


class GrowingSparseLayer(GrowingLayer, indexer_keys.StockLayer):  # type: ignore[misc]
    """Its indexer keys grow in place too."""

    stock = indexer_keys.StockLayer
    _key_buffer: Tensor | None = None

    def with_keys(self, rows: Rows, hidden: Tensor, width: int) -> Rows:
        shape, total = (len(hidden), rows.capacity, width), rows.past + hidden.shape[1]
        buffer = self._key_buffer = indexer_keys.with_room(
            self, self._key_buffer, rows.past, shape, hidden
        )

        def commit() -> None:
            rows.commit()
            indexer_keys.hold_keys(self, buffer[:, :total])

        def undo() -> None:
            indexer_keys.hold_keys(self, buffer[:, : rows.past])
            rows.undo()

        return rows._replace(commit=commit, undo=undo, key_cache=indexer_keys.key_cache_of(buffer))

    def _allocate(
        self, like: Tensor, rows: tuple[int, int], total: int, latent: int, rope: int
    ) -> LatentCache:
        self._key_buffer = None  # Whoever still holds the old latents may hold the old keys.
        return super()._allocate(like, rows, total, latent, rope)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        if (keys := indexer_keys.held_keys(self)) is not None and keys.numel():
            indexer_keys.hold_keys(self, keys[beam_idx.to(keys.device)])
        for name, tail in (tails := vars(self).get("compression_tails", {})).items():
            tails[name] = tail[beam_idx.to(tail.device)]

    def crop(self, tokens_to_remove: int) -> None:
        """Where the latents are another layer's, the stock layer would drop all of its keys."""
        if self.is_initialized or (keys := indexer_keys.held_keys(self)) is None:
            super().crop(tokens_to_remove)
        elif tokens_to_remove:
            indexer_keys.hold_keys(self, keys[:, :tokens_to_remove])


# As pickles of version 0.1.0 name them
RoomyLayer, RoomySparseLayer = GrowingLayer, GrowingSparseLayer
