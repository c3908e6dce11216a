"""The method: check that results agree, warm up, then alternate everything that is compared."""

import os
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from latenta.bench.case import Call, Race, Result, Timing, Work
from latenta.bench.machine import Probe, arithmetic_probe, memory_probes

# Peers round between their steps, so they cannot be held to latenta's own accuracy.
AGREEMENT = 0.05
LOSSY_AGREEMENT = 0.15

# Long enough for a short call to reach a steady state, short enough to share the others' noise.
TURN_SECONDS = 0.02
GPU_TURN_CALLS = 10
GPU_HEAD_START_CYCLES = 20_000_000

# A peer this many times slower than another cannot be the best. It gets three turns, or as few as
# fill this many seconds.
HOPELESS = 3
PATIENCE_SECONDS = 1


class DisagreementError(RuntimeError):
    """A peer's result differs from latenta's, so their times say nothing."""


def cpu_turn(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _gpu_turn(call: Callable[[], object]) -> float:
    """The calls queue up while the GPU is kept busy, so that only its own time counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(GPU_HEAD_START_CYCLES)
    start.record()
    for _ in range(GPU_TURN_CALLS):
        call()
    end.record()
    end.synchronize()
    milliseconds: float = start.elapsed_time(end)
    return milliseconds / 1e3 / GPU_TURN_CALLS


def _host_time(call: Callable[[], object]) -> float:
    """A few calls do not fill the GPU's queue, so none of them waits for it."""
    torch.cuda.synchronize()
    seconds = timeit.repeat(call, number=1, repeat=GPU_TURN_CALLS)
    torch.cuda.synchronize()
    return statistics.median(seconds)


def timing_of(times: list[float]) -> Timing:
    if len(times) == 1:
        return Timing(times[0], 0)
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def _agreeing(name: str, ours: Tensor, peers: Mapping[str, Call], race: Race) -> dict[str, Call]:
    """The peers that can run. Only an optional one may fail to; or disagree, if another agrees."""
    working: dict[str, Call] = {}
    for peer, call in peers.items():
        try:
            theirs = call().float().reshape(ours.shape)
        except (RuntimeError, ValueError, ImportError) as error:
            if peer not in race.optional:
                raise
            warnings.warn(f"{name}: '{peer}' cannot run: {str(error)[:200]}", stacklevel=1)
            continue
        difference = float((theirs - ours).abs().max() / ours.abs().max())
        problem = f"{name}: '{peer}' differs from latenta by {difference:.1%}"
        if difference <= (LOSSY_AGREEMENT if race.lossy else AGREEMENT):
            working[peer] = call
        elif peer in race.optional and working:
            warnings.warn(f"{problem}, and is left out; '{min(working)}' agrees", stacklevel=1)
        else:
            raise DisagreementError(problem)
    return working


def _alternate(
    calls: dict[str, Callable[[], object]], rounds: int, may_drop: list[str], on_gpu: bool
) -> dict[str, Timing]:
    times: dict[str, list[float]] = {label: [] for label in calls}

    def given_up(label: str) -> bool:
        so_far = times[label]
        if label not in may_drop or (len(so_far) < 3 and sum(so_far) < PATIENCE_SECONDS):
            return False
        return min(so_far) > HOPELESS * min(max(times[peer]) for peer in may_drop)

    for _ in range(rounds):
        for label in [label for label in calls if not given_up(label)]:
            times[label].append((_gpu_turn if on_gpu else cpu_turn)(calls[label]))
    return {label: timing_of(samples) for label, samples in times.items()}


def run_race(name: str, race: Race, *, rounds: int, compile_peers: bool) -> Result:
    out = race.latenta().float()
    device, on_gpu = out.device, out.is_cuda
    peers = race.peers | race.optional | (race.compilable if compile_peers else {})
    peers = _agreeing(name, out, peers, race)
    beside = _agreeing(name, out, race.beside, race)

    probes = {} if race.work is None else _probes(race.work, race.dtype, device)
    calls = {label: probe.run for label, probe in probes.items()}
    calls |= {"latenta": race.latenta, **beside, **peers}
    may_drop = [] if race.work is None else [peer for peer in peers if peer not in race.shown]
    timings = _alternate(calls, rounds, may_drop, on_gpu)

    ours, shown = timings["latenta"], [*race.shown, *beside]
    figures = {f"x over {label}": timings[label].median / ours.median for label in shown}
    if on_gpu:
        figures["us on the host"] = 1e6 * _host_time(race.latenta)
    result = Result(name, ours, peers={peer: timings[peer] for peer in peers}, figures=figures)
    if race.work is None:
        return result
    rates = {label: probe.amount / timings[label].median for label, probe in probes.items()}
    return _with_limit(result, race.work, race.dtype, rates, race.work.copies or on_gpu)


def _probes(work: Work, dtype: torch.dtype, device: torch.device) -> dict[str, Probe]:
    """A GPU is held against a copy."""
    memory = memory_probes(work.copies or device.type == "cuda", work.in_place, device)
    dtypes = [dtype, torch.bfloat16] if work.unquantised_flops else [dtype]
    return {f"memory {i}": probe for i, probe in enumerate(memory)} | {
        _peak(each): arithmetic_probe(each, device) for each in dtypes
    }


def _peak(dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')} peak GFLOP/s"


def _with_limit(
    result: Result, work: Work, dtype: torch.dtype, rates: dict[str, float], copies: bool
) -> Result:
    bandwidth = max(rate for label, rate in rates.items() if label.startswith("memory"))
    arithmetic = (work.flops - work.unquantised_flops) / rates[_peak(dtype)]
    if work.unquantised_flops:
        arithmetic += work.unquantised_flops / rates[_peak(torch.bfloat16)]
    limit, bound = max((arithmetic, "arithmetic"), (work.bytes / bandwidth, "memory"))
    probed = {label: rate / 1e9 for label, rate in rates.items() if "peak" in label}
    probed[f"{'copy' if copies else 'read'} GB/s"] = bandwidth / 1e9
    return replace(result, limit=limit, bound=bound, figures=result.figures | probed)


def peak_memory(call: Callable[[], object], device: torch.device | None = None) -> int:
    """The most bytes that `call` holds at once from PyTorch's allocator, workspaces included."""
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce itself.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
