"""Attention in float32.

Over pages and ranges it works block by block, and reads lengths on the host. Over lists of slots it
takes many tokens at once, and does not wait for the device.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta.backends.flags import fault, report
from latenta.backends.pytorch.cache import picked, rows_at
from latenta.backends.pytorch.sparse import CHUNK_VALUES, chunks
from latenta.backends.segments import operator_of
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment, as_pages, key_heads, page_shape, scales_as_pages
from latenta.cache.strips import by_strip

QUERIES, KEYS = 128, 1024  # In a block

_PAGE = {
    op: fault(op, "block_table had a page outside the cache, so its rows are NaN")
    for op in ("mla_decode", "paged_attention")
}
_COUNT = fault("sparse_mla", "counts had a count outside indices, so its rows are NaN")
_SLOT = fault("sparse_mla", "indices had a slot past the cache's end, so its rows are NaN")
_HIDE = fault("sparse_mla", "bias or hide did not cover a token's list, so its rows are NaN")

Call = dict[str, Any]


class _Rows(NamedTuple):
    """Each is float32 [..., Hkv, keys, width]. The rope may have one head."""

    k: Tensor
    rope: Tensor | None
    v: Tensor

    def scores(self, q: Tensor, q_rope: Tensor | None) -> Tensor:
        """The queries are [..., Hkv, rows, width]."""
        scores = q @ self.k.mT
        return scores if q_rope is None or self.rope is None else scores + q_rope @ self.rope.mT


def _rows(call: Call, segment: Segment, valid: Tensor, slots: Tensor) -> _Rows:
    """Reads the keys and values at `slots` where they are `valid`, and zeros elsewhere."""
    heads = key_heads(segment, call["q"].shape[2])
    rope_dim = 0 if call["q_rope"] is None else call["q_rope"].shape[2]

    def of_tensor(tensor: Tensor, scale: Any = None) -> Tensor:
        pages = as_pages(segment, tensor)
        places = slots // max(pages.shape[1], 1), slots % max(pages.shape[1], 1)
        rows = picked(by_strip(pages) if segment.nz else pages, valid, *places)
        rows = rows.flatten(valid.dim() + 1).float()
        if (scales := scales_as_pages(segment, tensor, scale)) is not None:
            group = rows.shape[-1] // scales.shape[-1]
            rows *= picked(scales, valid, *places).repeat_interleave(group, -1)
        return rows.transpose(-2, -3)

    def of_cache(cache: LatentCache | None) -> tuple[Tensor, Tensor]:
        assert cache is not None
        latent, rope = rows_at(cache, valid, slots // cache.page_size, slots % cache.page_size)
        latent = latent.unflatten(-1, (heads, cache.latent_dim // heads))
        return latent.transpose(-2, -3), rope

    rope = None
    if segment.k is None:
        k, ropes = of_cache(segment.cache)
        rope = ropes.float().unflatten(-1, (-1, rope_dim)).transpose(-2, -3) if rope_dim else None
    else:
        k = of_tensor(segment.k, segment.k_scale)
        rope = None if segment.k_rope is None else of_tensor(segment.k_rope)
    if segment.v is not None:
        return _Rows(k, rope, of_tensor(segment.v, segment.v_scale))
    return _Rows(k, rope, k if segment.value_cache is None else of_cache(segment.value_cache)[0])


def _queries(call: Call, rows: slice, kv_heads: int) -> list[Any]:
    """Returns the scaled `q` and `q_rope` of some tokens, as [tokens, Hkv, group, width]."""
    q, q_rope = (x if x is None else x[rows].float() for x in (call["q"], call["q_rope"]))
    if call["q_scale"] is not None:
        q = q * call["q_scale"][rows, :, None]
    return [
        x if x is None else (x * call["scale"]).unflatten(1, (kv_heads, -1)) for x in (q, q_rope)
    ]


def _capped(call: Call, scores: Tensor) -> Tensor:
    softcap: float | None = call["softcap"]
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def _add_bias(segment: Segment, scores: Tensor, bias: Tensor) -> None:
    """`scores` is [tokens, Hkv, group, keys], and `bias` is [tokens or 1, H or 1, keys]."""
    bias = bias.float().expand(-1, math.prod(scores.shape[1:3]), -1).unflatten(1, scores.shape[1:3])
    terms = bias
    if segment.bias_slopes is not None:
        terms = bias * segment.bias_slopes.view(*scores.shape[1:3], 1)
    scores.add_(terms).masked_fill_(bias == -math.inf, -math.inf)


def _seen(segment: Segment, rows: slice, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Narrows the first `ends` keys of each token by the mask's bounds, to [begins, ends)."""
    if segment.visible is not None:
        ends = ends.minimum(segment.visible[rows])
    ends = ends.clamp(min=0)
    begins = (ends - segment.window).clamp(min=0) if segment.window else torch.zeros_like(ends)
    if segment.first_visible is not None:
        begins = begins.maximum(segment.first_visible[rows]).minimum(ends)
    return begins, ends


