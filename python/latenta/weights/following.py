"""Lets a layer follow the module that its weights were read from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.staleness import fingerprint


class Reading(NamedTuple):
    """What a module holds at one moment. Its weights follow from `tensors` and `settings` alone."""

    tensors: Mapping[str, Tensor]
    settings: Any
    assemble: Callable[[Any, Any], Any]

    def weights(self) -> Any:
        return self.assemble(self.tensors, self.settings)

    def state(self) -> object:
        """While this stays equal, views from an earlier reading are views of these tensors.

        It holds no values, as a view follows those. The views keep their addresses from reuse.
        """
        tensors = self.tensors.items()
        return self.settings, [
            (name, id(x), x.data_ptr(), x.shape, x.stride(), x.dtype) for name, x in tensors
        ]


class Source:
    """The module that some weights were read from. It does not keep the module alive."""

    def __init__(
        self, module: Any, read: Callable[[Any], Reading], is_converted: bool = False
    ) -> None:
        self._module, self._read, self._is_converted = weakref.ref(module), read, is_converted
        self._state: object = None  # It is set if the weights are views of the module's tensors.
        # Each converted matrix is kept with its original, whose address must not be reused.
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

    @classmethod
    def weights_of(cls, module: Any, read: Callable[[Any], Reading]) -> Any:
        source, reading = cls(module, read), read(module)
        source._state = reading.state()
        return source.attach(reading.weights())

    def attach(self, weights: Any) -> Any:
        object.__setattr__(weights, "source", self)
        return weights

    def converted(self) -> Source | None:
        """For a layer that the caller has converted, and which may therefore keep copies."""
        return None if (module := self._module()) is None else Source(module, self._read, True)

    def current(self, old: Any, may_copy: bool) -> Any:
        """Returns what the module holds now, in the dtype and on the device of `old`."""
        if (module := self._module()) is None:
            return old
        reading, is_compiling = self._read(module), torch.compiler.is_compiling()
        if not is_compiling and (state := reading.state()) == self._state:
            return old
        new, dtype, device = reading.weights(), old.dtype, old.q_up.weight.device
        if new.q_up.weight.is_meta:
            return old

        def convert(x: Tensor) -> Tensor:
            return x.to(device, dtype if x.is_floating_point() and x.itemsize > 1 else None)

        fits = (new.dtype, new.q_up.weight.device) == (dtype, device)
        may_copy = may_copy or self._is_converted
        if is_compiling:  # A graph cannot tell whether a copy is still good.
            return new if fits else old if may_copy else new.map(convert)
        source = Source(module, self._read, self._is_converted)

        def copied(x: Tensor) -> Tensor:
            """Converts a matrix only if it has changed. Vectors are converted each time."""
            if not may_copy or x.dim() < 2 or not x.numel():
                return convert(x)
            key = fingerprint(x)
            source._copies[key] = self._copies.get(key) or (convert(x), x)
            return source._copies[key][0]

        source._state = state if fits else None
        return source.attach(new if fits else new.map(copied))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Source | None:
        """The module's copy lives on only if whatever holds the module is copied too."""
        if (module := self._module()) is None:
            return None
        return Source(deepcopy(module, memo), self._read, self._is_converted)
