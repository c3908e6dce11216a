"""Layers of transformers' caches that grow in place, or hold 8 bits.

A quantised layer keeps whole entries of bytes as `keys`, and no `values`; it becomes a plain one if
the stock model updates it.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticLayer

from latenta.cache.entries import EntryLayout
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.rows import Rows, cache_of, new_rows, rows_of
from latenta.ops.cache import write_cache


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
        self.keys = new_rows(self.keys, self.keys.shape[:3], layout, 0)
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
        self._parts: tuple[Tensor, ...] | None = None  # Views of it: by head, and then by token
        self._views_given: list[weakref.ref[Tensor]] = []  # Views of it that may still be in use

    def open(
        self, hidden: Tensor, widths: tuple[int, int], layout: EntryLayout | None, heads: int = 1
    ) -> Rows:
        """Plain contents are quantised for a `layout`. Quantised ones keep their own."""
        length = self.get_seq_length()
        total = length + hidden.shape[1]
        converts = length > 0 and self.layout is None and layout is not None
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
        return Rows(self._cache, self._packed.shape[2], length, True, partial(self._show, total))

    @property
    def by_token(self) -> tuple[Tensor, ...]:
        """All space for keys and for values, as [B, capacity, heads, width]."""
        assert self._parts is not None
        return self._parts[2:]

    def drop_buffer(self) -> None:
        """After an interruption in `open`, only `keys` and `values` can be trusted."""
        self._packed = self._cache = self._parts = None
        if self.keys.dtype != torch.uint8:
            self.layout = None

    def update(self, *args: Any, **kwargs: Any) -> Any:
        """Only the stock model calls this, and it needs plain values."""
        if self.layout is not None and self.get_seq_length() > 0:
            self.keys, self.values = _dequantised(self.keys, self.layout)
        elif self.layout is not None:
            self.reset()
        self.layout = self._packed = self._cache = self._parts = None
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
        self.layout = self._packed = self._cache = self._parts = None
        self.is_initialized = False
        super().reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of plain contents is transformers' own, and needs no latenta."""
        state = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in vars(self).items()
            if name not in ("_packed", "_cache", "_parts", "_views_given", "_key_buffer")
        }
        if self.layout is not None:
            return type(self), (), state
        del state["layout"]
        return self.stock, (), state

    def _can_grow(self, length: int, total: int) -> bool:
        if self._packed is None or length == 0 or total > self._packed.shape[2]:
            return False
        # Someone may have put other tensors in their place; a crop only shortens them.
        assert self._parts is not None
        for held, ours in ((self.keys, self._parts[0]), (self.values, self._parts[1])):
            batch, heads, _, width = ours.shape
            is_front = held.data_ptr() == ours.data_ptr() and held.stride() == ours.stride()
            if not is_front or held.shape != (batch, heads, length, width):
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
        self._packed = new_rows(like, (*rows, capacity), self.layout, latent + rope)
        self._packed[:, :, total:] = 0  # torch.save(keys) writes the whole buffer
        self._cache = cache_of(self._packed.flatten(0, 2)[:, None], self.layout, latent)
        split = self._cache.latent_dim if self.layout is None else self.layout.size
        parts = self._packed[..., :split], self._packed[..., split:]
        self._parts = *parts, *(x.transpose(1, 2) for x in parts)
        self._views_given = []
        return self._cache

    def _views(self, length: int) -> tuple[Tensor, Tensor]:
        assert self._parts is not None
        return self._parts[0].narrow(2, 0, length), self._parts[1].narrow(2, 0, length)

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

        return rows._replace(commit=commit, key_cache=indexer_keys.key_cache_of(buffer))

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
