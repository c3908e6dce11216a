"""Time each operator against the machine's limit and against its peers."""

import argparse
import os
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from latenta.bench import (
    attention_cases,
    compressed_cases,
    family_cases,
    gpu_cases,
    headline_cases,
    layer_cases,
    model_cases,
    paged_cases,
    parallel_cases,
    plain_cases,
    projection_cases,
    quantised_cases,
    report,
    rope_cases,
    scaling_cases,
    sparse_cases,
    vendor_cases,
)
from latenta.bench.case import Case, Result
from latenta.bench.measure import DisagreementError, run_race
from latenta.cli.common import (
    CommandError,
    add_device,
    at_least,
    introduce_machine,
    need_package,
    open_console,
)

CASES = [
    *attention_cases.CASES,
    *projection_cases.CASES,
    *quantised_cases.CASES,
    *sparse_cases.cases("cpu", 1),
    *rope_cases.CASES,
    *layer_cases.CASES,
    *family_cases.CASES,
    *compressed_cases.CASES,
    *scaling_cases.CASES,
    *plain_cases.CASES,
    *model_cases.CASES,
    *paged_cases.CASES,
    *vendor_cases.CASES,
    *parallel_cases.CASES,
    *headline_cases.cases("cpu", 1),
]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "filters",
        nargs="*",
        metavar="FILTER",
        help="run the cases whose name contains any of these",
    )
    add_device(parser)
    add("--exact", action="store_true", help="each filter is the whole name of a case")
    add("--list", action="store_true", help="name the cases without running them")
    add("--rounds", type=at_least(3), default=15, help="turns for each contender (default: 15)")
    add("--no-compile", action="store_true", help="leave out the torch.compile peers")
    add("--json", type=Path, metavar="FILE", help="write all figures to a file")
    add("--keep-partial", action="store_true", help="write the JSON anew after each case")
    add("--plot", type=Path, metavar="FILE", help="draw the results; .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    console = open_console()
    cases = _select(gpu_cases.CASES if options.device == "cuda" else CASES, options)
    if options.list:
        console.print("\n".join(case.name for case in cases))
        return 0
    _check_outputs(options)
    machine = introduce_machine(console, options.device)
    if find_spec("transformers") is None and any(case.needs_transformers for case in cases):
        console.print("Skipping the cases that compare with transformers, which is not installed.")
        cases = [case for case in cases if not case.needs_transformers]

    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # 5.17 has no other name
    results: list[Result] = []
    try:
        for result in _measure(cases, options):
            results.append(result)
            if options.json and options.keep_partial:
                report.write_json(options.json, machine, results)
    except DisagreementError as error:
        raise CommandError(error) from error
    finally:
        # What was measured is shown after an interruption too.
        if any(result.time for result in results):
            console.print(report.table(results))
        console.print("\n".join(report.notes(results)))
    if options.json:
        report.write_json(options.json, machine, results)
    if options.plot:
        report.write_plot(options.plot, machine, results)
    return 0


def _select(cases: list[Case], options: argparse.Namespace) -> list[Case]:
    filters: list[str] = options.filters

    def matches(text: str, case: Case) -> bool:
        return text == case.name if options.exact else text.lower() in case.name.lower()

    for text in filters:
        if not any(matches(text, case) for case in cases):
            raise CommandError(f"the filter {text!r} matches no case; --list names them")
    return [case for case in cases if not filters or any(matches(text, case) for text in filters)]


def _check_outputs(options: argparse.Namespace) -> None:
    """A run takes minutes, so a file that cannot take its figures is refused first."""
    paths = {flag: getattr(options, flag) for flag in ("json", "plot") if getattr(options, flag)}
    for flag, path in paths.items():
        target = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
            raise CommandError(f"--{flag} must be a file that can be written, got {path}")
    if len({x.stat()[1:3] if x.exists() else x.resolve() for x in paths.values()}) < len(paths):
        raise CommandError(f"--json and --plot must be two files, got {options.json} for both")
    if options.plot:
        if options.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise CommandError(f"--plot must end in one of {PLOT_SUFFIXES}, got {options.plot}")
        need_package("matplotlib", "--plot")


def _measure(cases: list[Case], options: argparse.Namespace) -> Iterator[Result]:
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    # Redrawn only between cases: a thread that animates it would disturb them.
    progress = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    with progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=case.name, refresh=True)
            if not options.no_compile:
                torch.compiler.reset()
            try:
                yield _run_case(case, options)
            except torch.OutOfMemoryError:
                progress.console.print(f"Skipping {case.name}, which this GPU has no room for.")


def _run_case(case: Case, options: argparse.Namespace) -> Result:
    prepared = case.prepare()
    if isinstance(prepared, Result):
        return prepared
    return run_race(
        case.name, prepared, rounds=options.rounds, compile_peers=not options.no_compile
    )
