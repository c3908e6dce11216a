"""Per-head matrix products."""

import torch
from torch import Tensor

from latenta._core.arguments import (
    VALUE_DTYPES,
    allow,
    output,
    require,
    require_dtype,
    require_number,
    shape_of,
)
from latenta.backends.dispatch import register
from latenta.weights.prepared import PANEL, prepared_matrix

_bmm_transpose = register("bmm_transpose")
_bmm_transpose_fp8 = register("bmm_transpose_fp8")


def prepare_bmm(b: Tensor) -> Tensor:
    """Returns a copy of `b` [H, K, N] in the order in which `bmm_transpose` reads it fastest.

    On a CPU, if 64 divides N and K is even, the copy is packed. It then has five axes, and
    `copy.flatten(3).flatten(1, 2).mT` is `b` again. It does not follow later changes of `b`.
    """
    op = "prepare_bmm"
    heads, _, width = shape_of(op, "b", b, "H, K, N")
    require_dtype(op, VALUE_DTYPES, b=b)
    rows = b.detach().mT
    if width % PANEL == 0 and (copy := prepared_matrix(rows.flatten(0, 1).contiguous())).dim() == 4:
        return torch.unflatten(copy, 0, (heads, width // PANEL))
    return rows.clone(memory_format=torch.contiguous_format).mT


def bmm_transpose(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """out[t,h,n] = sum_k a[t,h,k] * b[h,k,n] + bias[h,n], with no transposed copies.

    Args:
        a: [T, H, K].
        b: [H, K, N], dense along K or along N. It has a's dtype, or any value dtype if `a` is
            float32. It may also be the result of `prepare_bmm`.
        bias: [H, N].
        out: A tensor [T, H, N] to write the result to.
        out_dtype: By default a's.
    """
    op = "bmm_transpose"
    require(op, Tensor, a=a, b=b)
    if b.dim() == 4:  # The CPU's kernels would take that for the strips of an NZ weight.
        shape_of(op, "b", b, "H, K, N")
    allow(op, Tensor, bias=bias)
    width = (b.shape[1] * b.shape[2],) if b.dim() == 5 else b.shape[-1:]
    out = output(op, out, out_dtype, a, (*a.shape[:2], *width))
    _bmm_transpose((out,), a=a, b=b, bias=bias, out=out)
    return out


def bmm_transpose_fp8(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor | float,
    *,
    group_size: int = 128,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    round_to_bias: bool = False,
    weight_only: bool = False,
) -> Tensor:
    """`bmm_transpose` with 8-bit weights. It rounds `a` likewise, and needs no fp8 arithmetic.

    Args:
        a: [T, H, K]. Each group of `group_size` along K gets a scale: max(max|a|, 1e-10) over the
            largest value of b's dtype.
        b: [H, K, N]: float8_e4m3fn, float8_e4m3fnuz or int8; dense along K or along N.
        b_scale: float32: one value, or [H].
        bias: [H, N].
        round_to_bias: Rounds to the bias's dtype before and after adding it, as AITER does.
        weight_only: Leaves `a` unrounded, whatever `group_size` is.
        out: A tensor [T, H, N] to write the result to.
        out_dtype: By default a's.
    """
    op = "bmm_transpose_fp8"
    require(op, Tensor, a=a, b=b)
    require(op, int, group_size=group_size)
    require(op, bool, round_to_bias=round_to_bias, weight_only=weight_only)
    allow(op, Tensor, bias=bias)
    if not isinstance(b_scale, Tensor):
        require_number(op, "b_scale", b_scale)
        b_scale = a.new_full((1,), b_scale, dtype=torch.float32)
    require(op, Tensor, b_scale=b_scale)
    if b_scale.dim() != 1 and all(size == 1 for size in b_scale.shape[1:]):
        b_scale = b_scale.reshape(-1)
    out = output(op, out, out_dtype, a, (*a.shape[:2], *b.shape[-1:]))
    _bmm_transpose_fp8(
        (out,),
        a=a,
        b=b,
        b_scale=b_scale,
        group_size=group_size,
        out=out,
        bias=bias,
        round_to_bias=round_to_bias,
        weight_only=weight_only,
    )
    return out
