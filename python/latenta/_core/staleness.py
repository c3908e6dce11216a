"""Keeps copies in step with the tensors that they were made from."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latenta._core.internals import is_watched
from latenta._core.library import extension

_RECIPE = "_latenta_recipe"


def fingerprint(tensor: Tensor, places: int = 8) -> Hashable:
    """Usually changes when a tensor does. It is only for copies that the caller asked for.

    PyTorch counts no write through `.data` or to an inference tensor, so on a CPU this includes a
    sample of the values. On a GPU it does not, as reading them would wait for the device.
    The sample has so many `places` along each axis, and at most 3 if there are more than two axes.
    """
    if is_derived(tensor):
        return tuple(map(fingerprint, getattr(tensor, _RECIPE).sources))
    version = None if tensor.is_inference() else tensor._version
    places = places if tensor.dim() <= 2 else min(places, 3)
    sample = extension.sample_of(tensor, places) if tensor.is_cpu else None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version, sample


class _Recipe:
    """How a small tensor is computed from others."""

    def __init__(
        self, make: Callable[..., Tensor], sources: tuple[Tensor, ...], made: Tensor
    ) -> None:
        self.make, self.sources, self.made = make, sources, made

    def apply(self, tensor: Tensor) -> None:
        """A value whose source has not changed stays, so a write to `tensor` itself counts too."""
        made = self.make(*self.sources)
        is_traced = torch.compiler.is_compiling() or is_watched()
        if made.is_cpu and not is_traced and made.equal(self.made):
            return
        tensor.copy_(tensor.where(made == self.made, made))
        self.made.copy_(made)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "made" not in state:  # Versions up to 0.2.0 did not store it.
            self.made = self.make(*self.sources).clone()


def derived(make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`make(*sources)`, such as a float32 scale. Unless it is a view, `refresh` recomputes it."""
    result = make(*sources)
    if torch.compiler.is_compiling():  # A graph computes it at each run.
        return result
    if all(result.data_ptr() != source.data_ptr() for source in sources):
        result = result.contiguous()
        setattr(result, _RECIPE, _Recipe(make, sources, result.clone()))
    return result


def _then(first: Callable[..., Tensor], second: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    return second(first(*sources))


def part_of(tensor: Tensor, axis: int, start: int, size: int) -> Tensor:
    """`tensor.narrow`, which for a derived tensor is derived from the same sources."""
    if not is_derived(tensor):
        return tensor.narrow(axis, start, size)
    recipe: _Recipe = getattr(tensor, _RECIPE)
    narrow = partial(torch.narrow, dim=axis, start=start, length=size)
    return derived(partial(_then, recipe.make, narrow), *recipe.sources)


def is_derived(tensor: Any) -> bool:
    return hasattr(tensor, _RECIPE)


def refresh(*tensors: Any) -> None:
    """Computes each derived tensor again, in place. Graphs record that like any other step."""
    for tensor in tensors:
        if is_derived(tensor):
            # Inference mode is the only one in which any tensor may be written.
            with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode():
                getattr(tensor, _RECIPE).apply(tensor)
