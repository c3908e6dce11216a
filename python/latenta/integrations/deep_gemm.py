"""DeepGEMM's functions for an indexer's logits, on any device. Only conventions are translated.

`logit[t, j] = sum_h weights[t, h] * relu(q[t, h] . k[j])`, with no further factor. Queries and keys
are e4m3, each key with a float32 scale; or e2m1, with an e8m0 scale for each 32 channels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, require_count
from latenta.cache.paged import LatentCache
from latenta.cache.parts import E2M1, E4M3, E8M0, BytePlace, RowPart
from latenta.ops.cache import read_cache
from latenta.ops.sparse import index_scores

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

_FP4_GROUP = 32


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
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *ranges, clean_logits, max_seqlen_k)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits`, where `q` is (e4m3 codes, None), or (e2m1 codes, scales) like `kv`."""
    op, start, end = "fp8_fp4_mqa_logits", cu_seq_len_k_start, cu_seq_len_k_end
    queries = _queries(op, q, 3)
    keys, scales = _pair(op, "kv", kv)
    require(op, Tensor, cu_seq_len_k_start=start, cu_seq_len_k_end=end, **{"kv[1]": scales})
    require_count(op, 0, max_seqlen_k=max_seqlen_k)
    if keys.dim() != 2 or len(scales) != len(keys):
        raise ValueError(
            f"{op}: kv must be keys [S, D] and their S scales, got {list(keys.shape)} and "
            f"{list(scales.shape)}"
        )
    if q[1] is None:
        _require_fp8(op, "kv[0]", keys)
        cache = LatentCache(
            keys[:, None], queries.new_empty(len(keys), 1, 0), scales.reshape(-1, 1, 1)
        )
    else:
        rows = _from_fp4(op, "kv", keys, scales)[:, None]
        cache = LatentCache(rows, rows[..., :0])
    table = torch.arange(len(keys), device=keys.device)[None]
    offsets = torch.arange(2, device=keys.device) * len(queries)
    options = {"cu_seqlens_q": offsets, "first_visible": start, "visible": end}
    logits = _logits(
        op,
        queries,
        weights,
        cache,
        table,
        table.new_full((1,), len(keys)),
        len(keys),
        logits_dtype,
        options,
    )
    if max_seqlen_k == 0:
        return logits
    columns = start[:, None] + torch.arange(max_seqlen_k, device=start.device)
    padded = torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
    return padded.gather(1, columns.clamp(0, len(keys)))


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros of DeepGEMM's shape: each call plans its own work."""
    op = "get_paged_mqa_logits_metadata"
    require(op, Tensor, context_lens=context_lens)
    require_count(op, 0, num_sms=num_sms)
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
    pages = context_lens, block_table, schedule_meta, max_context_len
    return fp8_fp4_paged_mqa_logits(
        (q, None), kv_cache, weights, *pages, clean_logits, indices=indices
    )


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
    """`fp8_paged_mqa_logits` in either form. An e2m1 cache is widened into a copy at each call."""
    op = "fp8_fp4_paged_mqa_logits"
    queries = _queries(op, q, 4)
    require(op, Tensor, kv_cache=kv_cache, context_lens=context_lens, block_table=block_table)
    require_count(op, 0, max_context_len=max_context_len)
    allow(op, Tensor, indices=indices)
    batch, count, _, width = queries.shape
    size = width + 4 if q[1] is None else width // 2 + width // _FP4_GROUP
    if kv_cache.dim() != 4 or kv_cache.shape[2:] != (1, size) or kv_cache.dtype != torch.uint8:
        raise ValueError(
            f"{op}: kv_cache must be uint8 of shape [pages, page_size, 1, {size}], "
            f"got {kv_cache.dtype} of shape {list(kv_cache.shape)}"
        )
    if context_lens.shape not in ((batch,), (batch, count)):
        raise ValueError(
            f"{op}: context_lens must have shape [{batch}, {count}], got {list(context_lens.shape)}"
        )
    options: dict[str, Any] = {
        "cu_seqlens_q": torch.arange(batch + 1, device=queries.device) * count
    }
    lengths, options["causal"] = context_lens, context_lens.dim() == 1
    if context_lens.dim() == 2:
        lengths, options["visible"] = context_lens.amax(1), context_lens.flatten()
    if q[1] is None:
        cache = LatentCache.from_planar(kv_cache[:, :, 0])
    else:
        cache, block_table = _gathered(kv_cache[:, :, 0], width, block_table, lengths)
    pages = cache, block_table, lengths, max_context_len
    return _logits(op, queries.flatten(0, 1), weights, *pages, logits_dtype, options)