def _store(call: Call, rows: slice, out: Tensor, lse: Tensor, top: Tensor | None = None) -> None:
    if (sink := call["sink"]) is not None:
        out = out * (lse - sink).sigmoid().masked_fill(lse == -math.inf, 0)[..., None]
    for name, result in (("out", out), ("lse", lse), ("max_logits", top)):
        if call.get(name) is not None:
            call[name][rows] = result


def _attend_lists(call: Call, segment: Segment, indices: Tensor) -> None:
    (tokens, k), (_, heads, width) = indices.shape, call["q"].shape
    slots = pad(indices.long(), (0, int(k == 0)), value=-1)
    j = torch.arange(slots.shape[1], device=slots.device)
    counts = slots.new_full((tokens,), k) if segment.counts is None else segment.counts.long()
    bad = report(_COUNT, (counts < 0) | (counts > k))
    begins, ends = _seen(segment, slice(None), counts)
    seen = (slots >= 0) & (j >= begins[:, None]) & (j < ends[:, None])
    if (hide := segment.hide) is not None:
        bad |= report(_HIDE, counts > (hide.shape[2] if hide.shape[1] else -1))
        hidden = (hide[:, :1, : len(j)] != 0).any(1)
        seen &= ~pad(hidden, (0, len(j) - hidden.shape[1]))
    if (bias := segment.bias) is not None:
        bad |= report(_HIDE, counts > (bias.shape[3] if bias.shape[2] else -1))
        bias = bias[:, :, :1, : len(j)]
        bias = pad(bias, (0, len(j) - bias.shape[3], 0, 1 - bias.shape[2]))[:, :, 0]
    bad |= report(_SLOT, (seen & (slots >= math.prod(page_shape(segment)))).any(1))
    seen &= ~bad[:, None]
    kv_heads = key_heads(segment, width)
    # A product's bits may depend on how many are batched.
    values_each = CHUNK_VALUES if call["batch_invariant"] else k * (kv_heads * width + heads)
    for own in chunks(tokens, values_each):
        rows = _rows(call, segment, seen[own], slots[own])
        scores = _capped(call, rows.scores(*_queries(call, own, kv_heads)))
        if bias is not None:
            _add_bias(segment, scores, bias.expand(tokens, -1, -1)[own])
        scores = scores.where(seen[own, None, None], -math.inf)
        scores.masked_fill_(bad[own, None, None, None], math.nan)
        lse, out = scores.logsumexp(3).flatten(1), (scores.softmax(3) @ rows.v).flatten(1, 2)
        out.masked_fill_(lse[..., None] == -math.inf, 0)
        _store(call, own, out, lse, scores.amax(3).flatten(1))


def _require(segment: Segment, holds: bool, text: str) -> None:
    """The native library has checked this already, but only on the CPU."""
    if not holds:
        raise ValueError(f"{operator_of(segment)}: {text}")


def _ranges(segment: Segment, name: str, total: int, may_end_early: bool = False) -> list[range]:
    offsets = getattr(segment, name)
    ends = list(range(total + 1)) if offsets is None else offsets.tolist()
    reaches = ends[-1] == total or (may_end_early and ends[-1] < total)
    _require(
        segment,
        ends[0] == 0 and reaches and ends == sorted(ends),
        f"{name} must rise from 0 to {total}",
    )
    return [range(*pair) for pair in pairwise(ends)]


def _keys_of_sequences(segment: Segment) -> list[range]:
    """Returns each sequence's places in its pages, or the slots of packed or padded keys."""
    pages, size = page_shape(segment)
    if segment.block_table is not None and segment.seq_lens is not None:
        lengths, most = segment.seq_lens.tolist(), segment.block_table.shape[1] * size
        _require(
            segment, all(0 <= x <= most for x in lengths), f"seq_lens must be from 0 to {most}"
        )
        return [range(length) for length in lengths]
    if segment.k_lens is None:
        has_cache = segment.k is None or segment.value_cache is not None
        return _ranges(segment, "cu_seqlens_k", pages * size, has_cache)
    lengths, most = segment.k_lens.tolist(), pages * size // max(len(segment.k_lens), 1)
    starts = [0] * len(lengths) if segment.k_starts is None else segment.k_starts.tolist()
    spans = list(zip(starts, lengths, strict=True))
    inside = all(0 <= start <= start + length <= most for start, length in spans)
    _require(segment, inside, "k_starts and k_lens must stay within the keys")
    return [range(b * most + start, b * most + start + n) for b, (start, n) in enumerate(spans)]


