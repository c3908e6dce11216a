"""The functions themselves. Their memory follows the result and the keys in use."""

import math
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import (
    INDEX_DTYPES,
    VALUE_DTYPES,
    Renamed,
    allow,
    require,
    require_dtype,
    require_memory,
    require_one_device,
    require_size,
    shape_of,
)
from latenta.cache.paged import LatentCache
from latenta.integrations.deep_gemm.formats import dense_keys, paged_keys, queries_of
from latenta.ops.cache import read_cache
from latenta.ops.sparse import index_scores

# An MX cache is widened in pieces of at most so many sequences, and so many keys in all.
_SEQUENCES, _KEYS = 64, 1 << 15


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Float32 [T, S]. Row t has the keys from `start[t]` to before `end[t]`, and -inf elsewhere.

    Args:
        q, kv, weights: [T, H, D]; keys [S, D] with their scales [S]; and [T, H].
        max_seqlen_k: If set, the result is [T, max_seqlen_k], and column 0 is key `start[t]`.
    """
    op, ranges = "fp8_mqa_logits", (cu_seq_len_k_start, cu_seq_len_k_end)
    require(op, bool, clean_logits=clean_logits)
    return _dense(op, (q, None), kv, weights, *ranges, max_seqlen_k, torch.float32)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`fp8_mqa_logits`, where `q` is (e4m3 codes, None), or (codes, e8m0 scales) like `kv`.

    DeepGEMM's newest signature has `max_seqlen_k` in the place of `clean_logits`. Give it by
    keyword, which every release takes; a number in that place is refused.
    """
    op, ranges = "fp8_fp4_mqa_logits", (cu_seq_len_k_start, cu_seq_len_k_end)
    _refuse_shifted(op, clean_logits, "max_seqlen_k")
    allow(op, Tensor, schedule_meta=schedule_meta)
    return _dense(op, q, kv, weights, *ranges, max_seqlen_k, logits_dtype)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros of DeepGEMM's shape: each call plans its own work."""
    op = "get_paged_mqa_logits_metadata"
    require(op, Tensor, context_lens=context_lens)
    require_size(op, 0, block_kv=block_kv, num_sms=num_sms)
    allow(op, Tensor, indices=indices)
    return context_lens.new_zeros(num_sms + 1, 2, dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: object,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Float32 [B * n, max_context_len], with -inf past each query's keys.

    Args:
        q, weights: [B, n, H, D] and [B * n, H].
        kv_cache: uint8 [pages, page_size, 1, D + 4]. A page holds its codes, then its scales.
        context_lens: [B, n], each query's count of keys; or [B], that of the last of n in a row.
        indices: Says which rows are of one request, which changes no result.
    """
    op, pages = "fp8_paged_mqa_logits", (context_lens, block_table, max_context_len)
    require(op, bool, clean_logits=clean_logits)
    allow(op, Tensor, indices=indices)
    return _paged(op, (q, None), kv_cache, weights, *pages, torch.float32)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: object,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` in any format. An MX cache is widened, one piece at a time."""
    op, pages = "fp8_fp4_paged_mqa_logits", (context_lens, block_table, max_context_len)
    _refuse_shifted(op, clean_logits, "indices")
    allow(op, Tensor, indices=indices)
    return _paged(op, q, kv_cache, weights, *pages, logits_dtype)


def _refuse_shifted(op: str, clean_logits: object, successor: str) -> None:
    if not isinstance(clean_logits, bool):
        raise TypeError(
            f"{op}: clean_logits must be a bool, got {type(clean_logits).__name__}; newer releases "
            f"of DeepGEMM have {successor} in its place, so give {successor} by keyword"
        )


def _prepared(
    op: str, q: Tensor, weights: Tensor, dtype: object, name: str, columns: int
) -> tuple[Tensor, Tensor]:
    """Returns the weights times the factor that `index_scores` divides by, and a new result."""
    tokens, heads, width = q.shape
    shape_of(op, "weights", weights, "T, H", tokens, heads)
    require_dtype(op, (*VALUE_DTYPES, torch.float64), weights=weights)
    if not isinstance(dtype, torch.dtype) or dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{op}: logits_dtype must be float32 or bfloat16, got {dtype}")
    require_memory(op, q.device, 4 * tokens * columns, **{name: columns})
    unscaled = weights.float().contiguous() * math.sqrt(max(heads * width, 1))
    return unscaled, q.new_empty(tokens, columns, dtype=torch.float32)


def _dense(
    op: str,
    q: Any,
    kv: Any,
    weights: Tensor,
    start: Tensor,
    end: Tensor,
    most: int,
    dtype: torch.dtype,
) -> Tensor:
    queries, form = queries_of(op, q, "T, H, D")
    cache, tokens, device = dense_keys(op, kv, form, queries), len(queries), queries.device
    ranges = {"cu_seq_len_k_start": start, "cu_seq_len_k_end": end}
    for name, each in ranges.items():
        shape_of(op, name, each, "T", tokens)
    require_dtype(op, INDEX_DTYPES, **ranges)
    require_one_device(op, q=queries, weights=weights, **ranges)
    require_size(op, 0, max_seqlen_k=most)
    keys = cache.pages
    weights, out = _prepared(
        op, queries, weights, dtype, "max_seqlen_k" if most else "kv", most or keys
    )
    options: dict[str, Any] = {"causal": False, "out": out}
    if most:  # Each token is a sequence, whose table lists the keys of its row.
        first = start.long().clamp(-most, keys)
        index = torch.int32 if keys + most < 2**31 else torch.int64
        table = first.to(index)[:, None] + torch.arange(most, dtype=index, device=device)
        table.clamp_(0, max(keys - 1, 0))
        lengths = (end.long().clamp(0, keys) - first).clamp(0, most if keys else 0)
        options["first_visible"] = -first
    else:
        table = torch.arange(keys, device=device)[None]
        lengths = table.new_full((1,), keys)
        options |= {"first_visible": start, "visible": end}
        options["cu_seqlens_q"] = torch.arange(2, device=device) * tokens
    with Renamed(op, {"key_cache": "kv", "cache.latent": "kv[0]"}):
        return index_scores(queries, weights, cache, table, lengths, **options).to(dtype)


def _paged(
    op: str,
    q: Any,
    kv_cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    most: int,
    dtype: torch.dtype,
) -> Tensor:
    queries, form = queries_of(op, q, "B, n, H, D")
    batch, count, device = *queries.shape[:2], queries.device
    require(op, Tensor, context_lens=lengths)
    if lengths.shape not in ((batch,), (batch, count)):
        raise ValueError(
            f"{op}: context_lens must have shape [{batch}, {count}], got {list(lengths.shape)}"
        )
    with Renamed(op, {"tensor": "kv_cache"}):
        cache = paged_keys(op, kv_cache, form)
    shape_of(op, "block_table", table, "B, pages", batch)
    pages = {"context_lens": lengths, "block_table": table}
    require_dtype(op, INDEX_DTYPES, **pages)
    require_one_device(op, q=queries, kv_cache=kv_cache, weights=weights, **pages)
    require_size(op, 0, max_context_len=most)
    queries = queries.flatten(0, 1)
    weights, out = _prepared(op, queries, weights, dtype, "max_context_len", most)
    if out.shape[0] == 0:
        return out.to(dtype)
    if lengths.dim() == 1:
        visible = lengths[:, None] + torch.arange(1 - count, 1, device=device)
    else:
        visible, lengths = lengths, lengths.amax(1)
    longest = min(most, table.shape[1] * cache.page_size)
    if _is_readable(lengths):
        longest = _checked_longest(op, lengths, longest)
    if form.is_mx:
        _score_in_pieces(op, queries, weights, cache, table, lengths, visible, longest, out)
        return out.to(dtype)
    offsets = torch.arange(batch + 1, device=device) * count
    options: dict[str, Any] = {"cu_seqlens_q": offsets, "visible": visible.flatten(), "out": out}
    with Renamed(op, {"key_cache": "kv_cache", "seq_lens": "context_lens"}):
        return index_scores(queries, weights, cache, table, lengths, causal=False, **options).to(
            dtype
        )


def _is_readable(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _checked_longest(op: str, lengths: Tensor, most: int) -> int:
    shortest, longest = map(int, lengths.aminmax())
    if shortest < 0 or longest > most:
        raise ValueError(
            f"{op}: context_lens must be in [0, {most}], which max_context_len and block_table "
            f"allow, got {shortest if shortest < 0 else longest}"
        )
    return longest


def _score_in_pieces(
    op: str,
    q: Tensor,
    weights: Tensor,
    cache: LatentCache,
    table: Tensor,
    lengths: Tensor,
    visible: Tensor,
    longest: int,
    out: Tensor,
) -> None:
    """Widens some keys of some sequences into a plain cache, scores them, and goes on."""
    (batch, count), size, device = visible.shape, cache.page_size, q.device
    out.fill_(-math.inf)
    for b in range(0, batch, _SEQUENCES):
        some, rows = slice(b, b + _SEQUENCES), slice(b * count, (b + _SEQUENCES) * count)
        own, numbers = lengths[some], torch.arange(len(lengths[some]) + 1, device=device)
        end, step = int(own.max()) if _is_readable(own) else longest, _KEYS // len(own)
        for first in range(0, end, step):
            places = torch.arange(first, min(first + step, end), device=device)
            pages, used = table[some][:, places // size].long(), places < own[:, None]
            is_bad = (pages < 0) | (pages >= cache.pages)
            if _is_readable(pages) and len(bad := pages[is_bad & used]):
                raise ValueError(
                    f"{op}: block_table must have pages in [0, {cache.pages}), got {int(bad[0])}"
                )
            # On a GPU, a slot past the cache's end is reported, where a negative one would not be.
            slots = (pages.masked_fill(is_bad, cache.pages) * size + places % size).where(used, -1)
            keys = read_cache(cache, slots.flatten()).latent.view(*slots.shape, -1)
            # A length that no piece can hold stays too long in the last, so that it is reported.
            left = (
                (own - first).clamp(0, None if first + step >= end else step).where(own >= 0, own)
            )
            index_scores(
                q[rows],
                weights[rows],
                keys,
                numbers[:-1, None],
                left,
                cu_seqlens_q=numbers * count,
                causal=False,
                visible=visible[some].flatten() - first,
                out=out[rows, first : first + len(places)],
            )
