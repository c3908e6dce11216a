"""What a back end is."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor


class Backend(Protocol):
    name: str

    def takes_device(self, kind: str) -> bool:
        """`kind` is what `kind_of` gives."""

    def takes_operator(self, op: str) -> bool: ...

    def run(self, op: str, call: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        """`call` has the members of the operator's C++ struct, and `tensors` all its tensors."""


def kind_of(device: torch.device) -> str:
    """PyTorch calls AMD's GPUs cuda too."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type


# What is wrong with each kernel that has failed its check in this process.
rejected: dict[str, object] = {}


def reject(op: str, problem: str) -> None:
    """Warns, unless this or another thread has already done so."""
    own = object()
    if rejected.setdefault(problem, own) is own:
        warnings.warn(f"{op}: {problem}, so such calls run on the next back end", stacklevel=1)


# Told the name of each kernel that has been launched, by every back end.
on_launch: Callable[[str], None] | None = None


@contextmanager
def watching(listener: Callable[[str], None]) -> Iterator[None]:
    global on_launch
    before, on_launch = on_launch, listener
    try:
        yield
    finally:
        on_launch = before
