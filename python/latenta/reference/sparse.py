import math
from itertools import pairwise

import torch
from torch import Tensor

from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache, as_key_cache
from latenta.reference.attention import attend, pack, with_sink
from latenta.reference.cache import read_cache, read_sequence


def index_scores(
    q: Tensor,
    head_weights: Tensor,
    key_cache: LatentCache | Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    visible: Tensor | None = None,
    first_visible: Tensor | None = None,
) -> Tensor:
    cache = as_key_cache("index_scores", key_cache, q.dtype)
    scores = q.new_full(
        (len(q), block_table.shape[1] * cache.page_size), -math.inf, dtype=torch.float64
    )
    offsets = range(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    for b, (begin, end) in enumerate(pairwise(offsets)):
        keys = read_sequence(cache, block_table[b], int(seq_lens[b])).latent
        for t in range(begin, end):
            seen = keys[: max(len(keys) - (end - 1 - t), 0)] if causal else keys
            scores[t, : len(seen)] = head_weights[t].double() @ (q[t].double() @ seen.T).relu()
    j = torch.arange(scores.shape[1], device=q.device)
    if visible is not None:
        scores.masked_fill_(j >= visible[:, None], -math.inf)
    if first_visible is not None:
        scores.masked_fill_(j < first_visible[:, None], -math.inf)
    return scores / math.sqrt(max(q.shape[1] * q.shape[2], 1))


def topk_indices(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    out = scores.new_full((len(scores), k), -1, dtype=torch.int32)
    for t, length in enumerate(lengths.tolist()):
        best = scores[t, :length].double().argsort(descending=True, stable=True)[:k]
        out[t, : len(best)] = best.sort().values
    return out


def sparse_mla(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    sink: Tensor | None = None,
    max_logits: Tensor | None = None,
) -> AttentionState:
    q, states = torch.cat([q_latent, q_rope], dim=2), []
    for t, row in enumerate(indices):
        slots = row if counts is None else row[: int(counts[t])]
        keys = torch.cat(read_cache(cache, slots[slots >= 0]), 1)
        states.append(
            attend(q[t : t + 1], keys[:, None], keys[:, None, : cache.latent_dim], scale, False)
        )
        if max_logits is not None:
            max_logits[t] = (scale * q[t].double() @ keys.T).amax(1) if len(keys) else -math.inf
    return with_sink(pack(states, q, cache.latent_dim), sink)
