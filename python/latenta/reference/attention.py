import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.reference.cache import read_sequence


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    visible: Tensor | None = None,
    window: int | None = None,
) -> AttentionState:
    """One sequence: q [Lq, H, Dk], k [Lk, Hkv, Dk], v [Lk, Hkv, Dv]."""
    groups = q.double().unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = scale * torch.einsum("ighd,jgd->ghij", groups, k.double())
    ends = len(k) - causal * torch.arange(len(q), device=k.device).flip(0)[:, None]
    if visible is not None:
        ends = ends.minimum(visible[:, None])
    j = torch.arange(len(k), device=k.device)
    scores = scores.masked_fill((j >= ends) | (j < ends - (window or len(k))), -math.inf)
    lse = scores.logsumexp(-1)
    probabilities = scores.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)
    out = torch.einsum("ghij,jgd->ighd", probabilities, v.double())
    return AttentionState(out.flatten(1, 2), lse.flatten(0, 1).T)


def with_sink(state: AttentionState, sink: Tensor | None) -> AttentionState:
    if sink is None:
        return state
    out, lse = state
    return AttentionState(
        out * (lse - sink).sigmoid().masked_fill(lse == -math.inf, 0)[..., None], lse
    )


def pack(states: Iterable[AttentionState], q: Tensor, width: int) -> AttentionState:
    none = q.new_zeros(0, q.shape[1], width + 1, dtype=torch.float64)
    outs, lses = zip((none[..., 1:], none[..., 0]), *states, strict=True)
    return AttentionState(torch.cat(outs), torch.cat(lses))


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
    sink: Tensor | None = None,
    window: int | None = None,
) -> AttentionState:
    q = torch.cat([q_latent, q_rope], dim=2)
    offsets = range(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    states = []
    for b, (begin, end) in enumerate(pairwise(offsets)):
        latent, rope = (x[:, None] for x in read_sequence(cache, block_table[b], int(seq_lens[b])))
        mask = causal, None if visible is None else visible[begin:end], window
        states.append(attend(q[begin:end], torch.cat([latent, rope], 2), latent, scale, *mask))
    return with_sink(pack(states, q, cache.latent_dim), sink)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    *,
    scale: float,
    causal: bool = True,
    visible: Tensor | None = None,
    sink: Tensor | None = None,
    window: int | None = None,
    k_lens: Tensor | None = None,
    k_starts: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
) -> AttentionState:
    if q_rope is not None and k_rope is not None:
        q = torch.cat([q, q_rope], dim=-1)
        k = torch.cat([k, k_rope.expand(*k.shape[:-1], -1)], dim=-1)

    def keys_of(tensor: Tensor, b: int) -> Tensor:
        if cu_seqlens_k is not None:
            return tensor[int(cu_seqlens_k[b]) : int(cu_seqlens_k[b + 1])]
        assert k_lens is not None
        start = 0 if k_starts is None else int(k_starts[b])
        return tensor[b, :, start : start + int(k_lens[b])].transpose(0, 1)

    states = []
    for b, (begin, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        mask = causal, None if visible is None else visible[begin:end], window
        states.append(attend(q[begin:end], keys_of(k, b), keys_of(v, b), scale, *mask))
    return with_sink(pack(states, q, v.shape[-1]), sink)


def merge_states(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, sink: Tensor | None = None
) -> AttentionState:
    each = torch.stack([lse.double() for lse in lses])
    empty = each.isinf()
    each = each.masked_fill(empty, -math.inf)
    shares = each.softmax(0)[..., None] * torch.stack([out.double() for out in outs])
    out = shares.masked_fill(empty[..., None], 0).sum(0)
    return with_sink(AttentionState(out, each.logsumexp(0)), sink)
