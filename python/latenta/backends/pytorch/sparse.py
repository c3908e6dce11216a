"""The operators of sparse attention. None waits for the device."""

import math
from collections.abc import Iterator
from typing import Any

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
_COUNT = fault("sparse_mla", "counts had a count outside indices, so its rows are NaN")
_SLOT = fault("sparse_mla", "indices had a slot past the cache's end, so its rows are NaN")


def _chunks(tokens: int, values_each: int) -> Iterator[slice]:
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
    for own in _chunks(tokens, len(j) * (heads + width)):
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


def sparse_mla(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    indices: Tensor,
    counts: Tensor | None,
    sink: Tensor | None,
    scale: float,
    round_probabilities: bool,
    batch_invariant: bool,
    max_logits: Tensor | None,
    out: Tensor,
    lse: Tensor,
    **_: Any,
) -> None:
    tokens, k = indices.shape
    slots = pad(indices.long(), (0, int(k == 0)), value=-1)
    seen = slots >= 0
    bad = seen.new_zeros(tokens)
    if counts is not None:
        bad = report(_COUNT, (counts < 0) | (counts > k))
        seen &= torch.arange(slots.shape[1], device=out.device) < counts[:, None]
    bad = bad | report(_SLOT, (seen & (slots >= cache.pages * cache.page_size)).any(1))
    seen &= ~bad[:, None]
    # A product's bits may depend on how many are batched.
    values_each = CHUNK_VALUES if batch_invariant else k * (cache.latent_dim + out.shape[1])
    for own in _chunks(tokens, values_each):
        places = slots[own] // cache.page_size, slots[own] % cache.page_size
        latent, rope = rows_at(cache, seen[own], *places)
        scores = (q_latent[own].float() * scale) @ latent.mT
        scores += (q_rope[own].float() * scale) @ rope.float().mT
        scores = scores.where(seen[own, None], -math.inf)
        scores.masked_fill_(bad[own, None, None], math.nan)
        lse[own] = scores.logsumexp(2)
        values = scores.softmax(2) @ latent
        if sink is not None:
            values *= (lse[own] - sink).sigmoid()[..., None]
        out[own] = values.masked_fill_(lse[own, :, None] == -math.inf, 0)
        if max_logits is not None:
            max_logits[own] = scores.amax(2)
