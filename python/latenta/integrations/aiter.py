"""Two of AITER's Triton calls, with its names, argument orders, defaults and conventions."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.arguments import (
    INDEX_DTYPES,
    VALUE_DTYPES,
    Renamed,
    allow,
    refuse_given,
    require,
    require_choice,
    require_dtype,
    require_items,
    require_number,
    require_one_device,
    require_size,
    shape_of,
)
from latenta._core.errors import UnsupportedError
from latenta.ops.attention import varlen_attention
from latenta.ops.bmm import bmm_transpose_fp8

__all__ = [
    "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant",
    "flash_attn_varlen_func",
]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    sink: Tensor | None = None,
    config: dict[str, object] | None = None,
    *,
    round_probabilities: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output [T, H, Dv], and with `return_lse` also the LSE [T, H].

    The longest lengths, `deterministic` and `config` change no result. Dropout, `bias`,
    `alibi_slopes`, `return_attn_probs`, `block_table` and a right window are refused.

    Args:
        q, k, v: [T, H, Dk], [Tk, Hkv, Dk] and [Tk, Hkv, Dv].
        cu_seqlens_q, cu_seqlens_k: [B + 1], from 0. Rows of `q` past the last get zeros.
        causal: From the bottom right. A row that it leaves without a key has an LSE of 0.
        window_size: A query sees so many keys before its own place; with 0 or less, all.
        sink: [H]: a further score whose value is zero. The LSE counts it.
    """
    op = "flash_attn_varlen_func"
    refuse_given(op, bias=bias, alibi_slopes=alibi_slopes, block_table=block_table)
    require(op, bool, causal=causal, deterministic=deterministic, return_lse=return_lse)
    require(op, bool, return_attn_probs=return_attn_probs)
    allow(op, dict, config=config)
    require_number(op, "max_seqlen_q", max_seqlen_q, 0)
    require_number(op, "max_seqlen_k", max_seqlen_k, 0)
    require_number(op, "dropout_p", dropout_p)
    if softmax_scale is not None:
        require_number(op, "softmax_scale", softmax_scale)
    for name, value in (("dropout_p", dropout_p), ("return_attn_probs", return_attn_probs)):
        if value:
            raise UnsupportedError(f"{op}: {name} is not supported, got {value}")
    require_items(op, "window_size", window_size, int, 2)
    left, right = window_size
    if right != -1:
        raise UnsupportedError(f"{op}: window_size must be -1 to the right, got {right}")
    tokens, heads, width = shape_of(op, "q", q, "T, H, Dk")
    keys = shape_of(op, "k", k, "Tk, Hkv, Dk", None, None, width)[0]
    shape_of(
        op,
        "cu_seqlens_k",
        cu_seqlens_k,
        "B + 1",
        *shape_of(op, "cu_seqlens_q", cu_seqlens_q, "B + 1"),
    )
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    require_dtype(op, INDEX_DTYPES, **offsets)
    require_one_device(op, q=q, **offsets)
    left = left if left < tokens + keys else -1  # A wider window hides no key.
    if sink is not None:
        shape_of(op, "sink", sink, "H", heads)
        require_dtype(op, (*VALUE_DTYPES, torch.float64), sink=sink)
        sink = sink.float()
    cu_seqlens_q, cu_seqlens_k = _to_the_ends(cu_seqlens_q, cu_seqlens_k, tokens, keys)
    first_visible = None
    if left > 0 and not causal and len(cu_seqlens_q) > 1:
        first_visible = _places(cu_seqlens_q, cu_seqlens_k, tokens) - left
    with Renamed(op, {}):
        out, lse = varlen_attention(
            q,
            k,
            v,
            cu_seqlens_q,
            cu_seqlens_k,
            scale=max(width, 1) ** -0.5 if softmax_scale is None else softmax_scale,
            causal=causal,
            sink=sink,
            window=left + 1 if left > 0 and causal else None,
            first_visible=first_visible,
            round_probabilities=round_probabilities,
            out=out,
            lse=None if return_lse else False,
        )
    if not return_lse:
        return out
    whole = lse if sink is None else lse.logaddexp(sink)
    return out, whole.masked_fill_(lse == -math.inf, 0) if causal else whole


