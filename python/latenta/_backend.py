"""Which calls go to the Triton back end, and their way there."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# The native library refuses any other value that it does not know.
choice = os.environ.get("LATENTA_BACKEND", "")


def goes_to_triton(op: str, on_gpu: bool) -> bool:
    if on_gpu and torch.version.hip and choice in ("", "triton-prefill"):
        return True
    return choice == "triton" or (choice == "triton-prefill" and op == "varlen_attention")


@contextmanager
def chosen(backend: str) -> Iterator[None]:
    """For benchmarks and tests, which compare back ends in one process."""
    global choice
    before, choice = choice, backend
    try:
        yield
    finally:
        choice = before


@cache
def triton_backend() -> ModuleType:
    if find_spec("triton") is None:
        raise ImportError("latenta's Triton back end needs the package triton, 3.6 or later")
    return import_module("latenta.triton_backend")


def _bytes_at(tensors: Sequence[Tensor], address: int, size: int) -> Tensor:
    storages = (tensor.untyped_storage() for tensor in tensors)
    storage = next(x for x in storages if 0 <= address - x.data_ptr() < x.nbytes())
    view = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return view.set_(storage, address - storage.data_ptr(), (size,), (1,)).cpu()


def run_in_triton(
    op: str, native: Callable[..., None], args: Sequence[Any], tensors: Sequence[Tensor]
) -> None:
    """The native library checks the arguments, and runs nothing."""
    backend, on_gpu = triton_backend(), tensors[0].is_cuda
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()
    native((None if capturing else partial(_bytes_at, tensors),), *args)
    if not (on_gpu or backend.launch.INTERPRETED):
        raise ValueError(
            f"{op}: the tensors must be on a GPU, since LATENTA_BACKEND is {choice} and "
            f"TRITON_INTERPRET is not 1, got {tensors[0].device}"
        )
    with torch.autocast(tensors[0].device.type, enabled=False):
        backend.OPERATORS[op](*args)
