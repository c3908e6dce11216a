"""Holds a compressed layer's caches to the order of their batches.

A window's pages are lent again as it slides, and a compressor's state is overwritten, so a batch is
only right on caches that have run none after it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch

from latenta.cache.rings import is_ring, refusing_repeats, save_or_restore
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches
from latenta.layer.history import Progress, is_replayed, is_tracked
from latenta.weights.compressed import CompressedWeights


def progress_of(op: str, caches: CompressedCaches, batch: CompressedBatch) -> Progress | None:
    """Returns None for a batch of the caller's own, or one that it has filled with another step."""
    if batch.origin is None or not is_tracked(caches.window):
        return None
    lengths, offsets = batch.seq_lens, batch.cu_seqlens_q
    if lengths.is_cpu and offsets.is_cpu:
        starts = [tokens.start for tokens, _ in batch.origin.sequences]
        fits = (lengths.shape, offsets.shape) == ((len(starts),), (len(starts) + 1,))
        if not fits:
            return None
        steps = zip(lengths.tolist(), pairwise(offsets.tolist()), strict=True)
        if [length - (end - begin) for length, (begin, end) in steps] != starts:
            return None
    return Progress(op, caches.window, batch.origin)


def require_latest(op: str, progress: Progress | None) -> None:
    if progress is not None and progress.is_ahead:
        raise ValueError(
            f"{op}: batch must not be older than the last that these caches have run, which has "
            "overwritten what it needs"
        )


def restore_states(caches: CompressedCaches, batch: CompressedBatch) -> None:
    """Lets an allocator's batch run again, in a compiled graph too, but not in a captured one."""
    long, seq_lens = batch.long_steps, batch.seq_lens
    if long is None or (is_replayed(caches.window) and not torch.compiler.is_compiling()):
        return
    table: Any = batch.state_table
    state: Any
    for state in (caches.state, caches.key_state):
        if is_ring(state, table, seq_lens, long.device):
            # A caller may have filled the batch with another step. The operator refuses bad pages.
            rows = long[:, 0].clamp(max=len(seq_lens) - 1)
            steps = torch.cat([long[:, 1:], seq_lens[rows, None]], 1)
            save_or_restore(state, table[rows, 0].clamp(0, len(state) - 1), steps)


@contextmanager
def in_order(
    op: str,
    weights: CompressedWeights,
    caches: CompressedCaches,
    batch: CompressedBatch,
    progress: Progress | None,
) -> Iterator[None]:
    """Encloses whatever writes a batch's tokens to the caches."""
    with ExitStack() as stack:
        if batch.origin is None:
            compressors = weights.compressor, weights.indexer and weights.indexer.compressor
            step = batch.state_table, batch.seq_lens, batch.cu_seqlens_q, weights.rate
            for state, each in zip((caches.state, caches.key_state), compressors, strict=True):
                if each is not None:
                    stack.enter_context(refusing_repeats(op, state, *step, each.overlap))
        elif progress is not None:
            # A batch that starts all of its sequences needs nothing of the caches.
            if any(tokens.start for tokens, _ in batch.origin.sequences):
                require_latest(op, progress)
            progress.go_back()
            stack.enter_context(progress)
        restore_states(caches, batch)
        yield
