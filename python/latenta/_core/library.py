"""The namespace `torch.ops.latenta`, and the native module behind most of it."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from latenta import _native as extension
else:  # After PyTorch, so that the kernels find its OpenMP runtime and share its threads.
    extension = import_module("latenta._native")

__all__ = ["extension", "library", "register_in_python"]

library = torch.library.Library("latenta", "DEF")


def register_in_python(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Defines an operator that has no native function; `fake` allocates its result."""
    library.define(name + schema, tags=tags)
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=library)
    op: Callable[..., Any] = getattr(torch.ops.latenta, name).default
    return op
