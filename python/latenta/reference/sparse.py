import math
from itertools import pairwise

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache, as_key_cache
from latenta.reference.cache import read_sequence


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
