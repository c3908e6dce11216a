"""Times latenta beside vLLM's own CPU back end for MLA: its decode kernel, then the engine."""

import argparse
import os
import time
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import latenta
from latenta.bench import report
from latenta.bench.case import Race, Result, copies_of, rotating
from latenta.bench.measure import run_race, timing_of
from latenta.cli.common import introduce_machine, open_console
from latenta.models.synthetic import Random, v2_lite_model

PAGE = 16  # The only size that vLLM's kernel takes
SCALE = 192**-0.5
ROUNDS, STEPS = 5, 16
BATCHES = [(1, 16), (1, 512), (1, 4096), (8, 16), (8, 512)]  # Sequences, and the length of each


def kernel(batch: int, heads: int, length: int) -> Result:
    from vllm import _custom_ops

    random = Random()
    cache, table = random.paged([length] * batch, PAGE)
    packed = torch.cat([cache.latent, cache.rope], 2)
    buffers = copies_of(packed, packed.nbytes, Tensor.clone)
    q, out = random.normal(batch, heads, 576), random.normal(batch, heads, 512)
    places = table.int(), torch.full((batch,), length, dtype=torch.int32)

    def theirs(pages: Tensor) -> Tensor:
        _custom_ops.mla_decode_kvcache_cpu(out, q, pages, SCALE, *places)
        return out

    decode = partial(latenta.mla_decode, q[..., :512], q[..., 512:], scale=SCALE)
    caches = [latenta.LatentCache.from_packed(each) for each in buffers]
    ours = rotating(lambda each: decode(each, *places).out, caches)
    race = Race(ours, {"vLLM": rotating(theirs, buffers)}, None)
    name = f"decode kernel B={batch} H={heads} L={length}"
    return run_race(name, race, rounds=15, compile_peers=False)


def serve(folder: str, switch: str, pipe: Connection) -> None:
    """Answers each batch with the seconds of its prefill, and of a step of its decode."""
    os.environ.update(LATENTA_VLLM=switch, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 4200, "max_num_batched_tokens": 4200, "max_num_seqs": 8}
    memory = {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.1}
    engine = LLM(
        folder, skip_tokenizer_init=True, enable_prefix_caching=False, **sizes, **memory
    ).llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
    pipe.send("ready")
    for turn, (batch, length) in enumerate(iter(pipe.recv, None)):
        for b in range(batch):
            engine.add_request(f"{turn} {b}", {"prompt_token_ids": [b + 1] * length}, sampling)
        times = [time.perf_counter()]
        while engine.has_unfinished_requests():
            if engine.step():
                times.append(time.perf_counter())
                break
        while engine.has_unfinished_requests():
            engine.step()
        pipe.send((times[1] - times[0], (time.perf_counter() - times[1]) / STEPS))


def engines(folder: str) -> list[Result]:
    context, pipes = get_context("spawn"), []
    for switch in ("1", "0"):
        pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(folder, switch, theirs), daemon=True).start()
        theirs.close()
        pipe.recv()
        pipes.append(pipe)

    def ask(pipe: Connection, batch: tuple[int, int]) -> Any:
        pipe.send(batch)
        return pipe.recv()

    results = []
    for batch in BATCHES:
        turns = [[ask(pipe, batch) for pipe in pipes] for _ in range(1 + ROUNDS)][1:]
        for i, phase in enumerate(("prefill", "decode step")):
            ours, stock = (timing_of([turn[side][i] for turn in turns]) for side in (0, 1))
            name = "engine {} B={} L={}".format(phase, *batch)
            results.append(Result(name, ours, peers={"vLLM": stock}))
    for pipe in pipes:
        pipe.send(None)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write all figures to this file")
    path = parser.parse_args().json
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_CPU_OMP_THREADS_BIND="nobind")
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    console = open_console()
    machine = introduce_machine(console, "cpu")
    results = [kernel(*shape) for shape in ((1, 16, 4096), (8, 16, 4096), (1, 128, 4096))]
    with TemporaryDirectory() as folder:
        v2_lite_model(2, torch.bfloat16).save_pretrained(folder)
        results += engines(folder)
    console.print(report.table(results))
    if path is not None:
        report.write_json(path, machine, results)


if __name__ == "__main__":
    main()
