"""Show what was built and what is chosen, and check each operator against its reference."""

import argparse
import os
from collections.abc import Callable
from importlib import metadata

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import latenta
from latenta import _backend, _native, reference
from latenta._registry import NATIVE
from latenta.accuracy import EPSILON, lse_errors, row_errors
from latenta.attention import AttentionState
from latenta.bench.machine import processor
from latenta.cli.common import CommandError, open_console, why_no_gpu
from latenta.entries import QUANTS
from latenta.quantization import to_fp8, to_int8, to_static_int8
from latenta.synthetic import LayerShape, Random


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none beyond those of every command."""


def run(options: argparse.Namespace) -> int:
    console = open_console()
    _describe_cpu(console)
    devices = ["cpu", *_describe_gpus(console)]
    if any(_backend.goes_to_triton(op, True) for op in NATIVE):
        devices = _describe_triton(console, devices)
    else:
        console.print("Triton: not in use; LATENTA_BACKEND=triton selects it")
        devices = [device for device in devices if device.startswith(_backend.choice)]
    if not devices:
        raise CommandError(f"LATENTA_BACKEND is {_backend.choice}, which cannot run here")
    failed = [f"{name} on {device}" for device in devices for name in _check(console, device)]
    if failed:
        raise CommandError(f"wrong results from {', '.join(failed)}")
    console.print(f"All operators agree with their references on {', '.join(devices)}.")
    return 0


def _check(console: Console, device: str) -> list[str]:
    """Returns the operators that are wrong."""
    dtypes = (str(dtype).removeprefix("torch.") for dtype in EPSILON)
    table = Table(f"error / allowed, {device}", *dtypes, box=box.SIMPLE_HEAD)
    failed = []
    for name, check in CHECKS.items():
        with torch.device(device):
            errors = [check(Random(dtype, device=device)) for dtype in EPSILON]
        table.add_row(name, *(f"{error:.2f} {'ok' if error <= 1 else 'WRONG'}" for error in errors))
        if not all(error <= 1 for error in errors):
            failed.append(name)
    console.print(table)
    return failed


def _describe_cpu(console: Console) -> None:
    try:
        transformers = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        transformers = "not installed"
    console.print(f"latenta {latenta.__version__}, built by {_native.compiler()}")
    console.print(f"torch {torch.__version__}; transformers {transformers}")
    console.print(f"CPU: {processor()}, {torch.get_num_threads()} threads")
    for name, features, supported in latenta.instruction_sets():
        tested = "on hardware" if _native.has_run_on_hardware(name) else "only emulated"
        verdict = "can run" if supported else "cannot run"
        console.print(f"  {name:12} {verdict:11} tested {tested:14} needs {features}")
    try:
        chosen = latenta.active_isa()
    except ValueError as error:
        raise CommandError(error) from error
    fastest = next(each.name for each in latenta.instruction_sets() if each.supported)
    why = "the fastest that can run"
    if os.environ.get("LATENTA_ISA"):
        why = "LATENTA_ISA asks for it"
    elif not _native.has_run_on_hardware(fastest):
        why += " and passes a self-check against portable"
    console.print(f"  Chosen: {chosen} ({why})")


def _describe_gpus(console: Console) -> list[str]:
    """Returns those that latenta can use."""
    if architectures := latenta.cuda_architectures():
        console.print(f"CUDA: built for architectures {', '.join(architectures)}")
        console.print("  The CUDA kernels have passed emulation, and have not yet run on hardware.")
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
    try:
        backend = _backend.triton_backend()
    except ImportError as error:
        raise CommandError(error) from error
    console.print(f"Triton {backend.triton.__version__}:")
    console.print("  Its kernels have passed the interpreter, and have not yet run on any GPU.")
    for how, operators in (("Triton", backend.IN_TRITON), ("PyTorch", backend.IN_PYTORCH)):
        if names := [op for op in operators if _backend.goes_to_triton(op, True)]:
            console.print(f"  In {how}: {', '.join(names)}")
    on_cpu = backend.launch.INTERPRETED or not _backend.goes_to_triton("varlen_attention", False)
    devices = ["cpu"] * on_cpu
    for device in (f"cuda:{index}" for index in range(torch.cuda.device_count())):
        name = backend.launch.architecture_of(torch.device(device))
        known = name in backend.options.ARCHITECTURES
        console.print(f"  {device}: {name}, with {'its own' if known else 'safe'} options")
        if device in native_devices or _backend.goes_to_triton("mla_decode", True):
            devices.append(device)
    return devices


def _state_error(got: AttentionState, exact: AttentionState) -> float:
    return float(max(row_errors(got.out, exact.out).max(), lse_errors(got.lse, exact.lse).max()))


def _cache(random: Random) -> float:
    cache, table = random.paged([40, 9], 16)
    where = (torch.tensor([0, 17, 39, 8]), table, 16)
    offsets = torch.tensor([0, 3, 4])
    rows = random.normal(4, 512), random.normal(4, 64)
    latenta.write_cache(*rows, cache, latenta.slots_of(*where, cu_seqlens=offsets))
    slots = reference.slots_of(*where, cu_seqlens=offsets)
    found = (*reference.read_cache(cache, slots), *latenta.read_cache(cache, slots))
    return max(
        float(row_errors(row, read).max()) for row, read in zip(rows * 2, found, strict=True)
    )


def _preprocess(random: Random) -> float:
    weights = random.weights(LayerShape(hidden=200, query_rank=96, heads=3), bias=True)
    places = torch.arange(9)
    inputs = (
        random.normal(9, 200),
        weights,
        latenta.rope_table(9, 64, device=random.device),
        places,
    )

    def results(function: Callable[..., latenta.Queries], **options: object) -> list[torch.Tensor]:
        cache = latenta.LatentCache.allocate(1, 9, dtype=random.dtype, device=random.device)
        queries = function(*inputs, cache, places, **options)
        return [queries.q, queries.q_rope, cache.latent, cache.rope]

    exact = results(reference.mla_preprocess)

    def error(got: list[torch.Tensor]) -> float:
        return max(float(row_errors(a, b).max()) for a, b in zip(got, exact, strict=True))

    # A fused operator may err twice as much as PyTorch's unfused steps.
    unfused = error(results(reference.mla_preprocess, dtype=random.dtype))
    return error(results(latenta.mla_preprocess)) / max(1, 2 * unfused)


def _decode(random: Random) -> float:
    cache, table = random.paged([700, 33], 16)
    queries = random.normal(2, 16, 512), random.normal(2, 16, 64)
    inputs = (*queries, cache, table, torch.tensor([700, 33]))
    return _state_error(
        latenta.mla_decode(*inputs, scale=0.1), reference.mla_decode(*inputs, scale=0.1)
    )


def _quantised_cache(random: Random) -> float:
    errors = []
    for quant in QUANTS:
        cache, table = random.paged([300], 16, quant=quant)
        inputs = (*random.normal(1, 16, 576).split(512, 2), cache, table, torch.tensor([300]))
        states = (each.mla_decode(*inputs, scale=0.1) for each in (latenta, reference))
        errors.append(_state_error(*states))
    return max(errors)


def _project(random: Random) -> float:
    x, plain = random.normal(9, 272), latenta.Projection(random.normal(144, 272, std=0.1))
    forms = (plain, to_fp8(plain), to_int8(plain), to_static_int8(plain, x))
    return max(
        float(row_errors(latenta.project(x, each), reference.project(x, each)).max())
        for each in forms
    )


def _bmm_fp8(random: Random) -> float:
    inputs = random.normal(9, 3, 256), random.normal(3, 256, 64).to(QUANTS["fp8"]), 0.1
    return float(
        row_errors(latenta.bmm_transpose_fp8(*inputs), reference.bmm_transpose_fp8(*inputs)).max()
    )


def _index_scores(random: Random) -> float:
    keys, table = random.paged([300], 16, 128, 0)
    inputs = random.normal(1, 32, 128), random.normal(1, 32), keys, table, torch.tensor([300])
    got, exact = (each.index_scores(*inputs)[:, :300] for each in (latenta, reference))
    return float(row_errors(got, exact).max())


def _topk(random: Random) -> float:
    inputs = random.normal(2, 9000), torch.tensor([9000, 40]), 100
    return 2.0 * (latenta.topk_indices(*inputs) != reference.topk_indices(*inputs)).any().item()


def _sparse(random: Random) -> float:
    cache, _ = random.paged([320], 16)
    inputs = (
        *random.normal(2, 16, 576).split(512, 2),
        cache,
        random.permutation(320).view(2, -1) - 9,
    )
    return _state_error(*(each.sparse_mla(*inputs, scale=0.1) for each in (latenta, reference)))


def _varlen(random: Random) -> float:
    offsets = torch.tensor([0, 150, 157])
    q, k, v = random.normal(157, 4, 192), random.normal(157, 2, 192), random.normal(157, 2, 128)
    return _state_error(
        latenta.varlen_attention(q, k, v, offsets, offsets, scale=0.2),
        reference.varlen_attention(q, k, v, offsets, offsets, scale=0.2),
    )


def _merge(random: Random) -> float:
    outs = [random.normal(5, 4, 128) for _ in range(3)]
    lses = [random.normal(5, 4).float() for _ in range(3)]
    return _state_error(latenta.merge_states(outs, lses), reference.merge_states(outs, lses))


def _bmm(random: Random) -> float:
    a, b = random.normal(7, 4, 512), random.normal(4, 512, 128)
    return float(row_errors(latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b)).max())


def _mrope(random: Random) -> float:
    fused, positions = random.normal(9, 6, 128), random.permutation(27).view(3, 9)
    exact, table = fused.double(), latenta.rope_table(27, 128, device=random.device)
    for op, heads in ((latenta.mrope, fused), (reference.mrope, exact)):
        op(
            heads[:, :4],
            heads[:, 4:5],
            positions,
            table,
            sections=(24, 20, 20),
            interleave_sections=True,
        )
    return float(row_errors(fused, exact).max())


CHECKS: dict[str, Callable[[Random], float]] = {
    "write_cache, read_cache, slots_of": _cache,
    "mla_preprocess": _preprocess,
    "mla_decode": _decode,
    "mla_decode from 8 bits": _quantised_cache,
    "varlen_attention": _varlen,
    "merge_states": _merge,
    "bmm_transpose": _bmm,
    "bmm_transpose_fp8": _bmm_fp8,
    "project, in each form": _project,
    "mrope": _mrope,
    "index_scores": _index_scores,
    "topk_indices": _topk,
    "sparse_mla": _sparse,
}
