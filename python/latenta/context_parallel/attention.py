"""Attention over a cache that is spread over ranks: each attends to its shard, and all merge."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.arguments import allow, require, require_count, require_number
from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.context_parallel.agreement import member_of, stamp_of
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.ownership import Shard
from latenta.layer.batch import causal_lengths
from latenta.ops.attention import merge_states, mla_decode


def all_heads(heads: Link, q_latent: Tensor, q_rope: Tensor) -> tuple[Tensor, Tensor]:
    """The queries of all ranks that split the heads."""
    q_latent, q_rope = (x.transpose(0, 1).flatten(1, 2) for x in heads.gather(q_latent, q_rope))
    return q_latent, q_rope


def merged(world: Link, state: AttentionState, head_ranks: int, **results: Any) -> AttentionState:
    """Joins all ranks' float32 states. Rank r gets share `r % head_ranks` of the heads."""
    if head_ranks == 1:
        outs, lses = world.gather(*state)
    else:
        shares = [x.unflatten(1, (head_ranks, -1)).transpose(0, 1) for x in state]
        if world.ranks > head_ranks:
            shares = [torch.cat([x] * (world.ranks // head_ranks)) for x in shares]
        outs, lses = world.deal(*shares)
    return merge_states(outs.unbind(), lses.unbind(), **results)


def require_indices(op: str, **arguments: Tensor | None) -> None:
    """For those that are computed with before an operator checks them."""
    for name, tensor in arguments.items():
        if tensor is not None and tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{op}: {name} must be int32 or int64, got {tensor.dtype}")
        if tensor is not None and tensor.dim() != 1:
            raise ValueError(f"{op}: {name} must have one axis, got shape {list(tensor.shape)}")


def decode(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    group: ProcessGroup | None,
    interleave: int = 1,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    split_heads: bool = False,
    round_probabilities: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> AttentionState:
    """`mla_decode` over the shards of all ranks. Every rank calls it, and gets the whole result.

    Args:
        cache, block_table: This rank's own; `Shard` says which tokens they hold.
        seq_lens: The whole sequences', as on every other rank. Causality follows them.
        group: None is the default group.
        interleave: Tokens in a row that one rank holds.
        split_heads: Each rank brings the queries of its own heads, and gets their results.

    The other arguments are those of `mla_decode`.
    """
    op = "context_parallel.decode"
    group = member_of(op, group)
    stamp = stamp_of(
        op,
        group,
        {"q_latent": q_latent, "q_rope": q_rope, "seq_lens.shape": seq_lens},
        {"seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q},
        {"scale": scale, "interleave": interleave, "causal": causal, "split_heads": split_heads},
    )
    require(op, Tensor, q_latent=q_latent, q_rope=q_rope, seq_lens=seq_lens)
    allow(op, Tensor, cu_seqlens_q=cu_seqlens_q)
    require_indices(op, seq_lens=seq_lens, cu_seqlens_q=cu_seqlens_q)
    require_number(op, "scale", scale)
    require_count(op, 1, interleave=interleave)
    require(op, bool, causal=causal, split_heads=split_heads)
    for name, q in (("q_latent", q_latent), ("q_rope", q_rope)):
        if q.dim() != 3:
            raise ValueError(f"{op}: {name} must have shape [T, H, width], got {list(q.shape)}")
    if cu_seqlens_q is not None and len(cu_seqlens_q) != len(seq_lens) + 1:
        raise ValueError(
            f"{op}: cu_seqlens_q must have B+1={len(seq_lens) + 1} entries, got {len(cu_seqlens_q)}"
        )

    world, shard = Link(op, stamp, group), Shard(group.rank(), group.size(), interleave)
    heads = world if split_heads else Link(op, stamp, None)
    visible = None
    if causal and cu_seqlens_q is not None and len(seq_lens):
        visible = shard.count(causal_lengths(seq_lens, cu_seqlens_q, len(q_latent)))
    state = mla_decode(
        *all_heads(heads, q_latent, q_rope),
        cache,
        block_table,
        shard.count(seq_lens).where(seq_lens >= 0, seq_lens),  # A bad length stays bad.
        scale=scale,
        cu_seqlens_q=cu_seqlens_q,
        causal=False,
        visible=visible,
        round_probabilities=round_probabilities,
        batch_invariant=batch_invariant,
        out_dtype=torch.float32,
    )
    if out is None and out_dtype is None:
        out_dtype = q_latent.dtype
    return merged(world, state, heads.ranks, out=out, lse=lse, out_dtype=out_dtype)
