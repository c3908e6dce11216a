"""The functions at the top of FlashMLA's package."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import (
    INDEX_DTYPES,
    VALUE_DTYPES,
    Renamed,
    allow,
    require,
    require_count,
    require_dtype,
    require_number,
    require_one_device,
    shape_of,
)
from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment
from latenta.ops.attention import mla_decode, varlen_attention
from latenta.ops.sparse import sparse_mla

FP8_ENTRY_BYTES = 656
_KEY_WIDTHS = {FP8_ENTRY_BYTES: 576, 584: 512, 528: 512, 288: 512, 352: 576}  # By a token's bytes


# The operators' names for the arguments of `flash_mla_with_kvcache`
_NAMES = {
    **dict.fromkeys(("q_latent", "q_rope"), "q"),
    **dict.fromkeys(("the cache", "cache.latent", "cache.rope", "tensor"), "k_cache"),
    "seq_lens": "cache_seqlens",
    "counts": "topk_length",
    "sink": "attn_sink",
    "segments[0].indices": "extra_indices_in_kvcache",
    "segments[0].counts": "extra_topk_length",
    "segments[0].cache": "extra_k_cache",
}


class FlashMLASchedMeta:
    """Holds nothing: each call plans its own work, on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Takes the arguments of any FlashMLA release. Its result serves all shapes and lengths."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | bool | None = None,
    *,
    enable_batch_invariant: bool = False,
    planar: bool = False,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the output [B, Q, H, head_dim_v] and the LSE [B, H, Q].

    Args:
        q: [B, Q, H, D].
        k_cache: [pages, page_size, Hk, D], whose first `head_dim_v` channels are also the value;
            with `is_fp8_kvcache`, 656, 584, 528, 288 or 352 bytes a token.
        block_table, cache_seqlens: [B, pages] and [B]; not read if there are `indices`.
        indices, topk_length: Slots [B, Q, k], of which a negative one is none; and how many of
            them each sequence reads, [B].
        attn_sink: [H], float32.
        extra_k_cache, extra_indices_in_kvcache, extra_topk_length: More keys, in the same forms.
        is_fp8_kvcache: May be left out with a cache of bytes, which can be nothing else.
        out: A tensor for the result, as in vLLM's fork. A bool in this place is
            `enable_batch_invariant`, as in FlashMLA itself.
        enable_batch_invariant: On a GPU, a row's bits do not depend on its batch.
        planar: Pages of 528 or 288 bytes a token hold all their codes and then all their scales, as
            in vLLM 0.32. By default each token's scales follow its codes. Nothing else tells which.
    """
    op = "flash_mla_with_kvcache"
    batch, queries, heads, width = shape_of(op, "q", q, "B, Q, H, D")
    require(op, bool, causal=causal, is_fp8_kvcache=is_fp8_kvcache, planar=planar)
    if isinstance(out, bool):
        out, enable_batch_invariant = None, out or enable_batch_invariant
    require(op, bool, enable_batch_invariant=enable_batch_invariant)
    allow(op, Tensor, num_splits=num_splits)
    require_dtype(op, VALUE_DTYPES, q=q)
    lists = {"indices": indices, "extra_indices_in_kvcache": extra_indices_in_kvcache}
    lists |= {"topk_length": topk_length, "extra_topk_length": extra_topk_length}
    require_dtype(op, INDEX_DTYPES, **lists)
    require_one_device(
        op, q=q, k_cache=k_cache, extra_k_cache=extra_k_cache, attn_sink=attn_sink, out=out, **lists
    )
    is_fp8_kvcache |= isinstance(k_cache, Tensor) and k_cache.itemsize == 1
    _check_value_width(op, "head_dim_v", head_dim_v, width)
    _check_sink(op, attn_sink, heads)
    scopes = [("", k_cache, "indices", indices, topk_length)]
    if extra_k_cache is not None or extra_indices_in_kvcache is not None:
        extra = "extra_indices_in_kvcache", extra_indices_in_kvcache
        scopes.append(("extra_", extra_k_cache, *extra, extra_topk_length))  # type: ignore[arg-type]
    elif extra_topk_length is not None:
        raise ValueError(f"{op}: extra_topk_length must come with extra_k_cache")
    if indices is None and (topk_length is not None or len(scopes) > 1):
        raise ValueError(f"{op}: topk_length and extra_k_cache must come with indices")
    if indices is not None and causal:
        raise ValueError(f"{op}: causal must be False with indices")

    out = _result(op, out, q, (batch, queries, heads, head_dim_v))
    if batch > 1 and queries > 1 and out.stride(0) != queries * out.stride(1):
        raise ValueError(f"{op}: out must have its queries evenly spaced, got {out.stride()}")
    rows, scale = q.flatten(0, 1), _scale(op, softmax_scale, width)
    state = AttentionState(out.flatten(0, 1), _new_lse(rows, len(rows), heads))

    by_scope = []  # A segment for each key head
    for prefix, pages, name, slots, counts in scopes:
        caches = _caches(op, f"{prefix}k_cache", pages, rows, head_dim_v, is_fp8_kvcache, planar)
        if indices is not None:
            shape_of(op, name, slots, "B, Q, k", batch, queries)
        if counts is not None:
            shape_of(op, f"{prefix}topk_length", counts, "B", batch)
            counts = counts[:, None].expand(batch, queries).flatten()
        slots = None if slots is None else slots.flatten(0, 1)
        by_scope.append([Segment(cache, slots, counts) for cache in caches])

    groups = math.lcm(*map(len, by_scope))
    for group, own in enumerate(_groups(heads, groups)):
        first, *others = (each[group * len(each) // groups] for each in by_scope)
        assert first.cache is not None
        parts = rows[:, own, :head_dim_v], rows[:, own, head_dim_v:], first.cache
        options: dict[str, Any] = {"out": state.out[:, own], "lse": state.lse[:, own]}
        options |= {"scale": scale, "sink": None if attn_sink is None else attn_sink[own]}
        options["round_probabilities"] = round_probabilities
        options["batch_invariant"] = enable_batch_invariant
        if first.indices is not None:
            with Renamed(op, _NAMES):
                sparse_mla(*parts, first.indices, counts=first.counts, segments=others, **options)
            continue
        require(op, Tensor, block_table=block_table, cache_seqlens=cache_seqlens)
        places: Any = block_table, cache_seqlens
        if queries != 1:
            options["cu_seqlens_q"] = torch.arange(batch + 1, device=q.device) * queries
        with Renamed(op, _NAMES):
            mla_decode(*parts, *places, causal=causal, **options)

    lse = _mark_empty(state.lse).view(batch, queries, heads).transpose(1, 2)
    return out, lse.contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output [T, H, d_v], each row's largest score [T, H], and the LSE [T, H].

    Args:
        q, kv: [T, H, D] and [S, Hk, D].
        indices: [T, Hk, k] rows of `kv`; one that is negative or past its end is none.
        topk_length: [T], how many of its indices each token reads.
    """
    op = "flash_mla_sparse_fwd"
    tokens, heads, width = shape_of(op, "q", q, "T, H, D")
    length, key_heads, _ = shape_of(op, "kv", kv, "S, Hk, D")
    shape_of(op, "indices", indices, "T, Hk, k", tokens, key_heads)
    _check_value_width(op, "d_v", d_v, width)
    _check_sink(op, attn_sink, heads)
    if topk_length is not None:
        shape_of(op, "topk_length", topk_length, "T", tokens)
    require_number(op, "sm_scale", sm_scale)
    require_dtype(op, VALUE_DTYPES, q=q)
    require_dtype(op, INDEX_DTYPES, indices=indices, topk_length=topk_length)
    require_one_device(
        op, q=q, kv=kv, indices=indices, attn_sink=attn_sink, topk_length=topk_length, out=out
    )
    names = _NAMES | dict.fromkeys(("the cache", "cache.latent", "cache.rope"), "kv")
    caches = _caches(op, "kv", kv[:, None], q, d_v, False)
    out = _result(op, out, q, (tokens, heads, d_v))
    largest, lse = _new_lse(q, tokens, heads), _new_lse(q, tokens, heads)
    indices = indices.where(indices < length, -1)
    for head, (cache, own) in enumerate(zip(caches, _groups(heads, key_heads), strict=True)):
        with Renamed(op, names):
            sparse_mla(
                q[:, own, :d_v],
                q[:, own, d_v:],
                cache,
                indices[:, head],
                scale=sm_scale,
                counts=topk_length,
                sink=None if attn_sink is None else attn_sink[own],
                out=out[:, own],
                lse=lse[:, own],
                max_logits=largest[:, own],
                round_probabilities=round_probabilities,
            )
    return out, largest, _mark_empty(lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the output [T, H, Dv] and the LSE [T, H], which is dense along T. Forward only.

    The offsets alone give the lengths, and every call is deterministic.
    """
    op = "flash_attn_varlen_func"
    tokens, heads, width = shape_of(op, "q", q, "T, H, D")
    require(op, Tensor, cu_seqlens_qo=cu_seqlens_qo, cu_seqlens_kv=cu_seqlens_kv)
    require_one_device(op, q=q, k=k, v=v, cu_seqlens_qo=cu_seqlens_qo, cu_seqlens_kv=cu_seqlens_kv)
    require_number(op, "max_seqlen_qo", max_seqlen_qo, 0)
    require_number(op, "max_seqlen_kv", max_seqlen_kv, 0)
    require_number(op, "dropout_p", dropout_p)
    require(op, bool, deterministic=deterministic, is_varlen=is_varlen)
    if dropout_p != 0:
        raise ValueError(f"{op}: dropout_p must be 0, got {dropout_p}")
    options: dict[str, Any] = {"scale": _scale(op, softmax_scale, width), "causal": causal}
    options["round_probabilities"] = round_probabilities
    lse = _new_lse(q, heads, tokens).T
    with Renamed(op, {"cu_seqlens_q": "cu_seqlens_qo", "cu_seqlens_k": "cu_seqlens_kv"}):
        out = varlen_attention(q, k, v, cu_seqlens_qo, cu_seqlens_kv, lse=lse, **options).out
    return out, _mark_empty(lse)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor]:
    """`qkv` is [T, H, 2 * head_dim_qk + Dv]."""
    op = "flash_attn_varlen_qkvpacked_func"
    q, k, v = _unpacked(op, "qkv", qkv, head_dim_qk, 2)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    rest = *lengths, dropout_p, softmax_scale, causal, deterministic, is_varlen
    names = dict.fromkeys("qkv", "qkv")
    names |= {f"{x}_{y}": x for x in ("cu_seqlens", "max_seqlen") for y in ("qo", "kv")}
    with Renamed(op, names):
        return flash_attn_varlen_func(q, k, v, *rest, round_probabilities=round_probabilities)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    round_probabilities: bool = True,
) -> tuple[Tensor, Tensor]:
    """`kv` is [Tk, Hk, head_dim_qk + Dv]."""
    op = "flash_attn_varlen_kvpacked_func"
    k, v = _unpacked(op, "kv", kv, head_dim_qk, 1)
    lengths = cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv
    rest = *lengths, dropout_p, softmax_scale, causal, deterministic, is_varlen
    with Renamed(op, {"k": "kv", "v": "kv"}):
        return flash_attn_varlen_func(q, k, v, *rest, round_probabilities=round_probabilities)


def _check_value_width(op: str, name: str, value_width: int, width: int) -> None:
    require_count(op, 0, **{name: value_width})
    if value_width > width:
        raise ValueError(f"{op}: {name} must be at most q's width, {width}, got {value_width}")


def _check_sink(op: str, sink: Tensor | None, heads: int) -> None:
    if sink is not None:
        shape_of(op, "attn_sink", sink, "H", heads)
        if sink.dtype != torch.float32:
            raise TypeError(f"{op}: attn_sink must be float32, got {sink.dtype}")


def _caches(
    op: str,
    name: str,
    pages: Tensor,
    q: Tensor,
    value_width: int,
    is_fp8: bool,
    planar: bool = False,
) -> list[LatentCache]:
    """Views, one for each key head."""
    *_, key_heads, size = shape_of(op, name, pages, "pages, page_size, Hk, D")
    heads, width = q.shape[1:]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"{op}: {name} must have heads that divide q's {heads}, got {key_heads}")
    if is_fp8 and (_KEY_WIDTHS.get(size), pages.element_size(), value_width) != (width, 1, 512):
        raise ValueError(
            f"{op}: with is_fp8_kvcache, {name} must have entries of 656 or 352 bytes for keys of "
            f"576, or of 584, 528 or 288 for keys of 512, and values of 512; got {size} of "
            f"{pages.dtype}, for {width} and {value_width}"
        )
    if is_fp8 and pages.dtype not in (torch.uint8, torch.int8, torch.float8_e4m3fn):
        raise TypeError(f"{op}: {name} must be uint8, int8 or float8_e4m3fn, got {pages.dtype}")
    if is_fp8 and q.dtype != torch.bfloat16:
        raise TypeError(f"{op}: with is_fp8_kvcache, q must be bfloat16, got {q.dtype}")
    if not is_fp8 and pages.dtype != q.dtype:
        raise TypeError(f"{op}: {name} must be {q.dtype} like q, got {pages.dtype}")
    if not is_fp8 and size != width:
        raise ValueError(f"{op}: {name} must have q's width, {width}, got {size}")
    heads_pages = (pages.view(torch.uint8) if is_fp8 else pages).unbind(2)
    with Renamed(op, {"tensor": name, "latent": name}):
        if is_fp8 and size != FP8_ENTRY_BYTES:
            parts = f"{size}-planar" if planar and size in (528, 288) else str(size)
            return [LatentCache.from_parts(each, parts) for each in heads_pages]
        layout: dict[str, Any] = {"format": "fp8", "groups": 4, "dtype": q.dtype} if is_fp8 else {}
        return [LatentCache.from_packed(x, latent_dim=value_width, **layout) for x in heads_pages]


def _groups(heads: int, key_heads: int) -> Iterator[slice]:
    size = heads // key_heads
    return (slice(head * size, (head + 1) * size) for head in range(key_heads))


def _unpacked(op: str, name: str, packed: Tensor, width: int, keys: int) -> list[Tensor]:
    """Into so many parts of `width`, and the value."""
    total = shape_of(op, name, packed, "T, H, D")[2]
    require_count(op, 0, head_dim_qk=width)
    if keys * width > total:
        raise ValueError(f"{op}: head_dim_qk must be at most {total // keys}, got {width}")
    return list(packed.split([*[width] * keys, total - keys * width], 2))


def _result(op: str, out: Tensor | None, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    allow(op, Tensor, out=out)
    if out is not None and (out.shape, out.dtype) != (shape, q.dtype):
        raise ValueError(
            f"{op}: out must be {q.dtype} of shape {list(shape)}, "
            f"got {out.dtype} of shape {list(out.shape)}"
        )
    return q.new_empty(shape) if out is None else out


def _scale(op: str, given: float | None, width: int) -> float:
    if given is None:
        return float(max(width, 1) ** -0.5)
    require_number(op, "softmax_scale", given)
    return given


def _new_lse(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _mark_empty(lse: Tensor) -> Tensor:
    return lse.masked_fill_(lse == -torch.inf, torch.inf)
