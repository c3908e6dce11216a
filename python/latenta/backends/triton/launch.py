"""Hands tensors to a kernel, with the options of their chip."""

from contextlib import nullcontext
from functools import cache
from threading import Lock
from typing import Any

import torch
import triton
from torch import Tensor

from latenta.backends.triton import trial
from latenta.backends.triton.options import Options, Tile, options_for
from latenta.backends.triton.tiles import lanes

INTERPRETED = not isinstance(lanes, triton.JITFunction)

# The interpreter keeps a running kernel in global variables.
_one_at_a_time = Lock() if INTERPRETED else nullcontext()


@cache
def architecture_of(device: torch.device) -> str:
    if device.type == "npu":
        with _current(device):
            return str(triton.runtime.driver.active.get_current_target().arch)
    if device.type != "cuda":
        return "interpreter"
    gpu = torch.cuda.get_device_properties(device)
    name: str = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return name.partition(":")[0]


def options_of(tensor: Tensor) -> Options:
    return options_for(architecture_of(tensor.device))


@cache
def processors_of(device: torch.device, multiplies: bool = True) -> int:
    """Ascend has cores of two kinds, and one kind alone multiplies matrices."""
    if device.type == "npu":
        cores = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return int(cores["num_aicore" if multiplies else "num_vectorcore"])
    if device.type != "cuda":
        return 2  # Enough to split a long sequence.
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _current(device: torch.device) -> Any:
    return nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


def block(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, within limits."""
    return max(min(1 << max(size - 1, 0).bit_length(), most), least)


def count(size: int, step: int) -> int:
    return -(-size // step)


@cache
def _strides_of(kernel: Any) -> list[tuple[str, str, int]]:
    """Parameter `x_1` is the stride of axis 1 of the tensor `x`."""
    parts = (name.rpartition("_") for name in kernel.arg_names)
    return [(f"{x}_{axis}", x, int(axis)) for x, _, axis in parts if axis.isdigit()]


def _is_large(x: Any) -> bool:
    return isinstance(x, Tensor) and x.untyped_storage().nbytes() >= x.itemsize << 31


def launch(kernel: Any, like: Tensor, programs: int, tile: Tile | None, **arguments: Any) -> None:
    """Fills in strides, `programs`, `looped` and `wide`. A kernel with a `tile` multiplies."""
    if programs == 0:
        return
    options, grid = options_of(like), programs
    for name, x, axis in _strides_of(kernel):
        arguments[name] = None if arguments[x] is None else arguments[x].stride(axis)
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.itemsize == 1 and x.is_floating_point():
            arguments[name] = x.view(torch.uint8)  # Not every chip has these types.
    arguments |= {"programs": programs, "looped": not options.gathers}
    if "wide" in kernel.arg_names:
        # A sample is small, so it takes this from the launch for which it stands.
        is_wide = options.gathers or (trial.waiting_launch() or {}).get("wide", False)
        arguments["wide"] = is_wide or any(map(_is_large, arguments.values()))
    trial.admit(kernel, like.device, arguments)
    if not options.gathers:
        grid = min(programs, processors_of(like.device, tile is not None))
    elif tile is not None:
        arguments |= {"num_warps": tile.warps, "num_stages": tile.stages, **dict(options.compiler)}
    with _current(like.device), _one_at_a_time:
        kernel[grid,](enable_fp_fusion=True, **arguments)
