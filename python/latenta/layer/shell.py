"""What both layers do with their weights: follow, prepare, convert and store them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from latenta.weights.prepared import PreparedWeights, Weights


class Shell(torch.nn.Module, Generic[Weights]):
    """Its weights are views of tensors that another owner saves, and not parameters."""

    weights: Weights
    prepared: PreparedWeights[Weights] | None = None

    def _current_weights(self) -> Weights:
        """Those that a step reads: what the module holds now, or a prepared copy of that."""
        weights = self.weights
        if weights.source is not None:
            weights = weights.source.current(weights, self._keeps_copies())
        if torch.compiler.is_compiling():  # A graph cannot tell whether a copy is still good.
            return weights
        if weights is not self.weights:
            self.weights = weights
        return weights if self.prepared is None else self.prepared.follow(weights)

    def _keeps_copies(self) -> bool:
        return self.prepared is not None

    def _prepare(self, is_released: bool = False) -> None:
        self.prepared = PreparedWeights(self.weights)
        if is_released:
            self.weights = self.prepared.release()

    def __getstate__(self) -> dict[str, Any]:
        """The prepared copy is made again: torch.save refuses its views in several dtypes."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if (weights := self.weights).source is not None:
            weights = weights.source.current(weights, self._keeps_copies())
        if self.prepared is None:
            return state | {"weights": weights}
        if self.prepared.original is None:
            return state | {"weights": weights.map(Tensor.clone), "prepared": "released"}
        return state | {"weights": weights, "prepared": "following"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"prepared": None})  # type: ignore[no-untyped-call]
        if how := state.get("prepared"):
            self._prepare(how == "released")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Shell[Weights]:
        source, self.weights = self.weights.source, self.weights.map(fn)
        if source is not None and (source := source.converted()) is not None:
            source.attach(self.weights)
        if self.prepared is not None:
            self._prepare(self.prepared.original is None)
        return self
