"""The operators of sparse attention: score all keys, choose the best, attend to those."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from latenta._core.arguments import (
    Renamed,
    allow,
    require,
    require_memory,
    require_size,
    result,
)
from latenta._core.types import AttentionState
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, as_key_cache
from latenta.cache.segment import Segment
from latenta.ops.attention_call import attend

_index_scores = register("index_scores")
_topk_indices = register("topk_indices")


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
    out: Tensor | None = None,
) -> Tensor:
    """(H * D)^-1/2 * sum_h head_weights[t,h] * relu(q[t,h] . key[s]); -inf for a key not seen.

    Args:
        q: [T, H, D], in the cache's dtype.
        head_weights: [T, H].
        key_cache: A cache whose latent is the key, with R = 0; a tensor [pages, page_size, D]; or
            the bytes that `LatentCache.from_planar` takes.
        block_table, seq_lens, cu_seqlens_q, causal: As in `mla_decode`.
        first_visible, visible: [T]. A token sees only the keys in that range.
        out: A float32 tensor [T, N] to write the result to, at least as wide as the longest
            sequence. By default N is all that `block_table` can hold.
    """
    op = "index_scores"
    require(op, Tensor, q=q, head_weights=head_weights, block_table=block_table, seq_lens=seq_lens)
    require(op, bool, causal=causal)
    allow(op, Tensor, cu_seqlens_q=cu_seqlens_q, visible=visible, first_visible=first_visible)
    cache = as_key_cache(op, key_cache, q.dtype)
    shape = (*q.shape[:1], *(pages * cache.page_size for pages in block_table.shape[-1:]))
    out = result(op, "out", out, q, shape, torch.float32)
    with Renamed(op, {"cache.latent": "key_cache"}):
        _index_scores(
            (out,),
            q=q,
            head_weights=head_weights,
            key_cache=cache,
            block_table=block_table,
            seq_lens=seq_lens,
            cu_seqlens_q=cu_seqlens_q,
            causal=causal,
            out=out,
            visible=visible,
            first_visible=first_visible,
        )
    return out


def topk_indices(scores: Tensor, lengths: Tensor, k: int, *, out: Tensor | None = None) -> Tensor:
    """The places of the k highest of each row's first `lengths[t]` scores, rising, then -1.

    Ties go to the lower place, and -0 ties with 0. Every NaN ranks above infinity, as in
    `torch.topk`, so that a fault is not hidden.

    Args:
        scores: [T, N].
        out: An int32 tensor [T, k] to write the result to.
    """
    op = "topk_indices"
    require(op, Tensor, scores=scores, lengths=lengths)
    require_size(op, 0, k=k)
    require_memory(op, scores.device, 4 * k * sum(scores.shape[:1]), k=k)
    out = result(op, "out", out, scores, (*scores.shape[:1], k), torch.int32)
    if out.dim() == 2 and out.shape[1] != k:
        raise ValueError(f"{op}: out must have shape [T, k={k}], got {list(out.shape)}")
    _topk_indices((out,), scores=scores, lengths=lengths, out=out)
    return out


def sparse_mla(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    visible: Tensor | None = None,
    first_visible: Tensor | None = None,
    hide: Tensor | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    segments: Sequence[Segment] = (),
    q_scale: Tensor | None = None,
    round_probabilities: bool = False,
    integer_products: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | Literal[False] | None = None,
    max_logits: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    bias_slopes: Tensor | None = None,
) -> AttentionState:
    """`mla_decode` over each token's own slots.

    Each token is a sequence, so there is no causal mask. The other masks, and `bias`, count the
    places in a token's list. The other keywords are those of `mla_decode`.

    Args:
        indices: [T, k] slots. A negative one is none, and a repeated one counts again.
        counts: [T]. A row's indices from its count on are never read.
        hide: [T or 1, 1, k].
        bias: [T or 1, H or 1, 1, k].
    """
    return attend(
        "sparse_mla",
        scale,
        segments,
        out,
        lse,
        out_dtype,
        q_latent=q_latent,
        q_rope=q_rope,
        cache=cache,
        indices=indices,
        counts=counts,
        visible=visible,
        first_visible=first_visible,
        hide=hide,
        window=window,
        sink=sink,
        q_scale=q_scale,
        round_probabilities=round_probabilities,
        integer_products=integer_products,
        batch_invariant=batch_invariant,
        max_logits=max_logits,
        bias=bias,
        softcap=softcap,
        bias_slopes=bias_slopes,
    )
