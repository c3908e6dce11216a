"""Turns the results of tools/bench_llama.py into a table and a plot."""

import platform
import re
from pathlib import Path
from statistics import median
from typing import Any

Result = dict[str, Any]

MODELS = {"v2-lite": "V2-Lite", "glm-5": "GLM-5's attention", "smollm2": "SmolLM2-135M"}
PHASES = {"decode": "Decode", "prefill": "Prefill of 512"}


def processor() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return name[1] if name else platform.machine()


def speeds(result: Result, phase: str) -> tuple[float, float]:
    """The median of llama.cpp's faster way, and that of the plug-in."""
    medians = {way: median(figures[phase]) for way, figures in result["samples"].items()}
    ours = medians.pop("latenta")
    return max(medians.values()), ours


def _row(result: Result) -> list[str]:
    samples = result["samples"]
    name = MODELS[result["model"]] + (", four chats at once" if result["server"] else "")
    cells = [name, result["cache"], f"{result['depth']:,}"]
    for phase in PHASES:
        if phase in samples["latenta"]:
            stock, ours = speeds(result, phase)
            cells.append(
                f"{stock:.1f} → {ours:.1f} (**{ours / stock:.2f}\N{MULTIPLICATION SIGN}**)"
            )
        else:
            cells.append("")
    if "memory" not in samples["latenta"]:
        return [*cells, ""]
    more = max(samples["latenta"]["memory"]) - max(samples["-fa on"]["memory"])
    return [*cells, f"{round(more):+} MiB"]


def table(results: list[Result]) -> str:
    head = ["Model", "Cache", "Depth", *PHASES.values(), "Peak memory"]
    rows = [head, ["---"] * 2 + ["--:"] * 4, *map(_row, results)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    depths = [result["depth"] for result in results]
    for index, (phase, title) in enumerate(PHASES.items()):
        axes = figure.add_subplot(1, 2, index + 1)
        stock, ours = zip(*(speeds(result, phase) for result in results), strict=True)
        axes.plot(depths, ours, "o-", color="#1f6feb", label="With latenta")
        axes.plot(depths, stock, "s--", color="#6e7781", label="llama.cpp alone")
        axes.set(title=title, xlabel="Tokens in the cache", ylabel="Tokens a second", xticks=depths)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "latenta"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
