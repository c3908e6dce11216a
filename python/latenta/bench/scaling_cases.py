"""What is lost around the kernels: between threads, and in the Python of a layer."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from latenta import Batch, MLAAttention, rope_table
from latenta.backends.native import NATIVE
from latenta.bench.attention_cases import decode, prefill
from latenta.bench.case import Call, Case, Race, Result
from latenta.bench.layer_cases import Step
from latenta.bench.machine import arithmetic_probe
from latenta.bench.measure import cpu_turn, timing_of
from latenta.models.synthetic import LayerShape, Random

ROUNDS = 15
STEPS = 200


def against_one_thread(name: str, prepare: Callable[[], Race]) -> Result:
    """The probe's own gain shows how much of the other cores this process really gets."""
    call, threads = prepare().latenta, torch.get_num_threads()
    probe = arithmetic_probe(torch.float32, torch.device("cpu")).run

    def turn(count: int) -> tuple[float, float]:
        torch.set_num_threads(count)
        return cpu_turn(call), cpu_turn(probe) / count

    try:
        together, alone = zip(*[(turn(threads), turn(1)) for _ in range(ROUNDS)], strict=True)
    finally:
        torch.set_num_threads(threads)
    (ours, peak), (single, single_peak) = (
        [timing_of(list(times)) for times in zip(*turns, strict=True)]
        for turns in (together, alone)
    )
    gain, peak_gain = single.median / ours.median, single_peak.median / peak.median
    figures = {"% of the probe's gain": 100 * gain / peak_gain}
    return Result(name, ours, peers={"one thread": single}, figures=figures)


def _above_native_calls(step: Call) -> float:
    shares, native_time = [], 0.0

    def timed(native: Callable[..., None], *args: Any) -> None:
        nonlocal native_time
        start = time.perf_counter()
        native(*args)
        native_time += time.perf_counter() - start

    with mock.patch.dict(NATIVE, {op: partial(timed, native) for op, native in NATIVE.items()}):
        for _ in range(STEPS):
            native_time, start = 0.0, time.perf_counter()
            step()
            shares.append((time.perf_counter() - start) / native_time - 1)
    return statistics.median(shares)


def layer_overhead(name: str, length: int) -> Result:
    """A decode step against its operators as Python calls them, and against the C++ in those."""
    step = Step(length, 1, torch.bfloat16)
    layer, operators = step.latenta(), step.operators()
    above = statistics.median(cpu_turn(layer) / cpu_turn(operators) - 1 for _ in range(4 * ROUNDS))
    figures = {"% above its operators": above, "% above its C++": _above_native_calls(layer)}
    return Result(name, figures={unit: 100 * x for unit, x in figures.items()})


def tiny_layer(name: str) -> Result:
    """With next to no arithmetic, what is left is the cost of a call."""
    random = Random(torch.float32)
    shape = LayerShape(hidden=16, query_rank=8, heads=2, latent=16, rope=4, nope=4, value=4)
    layer, linear = MLAAttention(random.weights(shape)), torch.nn.Linear(16, 16)
    cache, table = random.paged([8], 8, shape.latent, shape.rope)
    inputs = random.normal(1, 16), rope_table(8, shape.rope), cache, Batch.build(table, [8], 8)
    calls = partial(layer, *inputs), partial(linear, inputs[0])
    with torch.no_grad():
        turns = [[cpu_turn(call) for call in calls] for _ in range(2 * ROUNDS)]
    figures = {"calls of nn.Linear": statistics.median(ours / its for ours, its in turns)}
    return Result(name, timing_of([ours for ours, _ in turns]), figures=figures)


def _case(name: str, measure: Callable[..., Result], argument: object, **needs: bool) -> Case:
    return Case(name, partial(measure, name, argument), **needs)


CASES = [
    *(
        _case(f"threads decode H={h} L={n}", against_one_thread, partial(decode, h, [n]))
        for h, n in ((16, 4096), (16, 32768), (128, 4096))
    ),
    Case(name := "layer overhead tiny", partial(tiny_layer, name)),
    _case("threads prefill L=2048", against_one_thread, partial(prefill, [2048])),
    *(
        _case(f"layer overhead L={n}", layer_overhead, n, needs_transformers=True)
        for n in (1024, 4096, 32768)
    ),
]
