"""Checks for calls that have another library's signature, and so its names in their errors."""

from collections.abc import Collection
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import require
from latenta._core.errors import UnsupportedError


def shape_of(op: str, name: str, tensor: Any, axes: str, *sizes: int | None) -> torch.Size:
    """`axes` are letters with commas between them; `sizes` are those of the first, or None."""
    if not isinstance(tensor, Tensor):
        require(op, Tensor, **{name: tensor})
    shape: torch.Size = tensor.shape
    fits = len(shape) == axes.count(",") + 1
    for size, found in zip(sizes, shape, strict=False):
        fits = fits and (size is None or size == found)
    if not fits:
        named = zip_longest(axes.split(", "), sizes)
        expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in named)
        raise ValueError(f"{op}: {name} must have shape [{expected}], got {list(shape)}")
    return shape


def require_dtype(op: str, dtype: torch.dtype, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype != dtype:
            raise TypeError(f"{op}: {name} must be {dtype}, got {tensor.dtype}")


def require_choice(op: str, name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{op}: {name} must be one of {tuple(choices)}, got {value!r}")


def refuse_given(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{op}: {name} is not supported, so it must be None")
