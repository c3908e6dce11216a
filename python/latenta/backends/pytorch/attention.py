"""Dense attention in float32, block by block. It reads lengths on the host."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from latenta.backends.flags import fault, report
from latenta.backends.pytorch.cache import picked, rows_at
from latenta.cache.nz import by_strip

QUERIES, KEYS = 128, 1024  # In a block

_PAGE = {
    op: fault(op, "block_table had a page outside the cache, so its rows are NaN")
    for op in ("mla_decode", "paged_attention")
}

# Of a sequence's places from `begin` to `end`: keys and values [Hkv, places, width].
Load = Callable[[int, int], tuple[Tensor, Tensor]]


def _require(op: str, holds: bool, text: str) -> None:
    """The native library has checked this already, but only on the CPU."""
    if not holds:
        raise ValueError(f"{op}: {text}")


def _ranges(op: str, name: str, offsets: Tensor | None, total: int) -> list[tuple[int, int]]:
    ends = list(range(total + 1)) if offsets is None else offsets.tolist()
    rises = ends[0] == 0 and ends[-1] == total and ends == sorted(ends)
    _require(op, rises, f"{name} must rise from 0 to {total}")
    return list(pairwise(ends))


def _store(given: dict[str, Any], rows: slice, out: Tensor, lse: Tensor) -> None:
    if (sink := given.get("sink")) is not None:
        out = out * (lse - sink).sigmoid().masked_fill(lse == -math.inf, 0)[..., None]
    given["out"][rows], given["lse"][rows] = out, lse


def _attend(
    given: dict[str, Any], q: Tensor, tokens: range, length: int, load: Load, hide: Tensor | None
) -> None:
    """One sequence, with a softmax that runs over the blocks of its keys."""
    for first in tokens[::QUERIES]:
        rows = slice(first, min(first + QUERIES, tokens.stop))
        later = tokens.stop - 1 - torch.arange(rows.start, rows.stop, device=q.device)
        ends = length - later * given["causal"]
        if given.get("visible") is not None:
            ends = ends.minimum(given["visible"][rows])
        ends = ends.clamp(min=0)
        begins = (ends - (given.get("window") or length)).clamp(min=0)
        if given.get("first_visible") is not None:
            begins = begins.maximum(given["first_visible"][rows]).minimum(ends)
        queries = q[rows].float().transpose(0, 1) * given["scale"]
        top = queries.new_full((*queries.shape[:2], 1), -math.inf)
        weight, total = torch.zeros_like(top), top.new_zeros(*top.shape[:2], given["out"].shape[2])
        for begin in range(int(begins.min()), last := int(ends.max()), KEYS):
            k, v = (x.float()[:, None] for x in load(begin, min(begin + KEYS, last)))
            j = torch.arange(begin, begin + k.shape[2], device=q.device)
            scores = (queries.unflatten(0, (len(k), -1)) @ k.mT).flatten(0, 1)
            scores.masked_fill_((j < begins[:, None]) | (j >= ends[:, None]), -math.inf)
            if hide is not None:
                own = hide[rows.start - tokens.start : rows.stop - tokens.start]
                scores.masked_fill_(own[:, begin : begin + len(j)] != 0, -math.inf)
            new_top = top.maximum(scores.amax(2, keepdim=True))
            base = new_top.masked_fill(new_top == -math.inf, 0)
            p, fade, top = (scores - base).exp(), (top - base).exp(), new_top
            weight = weight * fade + p.sum(2, keepdim=True)
            total = total * fade + (p.unflatten(0, (len(k), -1)) @ v).flatten(0, 1)
        out = (total / weight).masked_fill_(weight == 0, 0)
        _store(given, rows, out.transpose(0, 1), (top + weight.log())[..., 0].T)


def _attend_each(
    op: str,
    given: dict[str, Any],
    q: Tensor,
    tokens: Sequence[tuple[int, int]],
    lengths: Sequence[int],
    load: Callable[[int, int, int], tuple[Tensor, Tensor]],
) -> None:
    masks, sequences = (
        given.get("hide"),
        [(range(*x), n) for x, n in zip(tokens, lengths, strict=True)],
    )
    if masks is not None:
        fits = all(len(x) <= masks.shape[1] and n <= masks.shape[2] for x, n in sequences if x)
        _require(op, fits, "hide must cover each sequence's queries and keys")
    for b, (own, length) in enumerate(sequences if q.shape[1] else ()):
        _attend(
            given,
            q,
            own,
            length,
            partial(load, b),
            None if masks is None else masks[b % len(masks)],
        )


def _attend_pages(
    op: str, given: dict[str, Any], q: Tensor, pages: Tensor, rows_of: Callable[..., Any]
) -> None:
    """`rows_of(found, page, row)` gives keys and values [places, Hkv, width]."""
    table, lengths, (count, size) = (
        given["block_table"],
        given["seq_lens"].tolist(),
        pages.shape[:2],
    )
    tokens, room = _ranges(op, "cu_seqlens_q", given["cu_seqlens_q"], len(q)), table.shape[1] * size
    _require(op, all(0 <= x <= room for x in lengths), f"seq_lens must be from 0 to {room}")

    def load(b: int, begin: int, end: int) -> tuple[Tensor, Tensor]:
        j = torch.arange(begin, end, device=q.device)
        page = table[b, j // size]
        found = (page >= 0) & (page < count)
        k, v = (x.transpose(0, 1) for x in rows_of(found, page, j % size))
        return k.masked_fill(report(_PAGE[op], ~found)[:, None], math.nan), v

    _attend_each(op, given, q, tokens, lengths, load)


def mla_decode(**given: Any) -> None:
    cache, q = given["cache"], given["q_latent"]
    if given.get("q_scale") is not None:
        q = q * given["q_scale"][..., None]

    def rows_of(*places: Tensor) -> tuple[Tensor, Tensor]:
        latent, rope = rows_at(cache, *places)
        return torch.cat([latent, rope], 1)[:, None], latent[:, None]

    _attend_pages("mla_decode", given, torch.cat([q, given["q_rope"]], 2), cache.latent, rows_of)


def paged_attention(**given: Any) -> None:
    q = torch.cat([x for x in (given["q"], given.get("q_rope")) if x is not None], 2)
    caches = [given[x] for x in ("k_cache", "v_cache", "rope_cache") if given.get(x) is not None]

    def rows_of(*places: Tensor) -> tuple[Tensor, Tensor]:
        k, v, *rope = (
            picked(by_strip(x) if given["nz"] else x, *places).flatten(2) for x in caches
        )
        return torch.cat([k, *(x.expand(-1, k.shape[1], -1) for x in rope)], 2), v

    _attend_pages("paged_attention", given, q, caches[0], rows_of)


def varlen_attention(**given: Any) -> None:
    op = "varlen_attention"
    q, keys = (
        given["q"],
        [given[name] for name in ("k", "v", "k_rope") if given.get(name) is not None],
    )
    if given.get("q_rope") is not None:
        q = torch.cat([q, given["q_rope"]], 2)
    tokens = _ranges(op, "cu_seqlens_q", given["cu_seqlens_q"], len(q))
    if (offsets := given.get("cu_seqlens_k")) is not None:
        spans = _ranges(op, "cu_seqlens_k", offsets, len(keys[0]))
        keys = [x.transpose(0, 1).expand(len(spans), -1, -1, -1) for x in keys]
    else:
        lengths, starts = given["k_lens"].tolist(), given.get("k_starts")
        starts = [0] * len(lengths) if starts is None else starts.tolist()
        spans = [(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        inside = all(0 <= begin <= end <= keys[0].shape[2] for begin, end in spans)
        _require(op, inside, "k_starts and k_lens must lie within the keys")

    def load(b: int, begin: int, end: int) -> tuple[Tensor, Tensor]:
        k, v, *rope = (x[b, :, spans[b][0] + begin : spans[b][0] + end] for x in keys)
        return torch.cat([k, *(x.expand(len(k), -1, -1) for x in rope)], 2), v

    _attend_each(op, given, q, tokens, [end - begin for begin, end in spans], load)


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
