"""Holds each layer's caches to the order of their allocator's batches.

A window's pages are lent again as it slides, and a compressor's state is overwritten, so a batch is
only right on caches that have run the one before it and none after it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from latenta.cache.rings import is_ring, refusing_repeats, save_or_restore
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches, Origin
from latenta.weights.compressed import CompressedWeights

# On the window's tensor, so that it follows copies and pickles of the caches. It is a dict of plain
# numbers, which `torch.load` takes: the "allocator"; for each of its places, the last batch that
# the caches "have run"; and the tensor's "address" and "version" after that.
_PROGRESS = "_latenta_progress"


def start_progress(caches: CompressedCaches, allocator: int, places: int, batch: int) -> None:
    """The caches are taken to hold all steps up to `batch`."""
    progress = {"allocator": allocator, "have run": [batch] * places}
    setattr(_holder(caches), _PROGRESS, progress | _written(caches))


def _holder(caches: CompressedCaches) -> Tensor:
    return caches.window.operands().parts[0]


def _written(caches: CompressedCaches) -> dict[str, int]:
    holder = _holder(caches)
    version = 0 if holder.is_inference() else holder._version
    return {"address": holder.data_ptr(), "version": version}


def _have_run(caches: CompressedCaches, origin: Origin) -> list[int]:
    """Caches that the caller has made or filled are taken to be ready for this batch."""
    known, now = getattr(_holder(caches), _PROGRESS, {}), _written(caches)
    is_filled = known.get("address") == now["address"] and known["version"] != now["version"]
    if is_filled or known.get("allocator") != origin.allocator:
        start_progress(caches, origin.allocator, origin.places, origin.number)
    have_run: list[int] = getattr(_holder(caches), _PROGRESS)["have run"]
    return have_run


def _is_ordered(caches: CompressedCaches, batch: CompressedBatch) -> bool:
    if torch.compiler.is_compiling() or _is_captured(caches):
        return False
    return batch.origin is not None and batch.origin.describes(batch)


def require_latest(op: str, caches: CompressedCaches, batch: CompressedBatch) -> None:
    origin = batch.origin
    if origin and _is_ordered(caches, batch) and max(_have_run(caches, origin)) > origin.number:
        raise ValueError(
            f"{op}: batch must not be older than the last that these caches have run, which has "
            "overwritten what it needs"
        )


def restore_states(caches: CompressedCaches, batch: CompressedBatch) -> None:
    """Lets an allocator's batch run again, in a compiled graph too."""
    long, seq_lens = batch.long_steps, batch.seq_lens
    table: Any = batch.state_table
    if long is None or _is_captured(caches):
        return
    state: Any
    for state in (caches.state, caches.key_state):
        if is_ring(state, table, seq_lens, long.device):
            # A caller may have filled the batch with another step. The operator refuses bad pages.
            rows = long[:, 0].clamp(max=len(seq_lens) - 1)
            steps = torch.cat([long[:, 1:], seq_lens[rows, None]], 1)
            save_or_restore(state, table[rows, 0].clamp(0, len(state) - 1), steps)


@contextmanager
def in_order(
    op: str, weights: CompressedWeights, caches: CompressedCaches, batch: CompressedBatch
) -> Iterator[None]:
    """Around whatever writes a batch's tokens to the caches."""
    origin = batch.origin
    if origin is None:
        with ExitStack() as stack:
            compressors = weights.compressor, weights.indexer and weights.indexer.compressor
            for state, each in zip((caches.state, caches.key_state), compressors, strict=True):
                if each is not None:
                    step = batch.state_table, batch.seq_lens, batch.cu_seqlens_q
                    stack.enter_context(
                        refusing_repeats(op, state, *step, weights.rate, each.overlap)
                    )
            yield
        return
    if not _is_ordered(caches, batch):
        restore_states(caches, batch)
        yield
        return
    if any(start > 0 for _, start, _ in origin.sequences):
        require_latest(op, caches, batch)
    have_run = _begin(op, caches, origin)
    try:
        restore_states(caches, batch)
        yield
    finally:
        getattr(_holder(caches), _PROGRESS).update(_written(caches))
    for place, _, _ in origin.sequences:
        have_run[place] = origin.number


def _is_captured(caches: CompressedCaches) -> bool:
    """A captured step is replayed for other batches."""
    on_gpu = caches.window.latent.is_cuda and not torch.compiler.is_compiling()
    return on_gpu and torch.cuda.is_current_stream_capturing()


def _begin(op: str, caches: CompressedCaches, origin: Origin) -> list[int]:
    have_run = _have_run(caches, origin)
    for place, start, begun in origin.sequences:
        earlier = [number for number, first in begun if number < origin.number and first < start]
        if have_run[place] < max(earlier, default=-1):
            raise ValueError(
                f"{op}: caches must hold the {start} earlier tokens of a sequence in batch, but "
                "this layer did not finish their step; run that batch first, or free the sequence"
            )
    # An old batch that starts its sequences again may write to pages that later ones were lent.
    have_run[:] = [number if number <= origin.number else -1 for number in have_run]
    for _, start, begun in origin.sequences:
        if (origin.number, start) not in begun:
            begun.append((origin.number, start))
    return have_run
