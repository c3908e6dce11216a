import math
from collections.abc import Callable, Iterable, Sequence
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
    first_visible: Tensor | None = None,
    hide: Tensor | None = None,
) -> AttentionState:
    """One sequence: q [Lq, H, Dk], k [Lk, Hkv, Dk], v [Lk, Hkv, Dv]."""
    groups = q.double().unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = scale * torch.einsum("ighd,jgd->ghij", groups, k.double())
    ends = len(k) - causal * torch.arange(len(q), device=k.device).flip(0)[:, None]
    if visible is not None:
        ends = ends.minimum(visible[:, None])
    j = torch.arange(len(k), device=k.device)
    scores = scores.masked_fill((j >= ends) | (j < ends - (window or len(k))), -math.inf)
    if first_visible is not None:
        scores = scores.masked_fill(j < first_visible[:, None], -math.inf)
    if hide is not None and len(q):
        scores = scores.masked_fill(hide[: len(q), : len(k)] != 0, -math.inf)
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


def _attend_each(
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    keys_of: Callable[[int], tuple[Tensor, Tensor]],
    width: int,
    scale: float,
    causal: bool,
    visible: Tensor | None,
    window: int | None,
    first_visible: Tensor | None,
    hide: Tensor | None,
) -> AttentionState:
    """`keys_of(b)` gives a sequence's keys and values."""
    offsets = range(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    states = []
    for b, (begin, end) in enumerate(pairwise(offsets)):
        last, first = (None if x is None else x[begin:end] for x in (visible, first_visible))
        (k, v), hidden = keys_of(b), None if hide is None else hide[b % len(hide)]
        states.append(attend(q[begin:end], k, v, scale, causal, last, window, first, hidden))
    return pack(states, q, width)


def _joined(main: Tensor, rope: Tensor | None) -> Tensor:
    return main if rope is None else torch.cat([main, rope.expand(*main.shape[:-1], -1)], -1)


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
    first_visible: Tensor | None = None,
    hide: Tensor | None = None,
    q_scale: Tensor | None = None,
) -> AttentionState:
    def keys_of(b: int) -> tuple[Tensor, Tensor]:
        latent, rope = (x[:, None] for x in read_sequence(cache, block_table[b], int(seq_lens[b])))
        return _joined(latent, rope), latent

    q = _joined(q_latent.double() * (1 if q_scale is None else q_scale[..., None]), q_rope)
    mask = causal, visible, window, first_visible, hide
    return with_sink(_attend_each(q, cu_seqlens_q, keys_of, cache.latent_dim, scale, *mask), sink)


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
    first_visible: Tensor | None = None,
    hide: Tensor | None = None,
    k_lens: Tensor | None = None,
    k_starts: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
) -> AttentionState:
    q, k = _joined(q, q_rope), _joined(k, k_rope)

    def keys_of(b: int) -> tuple[Tensor, Tensor]:
        if cu_seqlens_k is not None:
            own = slice(int(cu_seqlens_k[b]), int(cu_seqlens_k[b + 1]))
            return k[own], v[own]
        assert k_lens is not None
        start = 0 if k_starts is None else int(k_starts[b])
        own = slice(start, start + int(k_lens[b]))
        return k[b, :, own].transpose(0, 1), v[b, :, own].transpose(0, 1)

    mask = causal, visible, window, first_visible, hide
    return with_sink(_attend_each(q, cu_seqlens_q, keys_of, v.shape[-1], scale, *mask), sink)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    visible: Tensor | None = None,
    sink: Tensor | None = None,
    window: int | None = None,
    first_visible: Tensor | None = None,
    hide: Tensor | None = None,
    q_rope: Tensor | None = None,
    rope_cache: Tensor | None = None,
) -> AttentionState:
    def plain(cache: Tensor) -> Tensor:
        return cache.permute(0, 3, 1, 2, 4).flatten(3) if cache.dim() == 5 else cache

    k, v = (
        _joined(plain(k_cache), rope_cache if rope_cache is None else plain(rope_cache)),
        plain(v_cache),
    )

    def keys_of(b: int) -> tuple[Tensor, Tensor]:
        j = torch.arange(int(seq_lens[b]), device=q.device)
        places = block_table[b, j // k.shape[1]], j % k.shape[1]
        return k[places], v[places]

    q, mask = _joined(q, q_rope), (causal, visible, window, first_visible, hide)
    return with_sink(_attend_each(q, cu_seqlens_q, keys_of, v.shape[-1], scale, *mask), sink)


def merge_states(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, sink: Tensor | None = None
) -> AttentionState:
    each = torch.stack([lse.double() for lse in lses])
    empty = each.isinf()
    each = each.masked_fill(empty, -math.inf)
    shares = each.softmax(0)[..., None] * torch.stack([out.double() for out in outs])
    out = shares.masked_fill(empty[..., None], 0).sum(0)
    return with_sink(AttentionState(out, each.logsumexp(0)), sink)
