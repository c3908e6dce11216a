"""A pytest plugin, `-p emulated`, that puts the build of tests/emulation in place of the library.

All tensors then count as a GPU's, and every operator runs the CUDA kernels on the host.
"""

import ctypes
import os
import sys
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader

import torch

PATH = os.environ["EMULATED_LIBRARY"]

for name in ("latenta._native", "emulator"):
    loader = ExtensionFileLoader(name, PATH)
    sys.modules[name] = module_from_spec(spec_from_loader(name, loader))
    loader.exec_module(sys.modules[name])

import emulator  # noqa: E402

from latenta.backends import native  # noqa: E402

emulator.stream = 0
emulator.handle = (ctypes.c_int64 * 4)()  # Handle, in tests/emulation/cublas.cpp
emulator.workspaces = []  # Those of a graph, which keeps its memory


def allocate(index, size):
    # All ones are NaN as a value and -1 as a count, so a read before a write shows.
    workspace = torch.full((size,), 255, dtype=torch.uint8, device="cpu")
    if emulator.runtime.capturing:
        emulator.workspaces.append(workspace)
    return workspace


def cublas(index):
    emulator.handle[0] = emulator.stream
    return ctypes.addressof(emulator.handle), ctypes.CDLL(PATH)._handle, allocate(index, 256)


native._allocate, native._cublas = allocate, cublas
native.current_stream = lambda index: emulator.stream
native.cpu_resources = lambda: native.gpu_resources(emulator.runtime.tensor_device)
torch.cuda.synchronize = lambda index: None
