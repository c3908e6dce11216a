"""This machine, and probes of its limits."""

import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from latenta import _native, active_isa


class Probe(NamedTuple):
    run: Callable[[], object]
    amount: float  # Flops or bytes in one run


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe(device: torch.device) -> dict[str, str | int]:
    on_gpu = device.type == "cuda"
    return {
        "processor": torch.cuda.get_device_name(device) if on_gpu else processor(),
        "isa": "cuda" if on_gpu else active_isa(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "latenta": _native.version(),
    }


def rotation_bytes() -> int:
    """Four times the last-level cache, and at least 256 MiB; a GPU's counts once it is in use."""
    if torch.cuda.is_initialized():
        sizes = [torch.cuda.get_device_properties().L2_cache_size]
    else:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        sizes = [int(file.read_text().strip().rstrip("K") or 0) << 10 for file in files]
    return max(4 * max(sizes, default=0), 256 << 20)


def arithmetic_probe(dtype: torch.dtype, device: torch.device) -> Probe:
    """The peak of the fastest instruction for inputs of `dtype`; on a GPU, that of cuBLAS."""
    if device.type == "cuda" and dtype == torch.int8:
        codes = torch.randint(-128, 128, (8192, 8192), dtype=dtype, device=device)
        return Probe(lambda: torch._int_mm(codes, codes.T), 2 * len(codes) ** 3)
    if device.type == "cuda":
        square = torch.randn(8192, 8192, dtype=dtype, device=device)
        return Probe(lambda: square @ square.T, 2 * len(square) ** 3)
    like = torch.empty(1, dtype=dtype)

    def run() -> float:
        return _native.run_multiply_adds(like, 1_000_000, torch.get_num_threads())

    return Probe(run, run())


def memory_probes(copies: bool, in_place: bool, device: torch.device) -> list[Probe]:
    """Several ways to move the same bytes, of which the fastest sets the limit."""
    buffer = torch.arange(rotation_bytes() // (1 if device.type == "cuda" else 8), device=device)
    if copies:
        source, target = buffer.chunk(2)
        copy = Probe(lambda: target.copy_(source), buffer.nbytes)
        return [copy, Probe(buffer.bitwise_not_, 2 * buffer.nbytes)] if in_place else [copy]
    threads = torch.get_num_threads()
    return [
        Probe(partial(_native.read_memory, buffer, streams, level, threads), buffer.nbytes)
        for streams in (1, 4)
        for level in (0, 1, 2)
    ]
