"""The C++ library: its CPU and CUDA kernels, and the checks that serve every back end."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from latenta._core.internals import current_stream
from latenta._core.library import extension
from latenta.backends import interface
from latenta.backends.flags import error_flags

# The function behind each operator. It takes resources and a call.
NATIVE: dict[str, Callable[..., None]] = {op: getattr(extension, op) for op in extension.operators}

CUBLAS_WORKSPACE = 32 << 20  # What NVIDIA advises from Hopper on

_allocate_on_cpu = partial(torch.empty, dtype=torch.uint8, device=torch.device("cpu"))


def cpu_resources() -> tuple[Any, ...]:
    return _allocate_on_cpu, torch.get_num_threads(), None, interface.on_launch


def _allocate(index: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", index))


@cache
def _cublas_library() -> int:
    """The copy that PyTorch has loaded; 0 if it has none."""
    major = str(torch.version.cuda).partition(".")[0]
    try:
        return ctypes.CDLL(f"libcublas.so.{major}", mode=os.RTLD_NOLOAD)._handle
    except OSError:
        return 0


def _cublas(index: int) -> tuple[int, int, Tensor | None]:
    """From torch 2.15 the handle comes without a workspace. PyTorch binds its own at each use."""
    if not _cublas_library():
        return 0, 0, None
    with torch.cuda.device(index):
        handle: int = torch.cuda.current_blas_handle()
    return handle, _cublas_library(), _allocate(index, CUBLAS_WORKSPACE)


def gpu_resources(index: int) -> tuple[Any, ...]:
    """PyTorch's allocator, current stream and cuBLAS."""
    stream = current_stream(index)
    flag = error_flags.get((index, stream))
    if flag is None:
        flag = error_flags.setdefault((index, stream), extension.ErrorFlag(index))
    gpu = stream, flag, partial(_cublas, index)
    return partial(_allocate, index), 1, gpu, interface.on_launch


def _bytes_at(tensors: Sequence[Tensor], address: int, size: int) -> Tensor:
    storages = (tensor.untyped_storage() for tensor in tensors)
    storage = next(x for x in storages if 0 <= address - x.data_ptr() < x.nbytes())
    view = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return view.set_(storage, address - storage.data_ptr(), (size,), (1,)).cpu()


def check(op: str, call: dict[str, Any], tensors: Sequence[Tensor]) -> None:
    """Raises what a native call would, and runs nothing."""
    lead = tensors[0]
    readable = lead.is_cpu or (lead.is_cuda and not torch.cuda.is_current_stream_capturing())
    NATIVE[op](partial(_bytes_at, tensors) if readable else None, call)


def run_portable(op: str, call: dict[str, Any]) -> None:
    """On CPU tensors, whichever back end and instruction set are chosen. Nothing watches it."""
    resources = _allocate_on_cpu, torch.get_num_threads(), None, None
    extension.with_portable_kernels(lambda: getattr(extension, op)(resources, call))


class Native:
    name = "native"

    def takes_device(self, kind: str) -> bool:
        """A build without CUDA takes those GPUs too, to say what it lacks."""
        return kind in ("cpu", "cuda")

    def takes_operator(self, op: str) -> bool:
        return True

    def run(self, op: str, call: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        gpu = next((x.get_device() for x in tensors if x.is_cuda), None)
        NATIVE[op](cpu_resources() if gpu is None else gpu_resources(gpu), call)
