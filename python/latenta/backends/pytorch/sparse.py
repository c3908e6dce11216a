"""The operators that choose keys for sparse attention. None waits for the device."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta.backends.flags import fault, report, report_offsets
from latenta.backends.pytorch.cache import picked, rows_at, sequences_of
from latenta.cache.paged import LatentCache

CHUNK_VALUES = 1 << 25  # Gathered at once

_OFFSETS = fault("index_scores", "cu_seqlens_q did not rise from 0 to the number of queries")
_LENGTH = fault("index_scores", "seq_lens had a length that block_table or out cannot hold")
_PAGE = fault("index_scores", "block_table had a page outside key_cache, so its scores are NaN")
_TOPK_LENGTH = fault("topk_indices", "lengths had a length outside scores, so its row is -1")


def chunks(tokens: int, values_each: int) -> Iterator[slice]:
    size = max(CHUNK_VALUES // max(values_each, 1), 1)
    return (slice(first, first + size) for first in range(0, tokens, size))


def index_scores(
    q: Tensor,
    head_weights: Tensor,
    key_cache: LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    causal: bool,
    out: Tensor,
    visible: Tensor | None,
    first_visible: Tensor | None,
) -> None:
    cache, table, offsets, (tokens, heads, width) = key_cache, block_table, cu_seqlens_q, q.shape
    b = sequences_of(offsets, tokens, q)
    known = b < len(table)
    sees = picked(seq_lens, known, b).long()
    most = min(table.shape[1] * cache.page_size, out.shape[1])
    bad = report(_LENGTH, (sees < 0) | (sees > most))
    if offsets is not None:
        bad = bad | report_offsets(_OFFSETS, offsets, tokens)
        if causal:
            sees -= picked(offsets, known, b + 1) - 1 - torch.arange(tokens, device=q.device)
    sees = sees if visible is None else sees.minimum(visible)
    j = torch.arange(out.shape[1], device=q.device)
    for own in chunks(tokens, len(j) * (heads + width)):
        seen = (j < sees[own, None]) & ~bad[own, None]
        if first_visible is not None:
            seen &= j >= first_visible[own, None]
        page = picked(table, seen, b[own, None], j // cache.page_size)
        lost = report(_PAGE, seen & ((page < 0) | (page >= cache.pages)))
        rows, _ = rows_at(cache, seen & ~lost, page, j % cache.page_size)
        scores = head_weights[own, None].float() @ (q[own].float() @ rows.mT).relu_()
        scores = (scores[:, 0] / math.sqrt(max(heads * width, 1))).where(seen, -math.inf)
        out[own] = scores.masked_fill_(lost | bad[own, None], math.nan)


def topk_indices(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    width, k = scores.shape[1], out.shape[1]
    lengths = lengths.masked_fill(report(_TOPK_LENGTH, (lengths < 0) | (lengths > width)), 0)
    inside = torch.arange(width, device=out.device) < lengths[:, None]
    # A GPU sorts by bits, which would tell -0 from 0 and one NaN from another.
    ranked = (scores.float() + 0).masked_fill_(scores.isnan(), math.nan).where(inside, -math.inf)
    best = ranked.argsort(dim=1, descending=True, stable=True)[:, :k].sort(1).values
    out.copy_(pad(best.where(best < lengths[:, None], -1), (0, k - best.shape[1]), value=-1))
