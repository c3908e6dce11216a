"""Attention over a cache that is spread over ranks: each attends to its shard, and all merge."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.arguments import (
    INDEX_DTYPES,
    VALUE_DTYPES,
    Renamed,
    require,
    require_dtype,
    require_number,
    require_one_device,
    require_size,
    shape_of,
)
from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.context_parallel.agreement import OwnWork, member_of, stamp_of
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.ownership import Shard
from latenta.layer.batch import causal_lengths
from latenta.ops.attention import merge_states, mla_decode, new_state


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
    with OwnWork(op, group):
        tokens, heads, width = shape_of(op, "q_latent", q_latent, "T, H, C")
        shape_of(op, "q_rope", q_rope, "T, H, R", tokens, heads)
        (count,) = shape_of(op, "seq_lens", seq_lens, "B")
        if cu_seqlens_q is not None:
            shape_of(op, "cu_seqlens_q", cu_seqlens_q, "B+1", count + 1)
        lengths = {"seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q}
        require_dtype(op, INDEX_DTYPES, **lengths)
        require_dtype(op, VALUE_DTYPES, q_latent=q_latent, q_rope=q_rope)
        require_one_device(op, q_latent=q_latent, q_rope=q_rope, out=out, lse=lse, **lengths)
        require_number(op, "scale", scale)
        require_size(op, 1, interleave=interleave)
        switches = {"round_probabilities": round_probabilities, "batch_invariant": batch_invariant}
        require(op, bool, causal=causal, split_heads=split_heads, **switches)
        results = new_state(op, q_latent, q_latent.shape, out, lse, out_dtype)
        shape_of(op, "out", results.out, "T, H, C", tokens, heads, width)
        shape_of(op, "lse", results.lse, "T, H", tokens, heads)
        require_dtype(op, VALUE_DTYPES, out=results.out)
        require_dtype(op, torch.float32, lse=results.lse)
        shard = Shard(group.rank(), group.size(), interleave)

    def begin(after: Tensor, **similar: Tensor) -> Link:
        shaped = {"q_latent": q_latent, "q_rope": q_rope, "seq_lens.shape": seq_lens}
        settings = {"scale": scale, "interleave": interleave, "causal": causal, **switches}
        settings["split_heads"] = split_heads
        stamp = stamp_of(
            op, group, after, shaped=shaped, lengths=lengths, settings=settings, similar=similar
        )
        return Link(op, stamp, group)

    q = all_heads(begin(q_latent), q_latent, q_rope) if split_heads else (q_latent, q_rope)
    with OwnWork(op, group), Renamed(op, {}):
        visible = None
        if causal and cu_seqlens_q is not None and count:
            visible = shard.count(causal_lengths(seq_lens, cu_seqlens_q, tokens))
        state = mla_decode(
            *q,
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
    world = begin(state.lse, q_latent=q[0], q_rope=q[1])
    with Renamed(op, {}):
        return merged(world, state, world.ranks if split_heads else 1, **results._asdict())
