"""Protects a compressor's state from a step that runs twice.

The state is a ring of each sequence's last tokens. A step that is longer than the ring's spare rows
overwrites the rows that it has read, so a second run would read its own tokens in their place. What
is recorded here is kept on the state tensor, and so follows its copies and pickles.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import INDEX_DTYPES

_SAVED, _OVERWRITTEN = "_latenta_saved", "_latenta_overwritten"
_CPU = torch.device("cpu")


def with_backup(state: Tensor) -> Tensor:
    """Gives `state` [pages, rows, width] a backup of each page, and the step that it is from."""
    if not hasattr(state, _SAVED):
        with torch.inference_mode(False):
            steps = state.new_full((len(state), 3), -1, dtype=torch.int64)
            setattr(state, _SAVED, (state.new_zeros(state.shape), steps))
    return state


def save_or_restore(state: Tensor, pages: Tensor, steps: Tensor) -> None:
    """Saves these pages before the first run of their `steps` [M, 3], and restores them later."""
    if not torch.compiler.is_compiling():
        with_backup(state)
    elif not hasattr(state, _SAVED):
        return
    saved, saved_steps = getattr(state, _SAVED)
    is_repeat = (saved_steps[pages] == steps).all(1)
    rows = saved[pages].where(is_repeat[:, None, None], state[pages])
    # In this order, an interruption between any two writes loses nothing.
    saved[pages] = rows
    saved_steps[pages] = steps
    state[pages] = rows


@contextmanager
def refusing_repeats(
    op: str, state: Any, table: Any, seq_lens: Any, cu_seqlens_q: Any, rate: int, overlap: bool
) -> Iterator[None]:
    """Around a step on the caller's own pages. Only on a CPU can its lengths be read for free."""
    can_read = type(state) is Tensor and is_ring(state, table, seq_lens, _CPU)
    if not (can_read and _has_indices(cu_seqlens_q, len(table) + 1, _CPU)):
        yield
        return
    ring, starts = state.shape[1] * table.shape[1], {}
    lengths, offsets = seq_lens.tolist(), cu_seqlens_q.tolist()
    for b, (length, (first, end)) in enumerate(zip(lengths, pairwise(offsets), strict=True)):
        start = length - (end - first)
        needed = min(start, start % max(rate, 1) + rate * overlap)
        if needed > 0 and needed + end - first > ring:
            starts[tuple(table[b].clamp(0, len(state) - 1).tolist()), start] = b

    for key, (before, after) in vars(state).get(_OVERWRITTEN, {}).items():
        if key in starts and not before.equal(after) and state[list(key[0])].equal(after):
            raise ValueError(
                f"{op}: state must hold the tokens before position {key[1]} of sequence "
                f"{starts[key]}, but an earlier run of this step has overwritten them"
            )
    befores = {key: state[list(key[0])] for key in starts}
    try:
        yield
    finally:
        vars(state).pop(_OVERWRITTEN, None)
        if befores:
            overwritten = {key: (before, state[list(key[0])]) for key, before in befores.items()}
            setattr(state, _OVERWRITTEN, overwritten)


def is_ring(state: Any, table: Any, seq_lens: Any, device: torch.device) -> bool:
    """Whether these fit together on `device`. If not, the operator refuses one of them by name."""
    return (
        all(isinstance(x, Tensor) and x.device == device for x in (state, table, seq_lens))
        and (state.dim(), table.dim()) == (3, 2)
        and min(len(state), *table.shape) > 0
        and table.dtype in INDEX_DTYPES
        and _has_indices(seq_lens, len(table), device)
    )


def _has_indices(tensor: Any, count: int, device: torch.device) -> bool:
    is_there = isinstance(tensor, Tensor) and tensor.device == device
    return is_there and tensor.dtype in INDEX_DTYPES and tensor.shape == (count,)
