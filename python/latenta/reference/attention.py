import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment, as_pages, has_values, key_heads, page_shape
from latenta.cache.strips import by_strip
from latenta.reference.cache import read_cache


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Takes q [Lq, H, Dk] and k [Lk, Hkv, Dk], and returns [Lq, H, Lk]."""
    groups = q.double().unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = scale * torch.einsum("ighd,jgd->ighj", groups, k.double()).flatten(1, 2)
    return scores if softcap is None else softcap * (scores / softcap).tanh()


def _unseen(segment: Segment, b: int, tokens: range, length: int, like: Tensor) -> Tensor:
    """Returns the mask [Lq, Lk] of sequence b."""
    own, j = slice(tokens.start, tokens.stop), torch.arange(length, device=like.device)
    ends = length - segment.causal * torch.arange(len(tokens), device=like.device).flip(0)[:, None]
    if segment.visible is not None:
        ends = ends.minimum(segment.visible[own, None])
    unseen = (j >= ends) | (j < ends - (segment.window or length))
    if segment.first_visible is not None:
        unseen |= j < segment.first_visible[own, None]
    if segment.hide is not None and tokens:
        unseen |= segment.hide[b % len(segment.hide), : len(tokens), :length] != 0
    return unseen


def _with_bias(scores: Tensor, segment: Segment, b: int, used: Tensor) -> Tensor:
    """`scores` [Lq, H, keys] are those of sequence b's keys that are `used`."""
    if segment.bias is None or len(scores) == 0:
        return scores
    bias = segment.bias[b % len(segment.bias), :, : len(scores), : len(used)]
    bias = bias[..., used].double().transpose(0, 1)
    slopes = 1 if segment.bias_slopes is None else segment.bias_slopes[:, None]
    return (scores + slopes * bias).masked_fill(bias == -math.inf, -math.inf)


