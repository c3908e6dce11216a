"""Runs a function on several one-thread ranks of this machine, over gloo on loopback."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]


def _run_rank(
    body: Callable[[], object], rank: int, ranks: int, folder: Path, timeout: float
) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        store = FileStore(str(folder / "store"), ranks)
        store.set(f"started {rank}", "")
        store.wait([f"started {other}" for other in range(ranks)])  # Starting may take longer.
        limit = timedelta(seconds=timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=limit)
        outcome = body()
    except Exception as error:
        outcome = RuntimeError(f"rank {rank}: {''.join(traceback.format_exception(error))}")
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    if dist.is_initialized():
        dist.destroy_process_group()


def run_ranks(
    body: Callable[[], object], ranks: int, *, timeout: float = 120, deadline: float = 1800
) -> list[Any]:
    """Each rank's result; None from one that died. `timeout` is the group's, in seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as name:
        folder, end = Path(name), time.monotonic() + deadline
        processes = [
            context.Process(
                target=_run_rank, args=(body, rank, ranks, folder, timeout), daemon=True
            )
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(end - time.monotonic(), 0))
            if any(process.is_alive() for process in processes):
                raise TimeoutError(f"the ranks did not finish within {deadline} seconds")
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        files = [folder / str(rank) for rank in range(ranks)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    if failures := [str(x) for x in outcomes if isinstance(x, RuntimeError)]:
        raise RuntimeError("\n".join(failures))
    return outcomes
