"""Show what was built and what is chosen, and check each operator against its reference."""

import argparse
import math
import os
from collections.abc import Callable
from importlib import metadata

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import latenta
from latenta._core.library import extension
from latenta.backends import choice, interface
from latenta.backends.in_python import triton_backend
from latenta.backends.interface import kind_of
from latenta.backends.native import NATIVE
from latenta.bench.machine import processor
from latenta.cli.checks import CHECKS, CPU_CHECKS, TILE_CHECKS
from latenta.cli.common import CommandError, open_console, why_no_gpu
from latenta.models.synthetic import Random
from latenta.reference.accuracy import EPSILON


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none beyond those of every command."""


def run(options: argparse.Namespace) -> int:
    console = open_console()
    _describe_cpu(console)
    devices = ["cpu", *_describe_gpus(console)]
    kinds = [kind_of(torch.device(device)) for device in ("cpu", "cuda")]
    try:
        if any(choice.choose("varlen_attention", kind) is choice.TRITON for kind in kinds):
            devices = _describe_triton(console, devices)
        elif choice.TRITON.takes_device("npu"):
            console.print("Ascend: not checked here. No chip has run the Triton kernels, so each")
            console.print("  is compared with the portable kernels at its first use.")
            _describe_choice(console, "npu", "npu")
        else:
            console.print("Triton: not in use; LATENTA_BACKEND=triton selects it")
    except ImportError as error:
        raise CommandError(error) from error
    if choice.forced not in ("", "pytorch", "triton", "triton-prefill"):
        devices = [device for device in devices if device.startswith(choice.forced)]
    if not devices:
        raise CommandError(f"LATENTA_BACKEND is {choice.forced}, which cannot run here")
    for device in devices:
        _describe_choice(console, device, kind_of(torch.device(device)))
    failed = [f"{name} on {device}" for device in devices for name in _check(console, device)]
    # The next back end has given right results in place of such a kernel.
    for problem in interface.rejected:
        console.print(f"WRONG: {problem}", markup=False)
    failed += [problem.partition(" on ")[0] for problem in interface.rejected]
    if failed:
        raise CommandError(f"wrong results from {', '.join(failed)}")
    console.print(f"All operators agree with their references on {', '.join(devices)}.")
    return 0


def _check(console: Console, device: str) -> list[str]:
    """Returns the operators that are wrong."""
    dtypes = (str(dtype).removeprefix("torch.") for dtype in EPSILON)
    table = Table(f"error / allowed, {device}", *dtypes, box=box.SIMPLE_HEAD)
    failed = []
    # A CPU has no tiles, unless it stands in for a GPU.
    has_tiles = device != "cpu" or choice.forced in ("cuda", "triton")
    is_native_cpu = device == "cpu" and choice.choose("project", "cpu") is choice.NATIVE
    more = TILE_CHECKS if has_tiles else CPU_CHECKS if is_native_cpu else {}
    for name, check in (CHECKS | more).items():
        with torch.device(device):
            errors = [_error_of(console, check, Random(x, device=device)) for x in EPSILON]
        table.add_row(name, *(f"{error:.2f} {'ok' if error <= 1 else 'WRONG'}" for error in errors))
        if not all(error <= 1 for error in errors):
            failed.append(name)
    console.print(table)
    return failed


def _error_of(console: Console, check: Callable[[Random], float], random: Random) -> float:
    """One operator's wrong result may be refused by the next."""
    try:
        return check(random)
    except (ValueError, extension.WrongKernelError) as error:
        console.print(str(error), markup=False)
        return math.inf


def _describe_cpu(console: Console) -> None:
    try:
        transformers = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        transformers = "not installed"
    console.print(f"latenta {latenta.__version__}, built by {extension.compiler()}")
    console.print(f"torch {torch.__version__}; transformers {transformers}")
    console.print(f"CPU: {processor()}, {torch.get_num_threads()} threads")
    for name, features, supported in latenta.instruction_sets():
        tested = "on hardware" if extension.has_run_on_hardware(name) else "only emulated"
        verdict = "can run" if supported else "cannot run"
        console.print(f"  {name:12} {verdict:11} tested {tested:14} needs {features}")
    try:
        chosen = latenta.active_isa()
    except (ValueError, extension.WrongKernelError) as error:
        raise CommandError(error) from error
    fastest = next(each.name for each in latenta.instruction_sets() if each.supported)
    why = "the fastest that can run"
    if os.environ.get("LATENTA_ISA"):
        why = "LATENTA_ISA asks for it"
    elif not extension.has_run_on_hardware(fastest):
        why += " and passes a self-check against portable"
    console.print(f"  Chosen: {chosen} ({why})")


def _describe_gpus(console: Console) -> list[str]:
    """Returns those that latenta can use."""
    if architectures := latenta.cuda_architectures():
        console.print(f"CUDA: built for architectures {', '.join(architectures)}")
        console.print("  The CUDA kernels have passed emulation, and have not yet run on hardware.")
        console.print("  So each is compared with the portable kernels at its first use.")
    if reason := why_no_gpu():
        console.print(f"{'  Not checked' if architectures else 'CUDA'}: {reason}")
        return []
    usable = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        verdict = "can run" if gpu.major >= 8 else "cannot run: it needs sm_80 or later"
        console.print(f"  cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {verdict}")
        if gpu.major >= 8:
            usable.append(f"cuda:{index}")
    return usable


def _describe_triton(console: Console, native_devices: list[str]) -> list[str]:
    """Returns the devices that all operators can use."""
    backend = triton_backend()
    console.print(f"Triton {backend.triton.__version__}:")
    console.print("  Its kernels have passed the interpreter, and have not yet run on any GPU.")
    on_cpu = choice.choose("varlen_attention", "cpu") is not choice.TRITON
    devices = ["cpu"] * (on_cpu or backend.launch.INTERPRETED)
    for device in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        name = backend.launch.architecture_of(device)
        known = name in backend.options.ARCHITECTURES
        console.print(f"  {device}: {name}, with {'its own' if known else 'safe'} options")
        is_native = choice.choose("mla_decode", kind_of(device)) is choice.NATIVE
        if str(device) in native_devices or not is_native:
            devices.append(str(device))
    return devices


def _describe_choice(console: Console, device: str, kind: str) -> None:
    by_backend: dict[str, list[str]] = {}
    for op in NATIVE.keys() - choice.CPU_ONLY:
        by_backend.setdefault(choice.choose(op, kind).name, []).append(op)
    for name, operators in sorted(by_backend.items()):
        which = "all operators" if len(by_backend) == 1 else ", ".join(sorted(operators))
        console.print(f"On {device}, {name}: {which}")