def _weighted(scores: Tensor, v: Tensor) -> AttentionState:
    lse = scores.logsumexp(-1)
    probabilities = scores.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)
    groups = probabilities.unflatten(1, (v.shape[1], scores.shape[1] // v.shape[1]))
    return AttentionState(torch.einsum("ighj,jgd->ighd", groups, v.double()).flatten(1, 2), lse)


def with_sink(state: AttentionState, sink: Tensor | None) -> AttentionState:
    if sink is None:
        return state
    out, lse = state
    return AttentionState(
        out * (lse - sink).sigmoid().masked_fill(lse == -math.inf, 0)[..., None], lse
    )


def _plain(segment: Segment) -> Segment:
    """Rearranges NZ pages as [page, row, head, channel]."""

    def plain(x: Tensor | None) -> Tensor | None:
        if x is not None and x.dim() == 5:
            return x.permute(0, 3, 1, 2, 4).flatten(3)
        return by_strip(x).flatten(3) if x is not None and segment.nz else x

    return segment._replace(k=plain(segment.k), v=plain(segment.v), k_rope=plain(segment.k_rope))


def _slots(segment: Segment, b: int, sequences: int, like: Tensor) -> Tensor:
    """Returns the slots of sequence b's keys. A negative one is no key."""
    pages, size = page_shape(segment)
    if segment.indices is not None:
        return segment.indices[b, : None if segment.counts is None else int(segment.counts[b])]
    if segment.block_table is not None and segment.seq_lens is not None:
        j = torch.arange(int(segment.seq_lens[b]), device=like.device)
        return segment.block_table[b, j // size].long() * size + j % size
    if segment.cu_seqlens_k is not None:
        return torch.arange(*segment.cu_seqlens_k[b : b + 2].tolist(), device=like.device)
    assert segment.k_lens is not None
    start = b * pages * size // sequences + int(
        0 if segment.k_starts is None else segment.k_starts[b]
    )
    return start + torch.arange(int(segment.k_lens[b]), device=like.device)


def _rows(segment: Segment, slots: Tensor, width: int, rope_dim: int) -> tuple[Tensor, Tensor]:
    """Returns the keys with their rope, and the values, as [keys, Hkv, channels]."""
    heads = key_heads(segment, width)

    def read(tensor: Tensor | None, scale: Any = None, cache: LatentCache | None = None) -> Tensor:
        if tensor is None:
            assert cache is not None
            return read_cache(cache, slots).latent.reshape(
                len(slots), heads, cache.latent_dim // heads
            )
        pages = as_pages(segment, tensor)
        places = slots // max(pages.shape[1], 1), slots % max(pages.shape[1], 1)
        if scale is None:
            return pages[places].double()
        scale = torch.as_tensor(scale, dtype=torch.float32, device=tensor.device)
        scales = as_pages(segment, torch.atleast_1d(scale).expand(*tensor.shape[:-1], -1))[places]
        return pages[places].double() * scales.repeat_interleave(
            pages.shape[3] // scales.shape[2], 2
        )

    k = v = read(segment.k, segment.k_scale, segment.cache)
    if has_values(segment):
        v = read(segment.v, segment.v_scale, segment.value_cache)
    if rope_dim == 0:
        return k, v
    if segment.cache is None:
        rope = read(segment.k_rope)
    else:
        rope = read_cache(segment.cache, slots).rope.unflatten(1, (-1, rope_dim))
    return torch.cat([k, rope.expand(-1, heads, -1)], 2), v


def _attend(
    q: Tensor, width: int, segment: Segment, scale: float, softcap: float | None
) -> tuple[AttentionState, Tensor]:
    """Returns the state for one segment, and each row's largest score. `q` ends with its rope."""
    segment, widths = _plain(segment), (width, q.shape[2] - width)
    _, v = _rows(segment, q.new_zeros(0, dtype=torch.int64), *widths)
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_zeros(q.shape[:2])
    tops = torch.empty_like(lse)
    offsets = range(len(q) + 1) if segment.cu_seqlens_q is None else segment.cu_seqlens_q.tolist()
    for b, (begin, end) in enumerate(pairwise(offsets)):
        slots = _slots(segment, b, len(offsets) - 1, q).long()
        unseen = _unseen(segment, b, range(begin, end), len(slots), q)
        used = (slots >= 0) & ~unseen.all(0)
        k, v = _rows(segment, slots[used], *widths)
        scores = _with_bias(_scores(q[begin:end], k, scale, softcap), segment, b, used)
        scores = scores.masked_fill(unseen[:, None, used], -math.inf)
        out[begin:end], lse[begin:end] = _weighted(scores, v)
        tops[begin:end] = pad(scores, (0, 1), value=-math.inf).amax(2)
    return AttentionState(out, lse), tops


def attention(
    q: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    q_scale: Tensor | None = None,
    sink: Tensor | None = None,
    segments: Sequence[Segment] = (),
    max_logits: Tensor | None = None,
    softcap: float | None = None,
    **own: Any,
) -> AttentionState:
    """One softmax over all keys. `own` has the members of the first segment."""
    whole = q.double() * (1 if q_scale is None else q_scale[..., None])
    if q_rope is not None:
        whole = torch.cat([whole, q_rope.double()], 2)
    found = [
        _attend(whole, q.shape[2], each, scale, softcap) for each in (Segment(**own), *segments)
    ]
    if max_logits is not None:
        max_logits.copy_(torch.stack([tops for _, tops in found]).amax(0))
    if not segments:
        return with_sink(found[0][0], sink)
    return merge_states([x.out for x, _ in found], [x.lse for x, _ in found], sink=sink)


def _by_head(k: Tensor | LatentCache, v: Tensor | LatentCache) -> dict[str, Any]:
    return {
        "k" if isinstance(k, Tensor) else "cache": k,
        "v" if isinstance(v, Tensor) else "value_cache": v,
    }


def mla_decode(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    **options: Any,
) -> AttentionState:
    return attention(
        q_latent, q_rope=q_rope, cache=cache, block_table=block_table, seq_lens=seq_lens, **options
    )


def sparse_mla(
    q_latent: Tensor, q_rope: Tensor, cache: LatentCache, indices: Tensor, **options: Any
) -> AttentionState:
    return attention(q_latent, q_rope=q_rope, cache=cache, indices=indices, **options)


def paged_attention(
    q: Tensor,
    k_cache: Tensor | LatentCache,
    v_cache: Tensor | LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    rope_cache: Tensor | None = None,
    **options: Any,
) -> AttentionState:
    keys: dict[str, Any] = _by_head(k_cache, v_cache) | {"k_rope": rope_cache}
    return attention(q, block_table=block_table, seq_lens=seq_lens, **keys, **options)


def varlen_attention(
    q: Tensor,
    k: Tensor | LatentCache,
    v: Tensor | LatentCache,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    **options: Any,
) -> AttentionState:
    offsets: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return attention(q, **_by_head(k, v) | offsets, **options)


def merge_states(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, sink: Tensor | None = None
) -> AttentionState:
    each = torch.stack([lse.double() for lse in lses])
    empty = each.isinf()
    each = each.masked_fill(empty, -math.inf)
    shares = each.softmax(0)[..., None] * torch.stack([out.double() for out in outs])
    out = shares.masked_fill(empty[..., None], 0).sum(0)
    return with_sink(AttentionState(out, each.logsumexp(0)), sink)
