"""What both layers do around a step: autocast, gradients, and keeping their weights current."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from latenta._core.arguments import require, shape_of
from latenta._core.autocast import under_autocast
from latenta._core.gradients import fail_in_backward
from latenta.cache.paged import LatentCache
from latenta.layer.options import Options
from latenta.weights.prepared import PreparedWeights, Weights


def check_hidden(op: str, hidden: Tensor, tokens: int | None, width: int) -> None:
    if type(hidden) is not Tensor or tokens is None or hidden.shape != (tokens, width):
        shape_of(op, "hidden", hidden, "T, width", tokens, width)


class Shell(torch.nn.Module, Generic[Weights]):
    """Its weights are views of tensors that another owner saves, and not parameters."""

    _op: str  # The layer's name in errors
    _step: Callable[..., Tensor]  # It takes the current weights, and the arguments of `forward`.
    weights: Weights
    prepared: PreparedWeights[Weights] | None = None

    def __init__(self, kind: type, weights: Weights, options: Options, prepare: bool) -> None:
        super().__init__()
        require(self._op, kind, weights=weights)
        require(self._op, bool, **options.switches, prepare=prepare)
        self.weights, self.options = weights, options
        if prepare:
            self._prepare()

    def _run(self, hidden: Tensor, cache: Any, step: tuple[Any, ...]) -> Tensor:
        """Under autocast, the step computes in the dtype of `cache`. It checks the types itself."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                out = self._run(hidden, cache, step)
            return fail_in_backward(out, [hidden])
        weights = self.weights
        if weights.source is not None or self._keeps_copies():
            weights = self._current_weights()
        if isinstance(hidden, Tensor) and under_autocast(hidden) and isinstance(cache, LatentCache):
            return self._step(weights, hidden.to(cache.dtype), *step).to(hidden.dtype)
        return self._step(weights, hidden, *step)

    def release_weights(self) -> None:
        """Keeps only the prepared copy, so that the matrices it was made from can be freed."""
        if self.prepared is None:
            raise ValueError(f"{self._op}: release_weights needs a layer with prepare=True")
        self._current_weights()
        self.weights = self.prepared.release()

    def extra_repr(self) -> str:
        cost = "" if self.prepared is None else f", prepared={self.prepared.nbytes / 2**20:.1f} MiB"
        return f"{self.weights!r}{cost}"

    def _current_weights(self) -> Weights:
        """Returns what the module holds now, or a prepared copy of that."""
        weights = self.weights
        if weights.source is not None:
            weights = weights.source.current(weights, self._keeps_copies())
        if torch.compiler.is_compiling():  # A graph cannot tell whether a copy is still good.
            return weights
        if weights is not self.weights:
            self.weights = weights
        return weights if self.prepared is None else self.prepared.follow(weights)

    def _keeps_copies(self) -> bool:
        return self.prepared is not None or self.options.fp8_heads is not None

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
