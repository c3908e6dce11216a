"""Lets a layer follow the module that its weights were read from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from latenta._core.staleness import fingerprint


class Source:
    """A module, and the function that reads its weights. It does not keep the module alive."""

    def __init__(self, module: Any, read: Callable[[Any], Any], is_converted: bool = False) -> None:
        self._module, self._read, self._is_converted = weakref.ref(module), read, is_converted
        # Each converted matrix, with its original, whose address must not be given to another.
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def attach(self, weights: Any) -> Any:
        object.__setattr__(weights, "source", self)
        return weights

    def converted(self) -> Source | None:
        """For a layer that the caller has converted, and which may therefore keep copies."""
        return None if (module := self._module()) is None else Source(module, self._read, True)

    def current(self, old: Any, may_copy: bool) -> Any:
        """What the module holds now, in the dtype and on the device of `old`."""
        if (module := self._module()) is None:
            return old
        new, dtype, device = self._read(module), old.dtype, old.q_up.weight.device
        if new.q_up.weight.is_meta:
            return old

        def convert(x: Tensor) -> Tensor:
            return x.to(device, dtype if x.is_floating_point() and x.itemsize > 1 else None)

        is_compiling = torch.compiler.is_compiling()
        if (new.dtype, new.q_up.weight.device) == (dtype, device):
            if not is_compiling:
                self._copies = {}
        elif not (may_copy or self._is_converted):
            new = new.map(convert)
        elif is_compiling:  # A graph cannot tell whether a copy is still good.
            return old
        else:
            new = self._with_copies(new, convert)
        return new if is_compiling else self.attach(new)

    def _with_copies(self, weights: Any, convert: Callable[[Tensor], Tensor]) -> Any:
        """Converts a matrix only if it has changed. Vectors are small, and converted each time."""
        copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

        def copied(x: Tensor) -> Tensor:
            if x.dim() < 2 or not x.numel():
                return convert(x)
            key = fingerprint(x)
            copies[key] = self._copies.get(key) or (convert(x), x)
            return copies[key][0]

        weights, self._copies = weights.map(copied), copies
        return weights

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Source | None:
        """The module's copy lives on only if whatever holds the module is copied too."""
        if (module := self._module()) is None:
            return None
        return Source(deepcopy(module, memo), self._read, self._is_converted)
