"""Times whole models in llama.cpp's own programs, with and without the plug-in.

Each case is merged into a JSON file. tools/bench_manual.py writes the manual from such a file.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from llama import report
from llama.models import Shape, write_random, write_smollm2
from llama.programs import BIN, GREETING, ROOT, Finished, Server, run, served

# The vocabulary is cut down so that the output layer has the share that it has among 27 layers.
V2_LITE = Shape(
    "deepseek2", hidden=2048, vocabulary=8192, mlp=1408, quantised=True,
    experts=64, experts_used=6, shared_experts=2,
)  # fmt: skip
GLM_5 = Shape(
    "deepseek32", hidden=6144, vocabulary=8192, mlp=2048, quantised=True,
    heads=64, key_dim=256, value_dim=256, q_rank=2048, indexer_heads=32, top_k=2048,
)  # fmt: skip

# Filling a deep cache with the timed model would take minutes. A filler is a model with the same
# cache and hardly any arithmetic. It runs first, and llama.cpp restores the state that it left.
FILLERS = {
    "v2-lite": Shape("deepseek2", vocabulary=8192, heads=1),
    "glm-5": Shape("deepseek32", heads=1, q_rank=32, indexer_heads=1, top_k=32),
    "smollm2": Shape("llama", layers=30, hidden=32, heads=3, kv_heads=3, key_dim=64, value_dim=64),
}
WRITERS: dict[str, Callable[[Path], Path]] = {
    "v2-lite": partial(write_random, shape=V2_LITE),
    "glm-5": partial(write_random, shape=GLM_5),
    "smollm2": partial(write_smollm2, dtype="q8_0"),
}
FLAGS = {"-fa on": ["-fa", "on"], "-fa off": ["-fa", "off"], "latenta": []}
PROMPT, STEPS, CHATS = 512, 64, 4


@dataclass(frozen=True)
class Case:
    model: str
    depth: int
    cache: str = "f16"
    repetitions: int = 1
    server: bool = False


CASES = {
    "0": Case("v2-lite", 0, repetitions=3),
    "4k": Case("v2-lite", 4096),
    "8k": Case("v2-lite", 8192),
    "16k": Case("v2-lite", 16384),
    "q8_0": Case("v2-lite", 8192, "q8_0"),
    "glm-5": Case("glm-5", 16384),
    "smollm2": Case("smollm2", 4096),
    "chats": Case("v2-lite", 4096, server=True),
}
Figures = dict[str, list[float]]


def files_of(model: str, folder: Path) -> tuple[Path, Path]:
    """The filler and the timed model, which is written if it is missing."""
    folder.mkdir(parents=True, exist_ok=True)
    filler, timed = folder / f"{model}-filler.gguf", folder / f"{model}.gguf"
    if not timed.exists():
        # This process must stay small, because its children inherit its peak of memory.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(WRITERS[model], timed).result()
    return write_random(filler, FILLERS[model]), timed


def bench(case: Case, folder: Path, flags: list[str], plugin: bool) -> tuple[Figures, Finished]:
    filler, timed = files_of(case.model, folder)
    models = f"{filler},{timed}" if case.depth else timed
    sizes = ["-p", PROMPT, "-n", STEPS, "-d", case.depth, "-r", case.repetitions]
    caches = ["-ctk", case.cache, "-ctv", case.cache]
    done = run([BIN / "llama-bench", "-m", models, *sizes, *caches, *flags, "-o", "json"], plugin)
    prefill, decode = (test["samples_ts"] for test in json.loads(done.output)[-2:])
    return {"prefill": prefill, "decode": decode, "memory": [done.peak_mib]}, done


def answer(server: Server, prompts: list[list[int]], steps: int) -> list[Any]:
    """Sends all prompts at once, each to a slot of its own."""
    common = {"n_predict": steps, "temperature": 0, "ignore_eos": True}
    bodies = [common | {"prompt": prompt, "id_slot": slot} for slot, prompt in enumerate(prompts)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(partial(server.ask, "/completion"), bodies))


def chat(case: Case, folder: Path, flags: list[str], plugin: bool) -> tuple[Figures, Finished]:
    filler, timed = files_of(case.model, folder)
    history = Random(0).choices(range(V2_LITE.vocabulary), k=case.depth)
    prompts = [[*history, slot] for slot in range(CHATS)]  # Each slot gets its own copy.
    with TemporaryDirectory() as states:
        flags = [*flags, "-c", str(CHATS * (case.depth + 256)), "--slot-save-path", states]
        flags += ["--no-cache-idle-slots"]  # Or the first request would evict the other slots.
        flags += ["--override-kv", "tokenizer.ggml.model=str:test"]  # The server needs one.
        with served(filler, flags, plugin) as server:
            answer(server, [history], 1)
            server.ask("/slots/0?action=save", {"filename": "state"})
        with served(timed, flags, plugin) as server:
            for slot in range(CHATS):
                server.ask(f"/slots/{slot}?action=restore", {"filename": "state"})
            answer(server, prompts, 4)  # This reads the weights into memory.
            start = time.perf_counter()
            answers = answer(server, prompts, STEPS)
            seconds = time.perf_counter() - start
    if any(each["timings"]["prompt_n"] > 1 for each in answers):
        raise RuntimeError("llama-server computed a prompt again, so this is no time of decoding.")
    return {"decode": [sum(each["tokens_predicted"] for each in answers) / seconds]}, server


def measure(case: Case, folder: Path, rounds: int, threads: int) -> dict[str, Any]:
    """Alternates the ways to run a case, and keeps every sample."""
    # llama.cpp refuses a quantised cache without flash attention.
    ways = [way for way in FLAGS if case.cache == "f16" or way != "-fa off"]
    samples: dict[str, Figures] = {way: {} for way in ways}
    kernels = ""
    for _ in range(rounds):
        for way in ways:
            flags = [*FLAGS[way], "-t", str(threads)]
            figures, done = (chat if case.server else bench)(case, folder, flags, way == "latenta")
            if way == "latenta":
                greeting = GREETING.search(done.log)
                if not greeting or not done.nodes()["ran"]:
                    raise RuntimeError(f"Attention did not run on latenta:\n{done.log[-3000:]}")
                kernels = greeting[1]
            for name, values in figures.items():
                samples[way].setdefault(name, []).extend(round(value, 2) for value in values)
            print(f"  {way}: {samples[way]}", flush=True)
        ways.reverse()
    machine = f"{threads} threads of {report.processor()}, with the `{kernels}` kernels"
    return vars(case) | {"machine": machine, "samples": samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="*", choices=CASES, default=CASES, help="with none, it only reports")
    add("--rounds", type=int, default=2, help="how often each way runs")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--depth", type=int, help="replaces each depth but 0, for a quick trial")
    add("--models", type=Path, default=ROOT / "build/llama/models", help="where they are kept")
    add("--json", type=Path, default=ROOT / "build/llama/bench.json")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.environ.pop("OMP_WAIT_POLICY", None)  # llama.cpp's threads spin by default.
    results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    for name in arguments.cases:
        case = CASES[name]
        if arguments.depth and case.depth:
            case = replace(case, depth=arguments.depth)
        print(f"{name}: {case}", flush=True)
        results[name] = measure(case, arguments.models, arguments.rounds, arguments.threads)
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    ordered = [results[name] for name in CASES if name in results]
    if not ordered:
        parser.error(f"{arguments.json} holds no results")
    print(report.table(ordered))


if __name__ == "__main__":
    main()
