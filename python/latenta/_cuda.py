"""What PyTorch lends to a call on a GPU: memory, the current stream, and its cuBLAS."""

import ctypes
import os
from functools import cache, partial
from typing import Any, Protocol

import torch

from latenta import _native
from latenta._arguments import allow


class Flag(Protocol):
    def check(self) -> None: ...


# By device and stream; one for all streams has None. They are never dropped, since a captured graph
# may point to them.
error_flags: dict[tuple[int, int | None], Flag] = {}


def _allocate(index: int, size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", index))


def _current_stream(index: int) -> int:
    # torch.cuda.current_stream would build a Python object at each call.
    return torch._C._cuda_getCurrentRawStream(index)


@cache
def _cublas_library() -> int:
    """The copy that PyTorch has loaded; 0 if it has none."""
    major = str(torch.version.cuda).partition(".")[0]
    try:
        return ctypes.CDLL(f"libcublas.so.{major}", mode=os.RTLD_NOLOAD)._handle
    except OSError:
        return 0


def _cublas(index: int) -> tuple[int, int]:
    with torch.cuda.device(index):
        handle: int = torch.cuda.current_blas_handle()
    return (handle, _cublas_library()) if _cublas_library() else (0, 0)


def lend(index: int) -> tuple[Any, ...]:
    stream = _current_stream(index)
    flag = error_flags.get((index, stream))
    if flag is None:
        flag = error_flags.setdefault((index, stream), _native.ErrorFlag(index))
    return partial(_allocate, index), 1, (stream, flag, partial(_cublas, index))


def check_indices(stream: torch.cuda.Stream | None = None) -> None:
    """Waits for the GPU, and raises ValueError for a bad index met since the last check.

    With `stream`, only that is waited for and checked. A graph reports to the stream on which it
    was captured. On the CPU there is nothing to check: a bad index raises at its call.
    """
    allow("check_indices", torch.cuda.Stream, stream=stream)
    flags = dict(error_flags)
    if stream is None:
        for index in {index for index, _ in flags if index >= 0}:
            torch.cuda.synchronize(index)
    else:
        stream.synchronize()
    for (index, own), flag in flags.items():
        if stream is None or (index == stream.device_index and own in (None, stream.cuda_stream)):
            flag.check()
