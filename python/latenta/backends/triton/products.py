"""bmm_transpose and its fp8 form: a program for each tile of a head's output."""

import triton
import triton.language as tl
from torch import Tensor

from latenta.backends.triton.launch import block, count, launch, options_of, strided
from latenta.backends.triton.values import fp8_operand, largest, span, to_fp8


@triton.jit
def _rows(at: tl.tensor, inside: tl.tensor, k: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(at[:, None] + k[None, :], inside[:, None] & (k < end)[None, :], 0)


@triton.jit
def _columns(
    at: tl.tensor, stride: tl.tensor, inside: tl.tensor, k: tl.tensor, end: tl.tensor
) -> tl.tensor:
    return tl.load(at[None, :] + k[:, None] * stride, inside[None, :] & (k < end)[:, None], 0)


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    a: tl.tuple,
    b: tl.tuple,
    bias: tl.tuple,
    b_scale: tl.tuple,
    out: tl.tuple,
    tokens: tl.tensor,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    group: tl.constexpr,
    fp8: tl.constexpr,
    height: tl.constexpr,
    across: tl.constexpr,
    step: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.cdiv(outputs, across)
    tiles = columns * tl.cdiv(tokens, height)
    head = program // tiles
    token = span(program % tiles // columns * height, height)
    n = span(program % columns * across, across)
    has_token, has_n = token < tokens, n < outputs
    rows, weights = a[0] + token * a[1] + head * a[2], b[0] + head * b[1] + n * b[3]

    # Matrix units may round towards zero, so only a group's sum stays in them.
    total = tl.zeros([height, across], tl.float32)
    for begin in range(0, depth, group):
        end = tl.minimum(begin + group, depth)
        part = tl.zeros([height, across], tl.float32)
        if b_scale is not None:
            top = tl.full([height], 1e-10, tl.float32).to(tl.int32, bitcast=True)
            for first in range(0, group, step):
                x = _rows(rows, has_token, span(begin + first, step), end)
                top = largest(x.to(tl.float32), top)
            scale = tl.div_rn(top.to(tl.float32, bitcast=True), 448.0)[:, None]
        for first in range(0, group, step):
            k = span(begin + first, step)
            left, right = _rows(rows, has_token, k, end), _columns(weights, b[2], has_n, k, end)
            if b_scale is None:
                part = tl.dot(left, right, part, input_precision="ieee")
            else:
                codes = to_fp8(tl.div_rn(left.to(tl.float32), tl.broadcast_to(scale, left.shape)))
                part = tl.dot(fp8_operand(codes, fp8), fp8_operand(right, fp8), part)
        if b_scale is not None:
            part *= scale * (4.0 if fp8 == "e4m3fnuz" else 1.0)
        total += part

    if b_scale is not None:
        total *= tl.load(b_scale[0] + head * b_scale[1])
    if bias is not None:
        total += tl.load(bias[0] + head * bias[1] + n, has_n, 0).to(tl.float32)[None, :]
    at = out[0] + token[:, None] * out[1] + head * out[2] + n[None, :]
    tl.store(at, total, has_token[:, None] & has_n[None, :])


def _multiply(
    a: Tensor, b: Tensor, bias: Tensor | None, b_scale: Tensor | None, group: int, out: Tensor
) -> None:
    (tokens, heads, depth), outputs, options = a.shape, b.shape[2], options_of(a)
    tile, group = options.product, max(min(group, depth), 1)
    height, across = block(tokens, tile.rows), block(outputs, tile.columns)
    launch(
        product_kernel,
        a,
        heads * count(tokens, height) * count(outputs, across),
        tile,
        a=strided(a),
        b=strided(b),
        bias=strided(bias),
        b_scale=strided(None if b_scale is None else b_scale.expand(heads)),
        out=strided(out),
        tokens=tokens,
        outputs=outputs,
        depth=depth,
        group=group,
        fp8=options.fp8,
        height=height,
        across=across,
        step=block(group, tile.width * 2 // a.itemsize, 32),
    )


def bmm_transpose(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    _multiply(a, b, bias, None, 1024, out)


def bmm_transpose_fp8(a: Tensor, b: Tensor, b_scale: Tensor, group_size: int, out: Tensor) -> None:
    _multiply(a, b, None, b_scale, group_size, out)