def _rows_of_sequence(call: Call, segment: Segment, b: int, places: Tensor) -> _Rows:
    if segment.block_table is None:
        return _rows(call, segment, places >= 0, places)
    pages, size = page_shape(segment)
    page = segment.block_table[b, places // size].long()
    missing = report(_PAGE[operator_of(segment)], (page < 0) | (page >= pages))
    rows = _rows(call, segment, ~missing, page * size + places % size)
    return rows._replace(k=rows.k.masked_fill(missing[:, None], math.nan))


def _attend_sequence(call: Call, segment: Segment, b: int, tokens: range, keys: range) -> None:
    """The softmax runs over the blocks of the sequence's keys."""
    device, kv_heads = call["q"].device, key_heads(segment, call["q"].shape[2])
    for first in tokens[::QUERIES]:
        own = slice(first, min(first + QUERIES, tokens.stop))
        later = tokens.stop - 1 - torch.arange(own.start, own.stop, device=device)
        begins, ends = _seen(segment, own, len(keys) - later * segment.causal)
        # The rows of a key head run through the heads of its group, and then through the tokens.
        queries: list[Any] = [
            x if x is None else x.transpose(0, 1).flatten(1, 2)
            for x in _queries(call, own, kv_heads)
        ]
        top = queries[0].new_full((*queries[0].shape[:2], 1), -math.inf)
        weight, total = torch.zeros_like(top), top.new_zeros(*top.shape[:2], call["out"].shape[2])
        for begin in range(int(begins.min()), last := int(ends.max()), KEYS):
            j = torch.arange(begin, min(begin + KEYS, last), device=device)
            rows = _rows_of_sequence(call, segment, b, keys.start + j)
            unseen = (j < begins[:, None]) | (j >= ends[:, None])
            if segment.hide is not None:
                mask = segment.hide[b % len(segment.hide), first - tokens.start :]
                unseen |= mask[: len(later), begin : begin + len(j)] != 0
            scores = _capped(call, rows.scores(*queries))
            by_token = scores.unflatten(1, (len(later), -1))
            if segment.bias is not None:
                bias = segment.bias[b % len(segment.bias), :, first - tokens.start :]
                bias = bias[:, : len(later), begin : begin + len(j)]
                _add_bias(segment, by_token.transpose(0, 1), bias.transpose(0, 1))
            by_token.masked_fill_(unseen[:, None], -math.inf)
            new_top = top.maximum(scores.amax(2, keepdim=True))
            base = new_top.masked_fill(new_top == -math.inf, 0)
            p, fade, top = (scores - base).exp(), (top - base).exp(), new_top
            weight = weight * fade + p.sum(2, keepdim=True)
            total = total * fade + p @ rows.v
        state = (total / weight).masked_fill_(weight == 0, 0), top + weight.log(), top
        out, lse, top = (
            x.unflatten(1, (len(later), -1)).transpose(0, 1).flatten(1, 2) for x in state
        )
        _store(call, own, out, lse[..., 0], top[..., 0])


def attention(segments: Sequence[Segment], **call: Any) -> None:
    (segment,), (tokens, heads, _) = segments, call["q"].shape
    if heads == 0:
        return
    if segment.indices is not None:
        _attend_lists(call, segment, segment.indices)
        return
    sequences = list(
        zip(_ranges(segment, "cu_seqlens_q", tokens), _keys_of_sequences(segment), strict=True)
    )
    for name, mask in (("hide", segment.hide), ("bias", segment.bias)):
        if mask is not None:
            queries, most = mask.shape[-2:]
            fits = all(len(x) <= queries and len(y) <= most for x, y in sequences if x)
            _require(segment, fits, f"{name} must cover each sequence's queries and keys")
    for b, (own, keys) in enumerate(sequences):
        _attend_sequence(call, segment, b, own, keys)


def merge_states(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    sink: Tensor | None = None,
) -> None:
    each = torch.stack(list(lses))
    empty = each.isinf()
    each = each.masked_fill(empty, -math.inf)
    shares = each.softmax(0)[..., None] * torch.stack([x.float() for x in outs])
    merged = shares.masked_fill_(empty[..., None], 0).sum(0)
    _store({"out": out, "lse": lse, "sink": sink}, slice(None), merged, each.logsumexp(0))
