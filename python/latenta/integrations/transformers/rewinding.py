"""Puts one of transformers' caches back as it was before a step, or makes it refuse further use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.cache_layers import (
    GrowingLayer,
    GrowingSparseLayer,
    QuantisedStaticLayer,
)

Rewind = Callable[[], bool]  # Puts a layer back, and says whether it is then as it was

# A step gives these layers new tensors, and writes in place only past what they hold.
_REBINDING = {
    cache_utils.DynamicSlidingWindowLayer,
    getattr(cache_utils, "DynamicSlidingWindowCompressedLayer", GrowingSparseLayer),
    indexer_keys.StockLayer,
    GrowingSparseLayer,
}
# Each model calls one of these before it uses a cache.
_WAYS_IN = ("get_seq_length", "get_mask_sizes", "has_previous_state", "update")

_in_progress: set[int] = set()  # The ids of caches. A model's decoder is guarded too.
_outside_graph: Callable[[Any], Any] = torch.compiler.disable


class CacheStep:
    """One forward pass over a cache. It copies no tensor whose size follows the context."""

    def __init__(self, whole: Any) -> None:
        cache = getattr(whole, "self_attention_cache", whole)
        self._cache, self._layers = cache, list(cache.layers)
        linear = [x for x in self._layers if hasattr(x, "conv_states")]
        self._rewinds = [_rewind_of(layer, cache.offloading) for layer in self._layers]
        # Linear layers overwrite their state, and run in order: the first shows whether any has.
        self._rewinds += [_has_same_state(layer) for layer in linear[:1]]
        if cache is not whole:
            self._rewinds.append(_cross_attention(whole))

    @_outside_graph
    def begin(self) -> None:
        _in_progress.add(id(self._cache))

    @_outside_graph
    def finish(self) -> None:
        _in_progress.discard(id(self._cache))

    @_outside_graph
    def take_back(self) -> None:
        """The cache refuses from the start, in case this is interrupted too."""
        refuse(self._cache)
        self.finish()
        self._cache.layers[:] = self._layers
        with torch.inference_mode():  # The only mode in which any tensor may be written
            are_back = [rewind() for rewind in self._rewinds]
        if all(are_back):
            _allow(self._cache)


@_outside_graph
def step_on(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CacheStep | None:
    """For the cache among a model's arguments, unless an outer model's step covers it."""
    for value in (*kwargs.values(), *args):
        if isinstance(value, Cache):
            cache = getattr(value, "self_attention_cache", value)
            check_finished(cache)
            return None if id(cache) in _in_progress else CacheStep(value)
    return None


def refuse(cache: Any) -> None:
    """The stock model, and a copy or a pickle of the cache, are refused too."""
    vars(cache).update(dict.fromkeys(_WAYS_IN, _unfinished), reset=partial(_reset, cache))


def check_finished(cache: Any) -> None:
    if vars(cache).get("update") is _unfinished:
        _unfinished()


def _unfinished(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "latenta: the cache holds part of a step that did not finish, and some of its layers "
        "cannot take that back; call its reset(), or use a new cache"
    )


def _allow(cache: Any) -> None:
    for name in ("reset", *_WAYS_IN):
        del vars(cache)[name]


def _reset(cache: Any) -> None:
    type(cache).reset(cache)
    _allow(cache)


def _rewind_of(layer: Any, is_offloaded: bool) -> Rewind:
    kind = None if is_offloaded else type(layer)
    if kind in (StaticLayer, QuantisedStaticLayer):
        return _recounted(layer)
    if kind in (DynamicLayer, GrowingLayer) and (length := layer.get_seq_length()):
        return partial(_cropped, layer, length)
    if kind in _REBINDING or kind in (DynamicLayer, GrowingLayer):
        return restorer_of(layer)
    if not hasattr(layer, "get_seq_length") or not hasattr(layer, "keys"):
        return lambda: True
    before = _copy(layer.get_seq_length())
    return lambda: bool(layer.get_seq_length() == before)


def _cross_attention(whole: Any) -> Rewind:
    """A first step stores the encoder's keys, which a retry with another source would read."""
    cross, is_updated = whole.cross_attention_cache, dict(whole.is_updated)
    layers = list(cross.layers)
    rewinds = [_rewind_of(layer, cross.offloading) for layer in layers]

    def rewind() -> bool:
        cross.layers[:], whole.is_updated = layers, is_updated
        are_back = [each() for each in rewinds]
        return all(are_back)

    return rewind


def _recounted(layer: Any) -> Rewind:
    length = _copy(layer.cumulative_length)

    def rewind() -> bool:
        layer.cumulative_length.copy_(length)
        # The stock model multiplies the unused rows by zero, which would not clear a NaN.
        for held in (layer.keys, layer.values) if layer.is_initialized else ():
            columns = torch.arange(held.shape[2], device=held.device)
            held.masked_fill_((columns >= length)[:, None], 0)
        return True

    return rewind


def _cropped(layer: Any, length: int) -> bool:
    with torch.inference_mode(False):
        layer.keys, layer.values = (x[..., :length, :] for x in (layer.keys, layer.values))
    if isinstance(layer, GrowingLayer):
        layer.drop_buffer()
    return True


def restorer_of(layer: Any) -> Rewind:
    state = {name: x.copy() if isinstance(x, dict) else x for name, x in vars(layer).items()}
    for name, records in state.get("compression_history", {}).items():
        state["compression_history"][name] = [*records]

    def rewind() -> bool:
        layer.__dict__ = state
        return True

    return rewind


def _has_same_state(layer: Any) -> Rewind:
    def parts() -> Iterator[Any]:
        for name in ("conv_states", "recurrent_states", "has_previous_state"):
            yield from held.values() if isinstance(held := getattr(layer, name), dict) else [held]
        yield getattr(layer, "cumulative_length_linear", None)

    def is_same(now: Any, before: Any) -> bool:
        are_tensors = isinstance(now, Tensor) and isinstance(before, Tensor)
        return torch.equal(now, before) if are_tensors else now is before

    before = [_copy(x) for x in parts()]
    return lambda: all(map(is_same, parts(), before))


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
