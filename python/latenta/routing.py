"""Sends each sequence of a batch down the path that takes it fewer flops."""

from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from latenta.batch import Batch

# New tokens up to which sparse sequences are scored together.
FEW_TOKENS = 8


class Widths(NamedTuple):
    latent: int
    nope: int
    value: int
    top_k: int | None = None


class Path(Enum):
    ABSORBED = auto()  # Attends in the latent space
    FRESH = auto()  # Expands its keys, all of which are new
    CONTINUED = auto()  # Expands its keys, the earlier ones in chunks
    SPARSE = auto()  # Attends in the latent space, to the keys that an indexer chose


class Route(NamedTuple):
    """Sequences that run in one go. A continued one runs alone, as does a long sparse prefill."""

    path: Path
    sequences: list[int]
    tokens: slice | Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor


def path_for(new: int, length: int, causal: bool, widths: Widths) -> Path:
    """Counts multiply-adds for one head; the rope channels cost the same either way."""
    if widths.top_k is not None and length > widths.top_k:
        return Path.SPARSE
    pairs = new * length - (new * (new - 1) // 2 if causal else 0)
    projection = widths.latent * (widths.nope + widths.value)
    absorbed = new * projection + pairs * 2 * widths.latent
    expanded = length * projection + pairs * (widths.nope + widths.value)
    if new <= 1 or length == 0 or absorbed <= expanded:
        return Path.ABSORBED
    return Path.FRESH if causal and new == length else Path.CONTINUED


def routes_for(batch: Batch, widths: Widths) -> list[Route]:
    if batch.decode_only:
        whole = (batch.cu_seqlens_q, batch.seq_lens, batch.block_table)
        sparse = widths.top_k is not None and _longest(batch) > widths.top_k
        return [Route(Path.SPARSE if sparse else Path.ABSORBED, [], slice(None), *whole)]
    if widths not in batch.routes:
        batch.routes[widths] = _plan(batch, widths)
    routes: list[Route] = batch.routes[widths]
    return routes


def _longest(batch: Batch) -> int:
    """On a GPU, a decode step may be captured, and replayed with any lengths that fit."""
    return max(batch.lengths, default=0) if batch.slots.is_cpu else batch.capacity


def _plan(batch: Batch, widths: Widths) -> list[Route]:
    members: dict[Path, list[int]] = {path: [] for path in Path}
    for b, (new, length) in enumerate(zip(batch.new_tokens, batch.lengths, strict=True)):
        if new > 0:
            members[path_for(new, length, batch.causal, widths)].append(b)
    groups = [(path, members[path]) for path in (Path.ABSORBED, Path.FRESH) if members[path]]
    groups += [(Path.CONTINUED, [b]) for b in members[Path.CONTINUED]]
    if few := [b for b in members[Path.SPARSE] if batch.new_tokens[b] <= FEW_TOKENS]:
        groups.append((Path.SPARSE, few))
    groups += [(Path.SPARSE, [b]) for b in members[Path.SPARSE] if batch.new_tokens[b] > FEW_TOKENS]
    starts = [0, *accumulate(batch.new_tokens)]
    return [_route(batch, path, sequences, starts) for path, sequences in groups]


def _route(batch: Batch, path: Path, sequences: list[int], starts: list[int]) -> Route:
    offsets = [0, *accumulate(batch.new_tokens[b] for b in sequences)]
    tokens: slice | Tensor = slice(starts[sequences[0]], starts[sequences[-1] + 1])
    if starts[sequences[-1] + 1] - starts[sequences[0]] != offsets[-1]:
        runs = [torch.arange(starts[b], starts[b + 1], device="cpu") for b in sequences]
        tokens = torch.cat(runs).to(batch.slots.device)
    cu_seqlens_q = batch.cu_seqlens_q.new_tensor(offsets)
    return Route(
        path,
        sequences,
        tokens,
        cu_seqlens_q,
        batch.seq_lens[sequences],
        batch.block_table[sequences],
    )
