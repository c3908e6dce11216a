"""Keeps copies in step with the tensors that they were made from."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from latenta._core.library import extension

_RECIPE = "_latenta_recipe"


def version_of(tensor: Tensor) -> Hashable:
    """Changes when a tensor is replaced, or written in a way that PyTorch counts."""
    return tensor.data_ptr(), None if tensor.is_inference() else tensor._version


def fingerprint(tensor: Tensor) -> Hashable:
    """PyTorch counts no write through `.data` or to an inference tensor, so this adds a sample.

    On a GPU it does not, as reading values would wait for the device.
    """
    if not tensor.is_cpu:
        return version_of(tensor)
    return version_of(tensor), extension.sample_of(
        tensor.detach() if tensor.requires_grad else tensor
    )


class _Recipe:
    def __init__(self, make: Callable[..., Tensor], sources: tuple[Tensor, ...]) -> None:
        self.make, self.sources = make, sources
        self.made_from = self.state()

    def state(self) -> list[Hashable]:
        return [fingerprint(source) for source in self.sources]


def derived(make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`make(*sources)`, which `refresh` keeps true unless it is a view anyway."""
    result = make(*sources)
    if all(result.data_ptr() != source.data_ptr() for source in sources):
        result = result.contiguous()
        setattr(result, _RECIPE, _Recipe(make, sources))
    return result


def is_derived(tensor: Any) -> bool:
    return hasattr(tensor, _RECIPE)


def refresh(*tensors: Any) -> None:
    """Makes each derived tensor again, in place, if its sources have changed."""
    if torch.compiler.is_compiling():
        return
    for tensor in filter(is_derived, tensors):
        recipe: _Recipe = getattr(tensor, _RECIPE)
        if (state := recipe.state()) != recipe.made_from:
            with torch.inference_mode():  # The one mode in which any tensor may be written
                tensor.copy_(recipe.make(*recipe.sources))
            recipe.made_from = state
