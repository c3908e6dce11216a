"""Runs the manual's benchmarks on this machine, and writes their tables and plots into it.

The run is kept in docs/benchmarks.json. With --only-write, the manual is written from that file.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from latenta.bench import report
from latenta.bench.case import Result, Timing
from llama import report as llama_report

ROOT = Path(__file__).resolve().parents[1]
RUN = ROOT / "docs/benchmarks.json"
PARTS = ROOT / "build/bench-manual"
TIMES = "\N{MULTIPLICATION SIGN}"
Run = dict[str, Any]

# Each of these lists the cases of `latenta bench` in one table.
MODELS = [
    "whole model smollm2 prefill L=1024",
    "whole model smollm2 16 tokens L=1024",
    "whole model smollm2 16 tokens L=1024 int8",
    "whole model v2-lite prefill L=512",
    "whole model v2-lite decode L=2048",
]
KERNELS = [
    *(f"mla_decode B=1 H={x}" for x in ("16 L=4096", "16 L=32768", "16 L=32768 fp16")),
    *(f"mla_decode B=1 H={x}" for x in ("20 L=32768", "20 L=32768 fp16", "128 L=4096")),
    *(f"mla_decode B=1 H=16 L=4096 {x}" for x in ("queries=2", "queries=4", "page=1")),
    *(f"mla_decode B=1 H=16 L=32768 cache={x}" for x in ("fp8", "int8", "int8 integers")),
    *(f"mla_decode B=1 H=16 L=32768 cache={x}" for x in ("q8_0", "q8_0 integers")),
    *(f"mla_decode B=1 H={x} rounded" for x in ("16 L=4096", "128 L=4096")),
    *(f"paged_attention B=8 H={x} L=4096" for x in ("28/4", "32/8", "9/3")),
    *(f"varlen_attention one query B=8 H={x} L=4096" for x in ("28/4", "32/8", "9/3")),
    "varlen_attention L=2048",
    "varlen_attention L=2048 rounded",
    "varlen_attention L=8192 window=512",
    "index_scores B=1 L=32768",
    "topk_indices B=1 L=131072",
    "sparse_mla B=1 L=32768",
    *(f"mla_preprocess V3 T={n}" for n in (1, 128)),
    *(f"project T={n}" for n in (1, 8, 128)),
    *(f"project T={n} weights=fp8" for n in (1, 2, 4, 8, 16)),
    *(f"project T={n} weights=int8" for n in (1, 128)),
    *(f"bmm_transpose T={x}" for x in ("1 dense=N", "1 dense=K", "32 dense=K")),
    *(f"bmm_transpose_fp8 T={n}" for n in (1, 32)),
    "mrope T=4096 chunks",
    "layer decode L=4096",
    "layer prefill L=2048",
    *(f"V4 sparse decode L={n} weights=fp8" for n in (4096, 131072)),
    "2 ranks decode L=131072",
]
VENDORS = [
    *(f"ascend {x} T=128" for x in ("mla_preprocess", "batch_matmul_transpose NZ", "npu_mrope")),
    *(f"ascend attention {x}" for x in ("prefill T=128", "MLA NZ L=4096", "H=28/4 L=4096")),
    "ascend npu_attention_update T=128",
    *(f"aiter {x} T=128" for x in ("flash_attn_varlen_func", "product e4m3fn")),
]
FIGURES = [
    "whole model fp8 checkpoint memory",
    "whole model padded prefill memory",
    "whole model pause in a stream",
    "model generate_batch B=8 L=2048",
    "layer overhead tiny",
]
HEADLINES = {
    "whole model smollm2 prefill L=1024": "SmolLM2-135M, a prompt of 1K",
    "whole model smollm2 16 tokens L=1024": "SmolLM2-135M, decode at 1K",
    "whole model smollm2 16 tokens L=1024 int8": "The same with int8 weights",
    "whole model v2-lite prefill L=512": "V2-Lite's shape, a prompt of 512",
    "whole model v2-lite decode L=2048": "V2-Lite's shape, decode at 2K",
}


def measure(rounds: int, engine: Path) -> Run:
    """Each part runs in a process of its own. If one fails, PARTS still has the earlier ones."""
    bench = [sys.executable, "-m", "latenta", "bench", "--exact", "--no-compile"]
    commands: dict[str, list[str | Path]] = {
        "vllm": [engine / "bin/python", ROOT / "tools/bench_vllm.py"],
        "llama": [sys.executable, ROOT / "tools/bench_llama.py"],
        "latenta": [*bench, f"--rounds={rounds}", *MODELS, *KERNELS, *VENDORS, *FIGURES],
    }
    # vLLM's environment has peers of its own, and its programs must be found.
    own = {"PYTHONPATH": "", "PATH": f"{engine / 'bin'}:{os.environ['PATH']}"}
    PARTS.mkdir(parents=True, exist_ok=True)
    parts = {}
    for name, command in commands.items():
        file, environment = PARTS / f"{name}.json", os.environ | own if name == "vllm" else None
        subprocess.run([*map(str, command), "--json", file], check=True, env=environment)
        parts[name] = json.loads(file.read_text())
    return dict(parts["latenta"], llama=parts["llama"], vllm=parts["vllm"]["cases"])


def result_of(case: dict[str, Any]) -> Result:
    time = case["time"] and Timing(**case["time"])
    peers = {name: Timing(**each) for name, each in case["peers"].items()}
    members: dict[str, Any] = case | {"time": time, "peers": peers}
    return Result(**members)


def table(head: str, rows: Iterable[Iterable[str]]) -> str:
    """A heading that starts with ">" is aligned to the right."""
    names = head.split("|")
    marks = ["--:" if name.startswith(">") else "---" for name in names]
    lines = [[name.lstrip(">") for name in names], marks, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratios_of(result: Result) -> dict[str, float]:
    """Gives its speed over its best peer's, and over that of each other path that it names."""
    best = dict(filter(None, [result.best_peer]))
    shown = {x.removeprefix("x over "): y for x, y in result.figures.items() if "x over" in x}
    return best | {name: x for name, x in shown.items() if name not in result.peers}


