"""Results as a table, as JSON and as a plot."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from latenta.bench.case import Result

# Raised only when a key changes its meaning or goes away; keys may be added at any time.
JSON_FORMAT = 1

_PROBED = (
    "int8 peak GFLOP/s",
    "bfloat16 peak GFLOP/s",
    "float32 peak GFLOP/s",
    "read GB/s",
    "copy GB/s",
)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"


def table(results: Sequence[Result]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    grid.add_column("case", overflow="fold")
    for heading in ("time", "spread", "of limit", "vs peer"):
        grid.add_column(heading, justify="right", no_wrap=True)
    grid.add_column("best peer", overflow="fold")
    for result in results:
        if result.time is None:
            continue
        peer = result.best_peer
        grid.add_row(
            result.name,
            duration(result.time.median),
            f"{result.time.spread:.0%}",
            f"{result.share:.0%} {str(result.bound)[0]}" if result.share else "",
            f"{peer[1]:.2f}x" if peer else "",
            peer[0] if peer else "",
        )
    return grid


def notes(results: Sequence[Result]) -> list[str]:
    lines = []
    if any(result.limit for result in results):
        lines.append(
            "The limit is set by arithmetic (a) or by memory (m). Probed beside each case:"
        )
    for unit in _PROBED:
        if probed := [result.figures[unit] for result in results if unit in result.figures]:
            lines.append(f"  {unit}: {min(probed):.0f} to {max(probed):.0f}")
    for result in results:
        figures = [
            f"{x:.{2 if x < 10 else 1}f} {unit}"
            for unit, x in result.figures.items()
            if unit not in _PROBED
        ]
        if figures:
            lines.append(f"{result.name}: {'; '.join(figures)}")
        times = {"latenta": result.time, **result.peers}
        for name, time in times.items():
            if result.limit and time and time.median < result.limit:
                lines.append(
                    f"warning: {result.name}: {name} beat the limit, so the probe was disturbed "
                    "or lacks instructions that it used"
                )
    return lines


def write_json(path: Path, machine: Mapping[str, object], results: Sequence[Result]) -> None:
    document = {"format": JSON_FORMAT, "machine": machine, "cases": [asdict(x) for x in results]}
    path.write_text(json.dumps(document, indent=2) + "\n")


def write_plot(path: Path, machine: Mapping[str, object], results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    rows = [(x.name, 100 * x.share, x.best_peer) for x in results if x.share and x.best_peer]
    figure = Figure(figsize=(9, 1.4 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    axes.barh([y - 0.2 for y in places], [share for _, share, _ in rows], 0.4, label="latenta")
    peers = [share / peer[1] for _, share, peer in rows]
    axes.barh([y + 0.2 for y in places], peers, 0.4, label="its best peer", color="silver")
    axes.set_yticks(places, [name for name, _, _ in rows], fontsize=8)
    axes.set_ylim(len(rows), -1)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_xlabel("% of the machine's limit")
    axes.set_title("{processor}, {isa} kernels, {threads} CPU threads".format_map(machine))
    figure.legend(loc="outside lower right", ncols=2)
    figure.savefig(path, dpi=110)
