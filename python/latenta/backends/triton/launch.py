"""Hands tensors to a kernel, with the options of their GPU."""

from contextlib import nullcontext
from functools import cache
from threading import Lock
from typing import Any

import torch
import triton
from torch import Tensor

from latenta.backends.triton.options import Options, Tile, options_for

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter keeps a running kernel in global variables.
_one_at_a_time = Lock() if INTERPRETED else nullcontext()


@cache
def architecture_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "interpreter"
    gpu = torch.cuda.get_device_properties(device)
    name: str = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return name.partition(":")[0]


def options_of(tensor: Tensor) -> Options:
    return options_for(architecture_of(tensor.device))


@cache
def processors_of(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # Enough to split a long sequence.
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """As kernels take it: `x[0]` is the pointer, and `x[1 + axis]` a stride."""
    if tensor is None:
        return None
    codes = tensor.dtype == torch.float8_e4m3fn  # Not every GPU has this type.
    return (tensor.view(torch.uint8) if codes else tensor, *tensor.stride())


def block(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, within limits."""
    return max(min(1 << max(size - 1, 0).bit_length(), most), least)


def count(size: int, step: int) -> int:
    return -(-size // step)


def launch(kernel: Any, like: Tensor, programs: int, tile: Tile | None, **arguments: Any) -> None:
    if programs == 0:
        return
    if tile is not None:
        arguments |= {"num_warps": tile.warps, "num_stages": tile.stages}
        arguments |= options_of(like).compiler
    with torch.cuda.device(like.get_device()), _one_at_a_time:
        kernel[programs,](enable_fp_fusion=True, **arguments)