def _logits(
    op: str,
    q: Tensor,
    weights: Tensor,
    cache: LatentCache,
    table: Tensor,
    lengths: Tensor,
    columns: int,
    dtype: torch.dtype,
    options: dict[str, Any],
) -> Tensor:
    require(op, Tensor, weights=weights)
    if dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{op}: logits_dtype must be float32 or bfloat16, got {dtype}")
    out = q.new_empty(len(q), columns, dtype=torch.float32)
    unscaled = weights.float() * math.sqrt(max(q.shape[1] * q.shape[2], 1))
    options = {"causal": False, "out": out, **options}
    return index_scores(q, unscaled, cache, table, lengths, **options).to(dtype)


def _pair(op: str, name: str, pair: Any) -> tuple[Tensor, Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not isinstance(pair[0], Tensor):
        raise TypeError(
            f"{op}: {name} must be a pair of codes and scales, got {type(pair).__name__}"
        )
    return pair[0], pair[1]


def _require_fp8(op: str, name: str, codes: Tensor) -> None:
    if codes.dtype != E4M3:
        raise TypeError(f"{op}: {name} must be {E4M3}, got {codes.dtype}")


def _queries(op: str, q: Any, axes: int) -> Tensor:
    """In bfloat16, which holds them exactly."""
    codes, scales = _pair(op, "q", q)
    if codes.dim() != axes:
        raise ValueError(f"{op}: q must have {axes} axes, got shape {list(codes.shape)}")
    if scales is not None:
        return _from_fp4(op, "q", codes, scales)
    _require_fp8(op, "q", codes)
    return codes.bfloat16()


def _fp4_pages(pages: Tensor, width: int) -> LatentCache:
    groups = width // _FP4_GROUP
    part = RowPart(
        width, E2M1, BytePlace(0, width // 2), groups, E8M0, BytePlace(width // 2, groups)
    )
    return LatentCache.from_parts(pages, [part])


def _from_fp4(op: str, name: str, codes: Tensor, scales: Tensor) -> Tensor:
    count, width = math.prod(codes.shape[:-1]), 2 * codes.shape[-1]
    if codes.itemsize != 1 or scales.nbytes * _FP4_GROUP != count * width:
        raise ValueError(
            f"{op}: {name} must have e2m1 codes as bytes, and a byte of scale for each 32 of them, "
            f"got {codes.nbytes} and {scales.nbytes} bytes"
        )
    both = [
        x.contiguous().view(torch.uint8).view(count, 1, width // n)
        for x, n in ((codes, 2), (scales, _FP4_GROUP))
    ]
    rows = read_cache(
        _fp4_pages(torch.cat(both, 2), width), torch.arange(count, device=codes.device)
    )
    return rows.latent.view(*codes.shape[:-1], width)


def _gathered(
    pages: Tensor, width: int, table: Tensor, lengths: Tensor
) -> tuple[LatentCache, Tensor]:
    """The keys in use as a plain cache, in which each sequence is one page."""
    size = pages.shape[1]
    places = torch.arange(table.shape[1] * size, device=table.device)
    slots = table[:, places // size].long() * size + places % size
    # A negative page must be refused like any other bad one, and not be read as zeros.
    slots = slots.where(slots >= 0, len(pages) * size).where(places < lengths[:, None], -1)
    rows = read_cache(_fp4_pages(pages, width), slots.flatten()).latent.view(*slots.shape, width)
    return LatentCache(rows, rows[..., :0]), torch.arange(len(rows), device=table.device)[:, None]