def _to_the_ends(of_q: Tensor, of_k: Tensor, tokens: int, keys: int) -> tuple[Tensor, Tensor]:
    """Queries past the last sequence become one without keys, and such keys one without queries."""
    can_read = of_q.is_cpu and not torch.compiler.is_compiling()
    if len(of_q) == 0 or (can_read and of_q[-1].item() >= tokens and of_k[-1].item() >= keys):
        return of_q, of_k
    return pad(of_q, (0, 2), value=tokens), pad(torch.cat([of_k, of_k[-1:]]), (0, 1), value=keys)


def _places(of_q: Tensor, of_k: Tensor, tokens: int) -> Tensor:
    """Of each query among its sequence's keys, if the last query is at the last key."""
    each = torch.arange(tokens, device=of_q.device)
    b = torch.searchsorted(of_q[1:-1].long().contiguous(), each, right=True)
    return each + (of_k.diff() - of_q[1:])[b]


def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X: Tensor,
    WQ: Tensor,
    w_scale: Tensor,
    group_size: int = 128,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    splitK: int | None = None,
    YQ: Tensor | None = None,
    transpose_bm: bool | None = False,
    transpose_bm_in: bool | None = False,
    config: dict[str, object] | None = None,
) -> Tensor:
    """`latenta.bmm_transpose_fp8`. `splitK` is refused, and `config` changes no result.

    Args:
        X: [H, T, K], or with `transpose_bm_in` [T, H, K].
        WQ: [H, N, K]: float8_e4m3fn, float8_e4m3fnuz or int8.
        w_scale: One value.
        bias: [H, 1, N]. The sum is rounded to its dtype before it is added.
        YQ: A tensor for the result: [H, T, N], or with `transpose_bm` [T, H, N].
    """
    op = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
    refuse_given(op, splitK=splitK)
    require_choice(op, "dtype", dtype, (torch.bfloat16, torch.float16))
    require_size(op, 1, group_size=group_size)
    allow(op, bool, transpose_bm=transpose_bm, transpose_bm_in=transpose_bm_in)
    allow(op, dict, config=config)
    require_one_device(op, X=X, WQ=WQ, w_scale=w_scale, bias=bias, YQ=YQ)
    require_dtype(op, (*VALUE_DTYPES, torch.float64), w_scale=w_scale)
    if group_size & (group_size - 1):
        raise ValueError(f"{op}: group_size must be a power of two, got {group_size}")
    shape_of(op, "X", X, "T, H, K" if transpose_bm_in else "H, T, K")
    a = X if transpose_bm_in else X.transpose(0, 1)
    tokens, heads, depth = a.shape
    outputs = shape_of(op, "WQ", WQ, "H, N, K", heads, None, depth)[1]
    if WQ.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8):
        raise TypeError(f"{op}: WQ must be float8_e4m3fn, float8_e4m3fnuz or int8, got {WQ.dtype}")
    require(op, Tensor, w_scale=w_scale)
    if w_scale.numel() != 1:
        raise ValueError(f"{op}: w_scale must be one value, got shape {list(w_scale.shape)}")
    if bias is not None:
        shape_of(op, "bias", bias, "H, 1, N", heads, 1, outputs)
        bias = bias[:, 0]
    shape = (tokens, heads, outputs) if transpose_bm else (heads, tokens, outputs)
    YQ = X.new_empty(shape, dtype=dtype) if YQ is None else YQ
    shape_of(op, "YQ", YQ, "T, H, N" if transpose_bm else "H, T, N", *shape)
    with Renamed(op, {"a must": "X must", "b": "WQ", "b_scale": "w_scale", "out": "YQ"}):
        bmm_transpose_fp8(
            a if a.stride(2) == 1 else a.contiguous(),
            WQ.mT,
            w_scale.float().view(1),
            group_size=group_size,
            bias=bias,
            round_to_bias=True,
            out=YQ if transpose_bm else YQ.transpose(0, 1),
        )
    return YQ