def timed(results: Iterable[Result]) -> str:
    def row(result: Result) -> list[str]:
        assert result.time is not None
        share = f"{result.share:.0%} {str(result.bound)[0]}" if result.share else ""
        ratios = "; ".join(f"{x:.2f}{TIMES} {name}" for name, x in ratios_of(result).items())
        time = report.duration(result.time.median).replace("us", "µs")
        name = result.name.removeprefix("whole model ")
        return [name, time, f"{result.time.spread:.0%}", share, ratios]

    return table("Case|>Time|>Spread|>Of limit|Speed against", map(row, results))


def figures(results: Iterable[Result]) -> str:
    def listed(result: Result) -> str:
        text = "; ".join(f"{x:.{2 if x < 10 else 0}f} {y}" for y, x in result.figures.items())
        return re.sub(" x$", TIMES, text)

    return table(
        "Case|Figures", ([x.name.removeprefix("whole model "), listed(x)] for x in results)
    )


def losses(results: Iterable[Result]) -> str:
    """A tenth is within this machine's noise."""
    rows = [
        [result.name, f"{ratio:.2f}{TIMES} {name}"]
        for result in results
        for name, ratio in ratios_of(result).items()
        if ratio < 0.9
    ]
    return table("Case|Speed against", rows)


def headlines(run: Run, results: dict[str, Result], engine: dict[str, Result]) -> str:
    rows = []
    for phase, name in llama_report.PHASES.items():
        stock, ours = llama_report.speeds(run["llama"]["16k"], phase)
        rows.append(("llama.cpp", f"V2-Lite's shape in Q4_0, {name.lower()} at 16K", ours / stock))
    rows += [("transformers", y, min(ratios_of(results[x]).values())) for x, y in HEADLINES.items()]
    for phase, name in (("prefill", "a prompt of 4K"), ("decode step", "decode at 4K")):
        ratio = min(ratios_of(engine[f"engine {phase} B=1 L=4096"]).values())
        rows.append(("vLLM", f"V2-Lite's attention, {name}", ratio))
    cells = ([host, case, f"{ratio:.1f}{TIMES}"] for host, case, ratio in rows)
    return table("In|Whole model|>Against its fastest setting", cells)


def blocks_of(run: Run) -> dict[str, str]:
    results = {case["name"]: result_of(case) for case in run["cases"]}
    engine = {case["name"]: result_of(case) for case in run["vllm"]}
    probed = "; ".join(x.strip() for x in report.notes([*results.values()]) if x.startswith("  "))
    machine = "{threads} threads of {processor}, with the `{isa}` kernels".format_map(
        run["machine"]
    )
    stock, ours = llama_report.speeds(run["llama"]["16k"], "decode")

    def of(names: list[str]) -> list[Result]:
        return [results[name] for name in names]

    return {
        "machine": f"These ran on {machine} and torch {run['machine']['torch']}.",
        "probes": f"Its probes gave {probed}.",
        "headlines": f"On {machine}:\n\n{headlines(run, results, engine)}",
        "llama headline": f"At a context of 16K, a model of DeepSeek-V2-Lite's shape then decodes "
        f"**{ours / stock:.1f}{TIMES} as fast** on two cores.",
        "llama": llama_report.table([*run["llama"].values()]),
        "transformers": timed(of(MODELS)),
        "vllm": timed(engine.values()),
        "kernels": timed(of(KERNELS)),
        "vendors": timed(of(VENDORS)),
        "figures": figures(of(FIGURES)),
        "losses": losses([*of(MODELS + KERNELS), *engine.values()]),
    }


def filled(page: str, blocks: dict[str, str]) -> str:
    """Replaces what stands between each `<!-- figures: name -->` and the next `<!-- end -->`."""
    marked = re.compile(r"(<!-- figures: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda x: f"{x[1]}\n{blocks[x[2]]}\n\n{x[3]}", page)


def write_manual(run: Run) -> None:
    for page in (ROOT / "README.md", ROOT / "docs/benchmarks.md"):
        page.write_text(filled(page.read_text(), blocks_of(run)))
    kernels = [result_of(case) for case in run["cases"] if case["name"] in KERNELS]
    report.write_plot(ROOT / "docs/benchmarks.png", run["machine"], kernels)
    curve = [run["llama"][name] for name in ("0", "4k", "8k", "16k")]
    llama_report.plot(curve, ROOT / "docs/llama-cpp.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only-write", action="store_true", help="measure nothing")
    add("--rounds", type=int, default=7, help="of `latenta bench` (default: 7)")
    add("--engine", type=Path, default=ROOT / "build/vllm-engine", help="vLLM's environment")
    arguments = parser.parse_args()
    if not arguments.only_write:
        RUN.write_text(json.dumps(measure(arguments.rounds, arguments.engine), indent=1) + "\n")
    write_manual(json.loads(RUN.read_text()))


if __name__ == "__main__":
    main()
