"""The operators of sparse attention: score all keys, choose the best, attend to those."""

import torch
from torch import Tensor

from latenta._arguments import allow, require, require_count, require_number, result
from latenta._registry import register
from latenta.attention import AttentionState, new_state
from latenta.cache import LatentCache, scale_schema

_index_scores = register(
    "index_scores",
    "Tensor q, Tensor head_weights, Tensor cache_latent, Tensor? cache_rope, Tensor block_table, "
    "Tensor seq_lens, Tensor? cu_seqlens_q, bool causal, Tensor(a!) out, " + scale_schema(),
)
_topk_indices = register("topk_indices", "Tensor scores, Tensor lengths, Tensor(a!) out")
_sparse_mla = register(
    "sparse_mla",
    "Tensor q_latent, Tensor q_rope, Tensor cache_latent, Tensor? cache_rope, Tensor indices, "
    "Tensor? counts, Tensor? sink, float scale, bool round_probabilities, bool batch_invariant, "
    "Tensor(c!)? max_logits, Tensor(a!) out, Tensor(b!) lse, " + scale_schema(),
)


def as_key_cache(op: str, keys: LatentCache | Tensor, dtype: torch.dtype) -> LatentCache:
    if not isinstance(keys, Tensor):
        require(op, LatentCache, key_cache=keys)
        return keys
    if keys.dim() != 3:
        raise ValueError(
            f"{op}: key_cache must have shape [pages, page_size, D], got {list(keys.shape)}"
        )
    if keys.dtype == torch.uint8:
        return LatentCache.from_planar(keys, dtype=dtype)
    return LatentCache(keys, keys[..., :0])


def index_scores(
    q: Tensor,
    head_weights: Tensor,
    key_cache: LatentCache | Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """(H * D)^-1/2 * sum_h head_weights[t,h] * relu(q[t,h] . key[s]); -inf past a token's keys.

    Args:
        q: [T, H, D], in the cache's dtype.
        head_weights: [T, H].
        key_cache: A cache whose latent is the key, with R = 0; a tensor [pages, page_size, D]; or
            the bytes that `LatentCache.from_planar` takes.
        block_table, seq_lens, cu_seqlens_q, causal: As in `mla_decode`.
        out: A float32 tensor [T, N] to write the result to, at least as wide as the longest
            sequence. By default N is all that `block_table` can hold.
    """
    op = "index_scores"
    require(op, Tensor, q=q, head_weights=head_weights, block_table=block_table, seq_lens=seq_lens)
    require(op, bool, causal=causal)
    allow(op, Tensor, cu_seqlens_q=cu_seqlens_q)
    cache = as_key_cache(op, key_cache, q.dtype)
    shape = (*q.shape[:1], *(pages * cache.page_size for pages in block_table.shape[-1:]))
    out = result(op, "out", out, q, shape, torch.float32)
    parts, scales = cache.operands()
    _index_scores(
        q, head_weights, *parts, block_table, seq_lens, cu_seqlens_q, causal, out, *scales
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
    require_count(op, 0, k=k)
    out = result(op, "out", out, scores, (*scores.shape[:1], k), torch.int32)
    if out.dim() == 2 and out.shape[1] != k:
        raise ValueError(f"{op}: out must have shape [T, k={k}], got {list(out.shape)}")
    _topk_indices(scores, lengths, out)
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
    round_probabilities: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> AttentionState:
    """`mla_decode` over each token's own slots, with no causal mask.

    Args:
        indices: [T, k] slots. A negative one is none, and a repeated one counts again.
        counts: [T]. A row's indices from its count on are never read.
        sink: [H], float32: a further score whose value is zero. It shrinks `out`, once, and is in
            neither `lse` nor `max_logits`; leave it out of states that are still to be merged.
        max_logits: A float32 tensor [T, H] that gets each row's largest score; -inf without keys.

    The other arguments are those of `mla_decode`.
    """
    op = "sparse_mla"
    require(op, Tensor, q_latent=q_latent, q_rope=q_rope, indices=indices)
    require(op, LatentCache, cache=cache)
    require_number(op, "scale", scale)
    require(op, bool, round_probabilities=round_probabilities, batch_invariant=batch_invariant)
    allow(op, Tensor, counts=counts, sink=sink, max_logits=max_logits)
    state = new_state(op, q_latent, q_latent.shape, out, lse, out_dtype)
    parts, scales = cache.operands()
    options = (counts, sink, scale, round_probabilities, batch_invariant, max_logits)
    _sparse_mla(q_latent, q_rope, *parts, indices, *options, *state, *scales)
    return state
