"""Attention, and the merging of its partial results."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from latenta._core.arguments import allow, output, require_items, result
from latenta._core.types import AttentionState
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment
from latenta.ops.attention_call import OPERATORS, attend

_merge_states = register("merge_states")


def new_state(
    op: str,
    like: Tensor,
    shape: Sequence[int],
    out: Tensor | None,
    lse: Tensor | None,
    out_dtype: torch.dtype | None,
) -> AttentionState:
    return AttentionState(
        output(op, out, out_dtype, like, shape),
        result(op, "lse", lse, like, shape[:2], torch.float32),
    )


def mla_decode(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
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
    """softmax(scale * (q_latent . latent + q_rope . rope)) . latent, over a paged cache.

    Args:
        q_latent: [T, H, C], in the cache's dtype or in float32. Queries are never rounded.
        q_rope: [T, H, R].
        block_table: [B, pages]. Token j of sequence b is in page `block_table[b, j // page_size]`.
        seq_lens: [B], the new tokens included.
        cu_seqlens_q: [B + 1], from 0 to T. Without it, each sequence has one query.
        causal: Query i of Lq sees key j of Lk when `j <= i + Lk - Lq`.
        visible: [T]. Query t sees no more than the first `visible[t]` keys of its sequence.
        first_visible: [T]. Query t sees none of the first `first_visible[t]` keys.
        hide: [B or 1, Lq, Lk] or larger; bool, int8 or uint8. Where it is not zero, query i of a
            sequence does not see its key j.
        window: A query sees only the newest so many of those keys, and no page before them is read.
        sink: [H], float32: a further score whose value is zero. It shrinks `out`, once, and is not
            in `lse`. For states that are still to be merged, give it to `merge_states` alone.
        segments: More keys that join the same softmax. Each segment has its own mask.
        q_scale: [T, H], float32. `q_latent` is then int8, and stands for itself times this.
        round_probabilities: Lets a kernel round probabilities to the inputs' 16 bits where that is
            faster. An output may then be off by a further 2^-8 * (sum(p * |value|) + |out|).
        integer_products: With an int8 cache, lets a CPU round `q_latent` and the probabilities to
            int8 too, which is faster and adds an error about as large as the cache's own. Over
            q8_0 and q4_0, it rounds only the queries, with their rope.
        batch_invariant: On a GPU, gives a row the same bits whatever its batch mates, at some cost
            in speed. The CPU always does.
        out, lse: Tensors to write the results to, [T, H, C] and [T, H]. With `lse=False` the LSE
            is not stored, and the state has None for it.
        max_logits: A float32 tensor [T, H] that gets each row's largest score, without the sink.
            A row with no key gets -inf.
        out_dtype: By default the queries'. Keep a state that is still to be merged in float32.
        bias: [B or 1, H or 1, Lq, Lk] or larger, in any value dtype. It is added to the scaled,
            capped score of query i of a sequence and its key j. An entry of -inf hides that key.
        softcap: Positive. Each scaled score s becomes `softcap * tanh(s / softcap)`, in all
            segments. The sink is not capped.
        bias_slopes: [H], float32. It multiplies each head's finite `bias`, as in ALiBi.
    """
    return attend(
        "mla_decode",
        scale,
        segments,
        out,
        lse,
        out_dtype,
        q_latent=q_latent,
        q_rope=q_rope,
        cache=cache,
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        causal=causal,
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


def varlen_attention(
    q: Tensor,
    k: Tensor | LatentCache,
    v: Tensor | LatentCache,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    *,
    scale: float,
    k_lens: Tensor | None = None,
    k_starts: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    causal: bool = True,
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
    """softmax(scale * q . k) . v within each sequence of a packed batch.

    The keywords that are not listed are those of `paged_attention` and `mla_decode`.

    Args:
        q: [T, H, Dk].
        k, v: Packed, [Tk, Hkv, Dk] and [Tk, Hkv, Dv]; or padded, [B, Hkv, S, Dk] and
            [B, Hkv, S, Dv]. Hkv divides H. In a `LatentCache`, packed key j is slot j, and padded
            key j of sequence b is slot `b * S + j`, where S is the number of slots over B.
        cu_seqlens_q, cu_seqlens_k: [B + 1], from 0 to T and to Tk. The second is None for padded
            keys.
        k_lens, k_starts: [B]. How many padded keys each sequence has, and where along S they
            start (by default at 0).
        q_rope, k_rope: Further channels of q and k that are stored apart, as MLA's are. `k_rope`
            may have one head, which all share.
        out, lse: Tensors to write the results to, [T, H, Dv] and [T, H].
    """
    return attend(
        "varlen_attention",
        scale,
        segments,
        out,
        lse,
        out_dtype,
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        k_lens=k_lens,
        k_starts=k_starts,
        q_rope=q_rope,
        k_rope=k_rope,
        k_scale=k_scale,
        v_scale=v_scale,
        causal=causal,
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


def paged_attention(
    q: Tensor,
    k_cache: Tensor | LatentCache,
    v_cache: Tensor | LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    cu_seqlens_q: Tensor | None = None,
    q_rope: Tensor | None = None,
    rope_cache: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    causal: bool = True,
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
    """softmax(scale * q . k) . v, over paged keys and values that groups of heads share.

    The keywords that are not listed are those of `mla_decode`.

    Args:
        q: [T, H, Dk].
        k_cache, v_cache: [pages, page_size, Hkv, Dk] and [pages, page_size, Hkv, Dv], as `mrope`
            writes them, with any strides; Hkv divides H. With five axes they are in the NZ layout,
            [pages, Hkv, strips, page_size, 32 bytes]. Either may instead be a `LatentCache` of any
            format, whose latent holds the Hkv heads side by side.
        q_rope, rope_cache: Further channels of q and k. The cache may have one head for all. A
            `LatentCache` of keys holds its own rope.
        k_scale, v_scale: A tensor of fp8 or int8 stands for itself times this. It is a number, or
            float32 that broadcasts to [pages, page_size, Hkv, groups]. Groups split a head evenly.
        out, lse: Tensors to write the results to, [T, H, Dv] and [T, H].
    """
    return attend(
        "paged_attention",
        scale,
        segments,
        out,
        lse,
        out_dtype,
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        q_rope=q_rope,
        rope_cache=rope_cache,
        k_scale=k_scale,
        v_scale=v_scale,
        causal=causal,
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


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    k_lens: Tensor,
    k_starts: Tensor | None,
    scale: float,
    causal: bool,
    sink: Tensor | None = None,
    window: int | None = None,
    round_probabilities: bool = False,
    softcap: float | None = None,
) -> Tensor:
    """The output of `varlen_attention`, for callers that need no check of Python types."""
    out = q.new_empty(*q.shape[:2], v.shape[3])
    OPERATORS["varlen_attention"](
        (out,),
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        k_lens=k_lens,
        k_starts=k_starts,
        scale=scale,
        causal=causal,
        round_probabilities=round_probabilities,
        out=out,
        sink=sink,
        window=window,
        softcap=softcap,
    )
    return out


def merge_states(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    *,
    sink: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> AttentionState:
    """Joins attention over disjoint sets of keys, as if it had seen them all.

    Args:
        outs, lses: One or more states, [T, H, D] and [T, H]. An LSE of -inf or +inf marks an empty
            row, whose output is not read.
        sink: As in `mla_decode`.
        out, lse: Tensors to write the results to; they may be among the inputs.
        out_dtype: By default that of `outs[0]`.
    """
    op = "merge_states"
    for name, tensors in (("outs", outs), ("lses", lses)):
        is_stack = isinstance(tensors, Tensor) and tensors.dim() > 0
        require_items(op, name, list(tensors) if is_stack else tensors, Tensor)
    allow(op, Tensor, sink=sink)
    if len(outs) == 0:
        raise ValueError(f"{op}: outs must hold at least one state, got none")
    state = new_state(op, outs[0], outs[0].shape, out, lse, out_dtype)
    _merge_states(state, outs=list(outs), lses=list(lses), out=state.out, lse=state.lse, sink=sink)
    return state
