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
    require_count,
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
from latenta.layer.batch import visible_lengths
from latenta.ops.attention import merge_states, mla_decode, new_state


def all_heads(heads: Link, q_latent: Tensor, q_rope: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the queries of all ranks that split the heads."""
    q_latent, q_rope = (x.transpose(0, 1).flatten(1, 2) for x in heads.gather(q_latent, q_rope))
    return q_latent, q_rope


def own_keys(
    shard: Shard, ends: Tensor, window: int | None, visible: Tensor | None = None
) -> dict[str, Any]:
    """Returns the masks of `mla_decode` over one shard, for tokens that see `ends` keys in all.

    A window counts positions in the whole sequence. `visible` is `shard.count(ends)`, if known.
    """
    masks: dict[str, Any] = {"visible": shard.count(ends) if visible is None else visible}
    if window is not None:
        # `window` itself hides no more, but bounds the keys that a kernel has to plan for.
        first = shard.count((ends.long() - min(window, 2**62)).clamp(min=0))
        masks |= {"first_visible": first, "window": window}
    return masks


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
    sink: Tensor | None = None,
    window: int | None = None,
) -> AttentionState:
    """`mla_decode` over the shards of all ranks. Every rank calls it, and gets the whole result.

    Args:
        cache, block_table: This rank's own; `Shard` says which tokens they hold.
        seq_lens: The whole sequences', as on every other rank. Causality follows them.
        group: None is the default group.
        interleave: Tokens in a row that one rank holds.
        split_heads: Each rank brings the queries of its own heads, and gets their results.
        sink: [H], for the heads that this rank brings. It joins the last merge, and so counts once.
        window: It counts positions in the whole sequence.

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
        if sink is not None:
            shape_of(op, "sink", sink, "H", heads)
            require_dtype(op, torch.float32, sink=sink)
            require_one_device(op, q_latent=q_latent, sink=sink)
        if window is not None:
            require_count(op, 1, window=window)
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
        settings: dict[str, Any] = {
            "scale": scale,
            "interleave": interleave,
            "causal": causal,
            **switches,
        }
        settings |= {"split_heads": split_heads, "window": window}
        stamp = stamp_of(
            op, group, after, shaped=shaped, lengths=lengths, settings=settings, similar=similar
        )
        return Link(op, stamp, group)

    q = all_heads(begin(q_latent), q_latent, q_rope) if split_heads else (q_latent, q_rope)
    with OwnWork(op, group), Renamed(op, {}):
        masks = {}
        if cu_seqlens_q is None and window is not None:
            masks = own_keys(shard, seq_lens, window)
        elif cu_seqlens_q is not None and count and (causal or window is not None):
            masks = own_keys(shard, visible_lengths(seq_lens, cu_seqlens_q, tokens, causal), window)
        state = mla_decode(
            *q,
            cache,
            block_table,
            shard.count(seq_lens).where(seq_lens >= 0, seq_lens),  # A bad length stays bad.
            scale=scale,
            cu_seqlens_q=cu_seqlens_q,
            causal=False,
            round_probabilities=round_probabilities,
            batch_invariant=batch_invariant,
            out_dtype=torch.float32,
            **masks,
        )
    world = begin(state.lse, q_latent=q[0], q_rope=q[1])
    with Renamed(op, {}):
        head_ranks = world.ranks if split_heads else 1
        return merged(world, state, head_ranks, sink=sink, **results._asdict())
