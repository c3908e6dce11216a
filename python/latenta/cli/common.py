"""What the commands share."""

import argparse
from collections.abc import Callable
from importlib.util import find_spec

import torch
from rich.console import Console

from latenta import cuda_architectures
from latenta._core.build import why_cpu_only
from latenta.bench.machine import describe


class CommandError(Exception):
    """A problem that the user can mend; shown without a traceback."""


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def need_package(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise CommandError(f"{purpose} needs {package}: pip install {package}")


def open_console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    return console


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="cuda is the first of CUDA_VISIBLE_DEVICES (default: cpu)",
    )


def add_model_options(parser: argparse.ArgumentParser, dtype: str) -> None:
    add = parser.add_argument
    add("--dtype", choices=["float32", "bfloat16", "float16"], help=f"by default {dtype}")
    add("--cache-quant", choices=["fp8", "int8"], help="keep the cache's latent in 8 bits")
    add("--linear-quant", choices=["fp8", "int8"], help="run MLPs, experts and the head on 8 bits")


def why_no_gpu() -> str | None:
    if not cuda_architectures():
        return f"this build is CPU-only, as {why_cpu_only()}"
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU" if torch.version.cuda else "this PyTorch is built without CUDA"
    return None


def introduce_machine(console: Console, device: str) -> dict[str, str | int]:
    if device == "cuda" and (reason := why_no_gpu()):
        raise CommandError(f"--device cuda cannot run: {reason}")
    try:
        machine = describe(torch.device(device))
    except ValueError as error:
        raise CommandError(error) from error
    line = "latenta {latenta} on {processor}: {isa} kernels, {threads} threads, torch {torch}"
    console.print(line.format_map(machine))
    return machine
