"""bmm_transpose and its 8-bit form: a program for each tile of a head's output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latenta.backends.triton.launch import block, count, launch, options_of
from latenta.backends.triton.tiles import first_of, lanes, load_rows, program_at, store_rows, turns
from latenta.backends.triton.values import largest, operand_of, to_fp8, to_int8
from latenta.weights.projections import matrices_of
from latenta.weights.quantization import LARGEST

_CODES = {torch.float8_e4m3fn: "e4m3fn", torch.float8_e4m3fnuz: "e4m3fnuz", torch.int8: "int8"}


@triton.jit(do_not_specialize=["tokens", "programs"])
def product_kernel(
    a: tl.tensor,
    a_0: tl.tensor,
    a_1: tl.tensor,
    b: tl.tensor,
    b_0: tl.tensor,
    b_1: tl.tensor,
    b_2: tl.tensor,
    bias: tl.tensor,
    bias_0: tl.tensor,
    b_scale: tl.tensor,
    b_scale_0: tl.tensor,
    out: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    tokens: tl.tensor,
    programs: tl.tensor,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    group: tl.constexpr,
    stored: tl.constexpr,
    form: tl.constexpr,
    largest_code: tl.constexpr,
    rounds: tl.constexpr,
    round_to_bias: tl.constexpr,
    height: tl.constexpr,
    across: tl.constexpr,
    step: tl.constexpr,
    looped: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """8-bit weights are `stored` in one type, and multiplied in another `form`.

    With `rounds`, each group of `a` is rounded to that type too. Otherwise `b` is widened exactly.
    """
    token, n, k = lanes(height, wide), lanes(across, wide), lanes(step, wide)
    for turn in range(turns(programs, looped)):
        program, columns = program_at(turn), tl.cdiv(outputs, across)
        tiles = columns * tl.cdiv(tokens, height)
        head = program // tiles
        first_token, column = program % tiles // columns * height, program % columns * across
        has_token, has_n = (
            first_of(height, tokens - first_token),
            first_of(across, outputs - column),
        )
        rows = a + (first_token * a_0 + head * a_1) + token * a_0

        # Matrix units may round towards zero, so only a group's sum stays in them.
        total = tl.zeros([height, across], tl.float32)
        for begin in range(0, depth, group):
            end = tl.minimum(begin + group, depth)
            part = tl.zeros([height, across], tl.float32)
            if rounds:
                top = tl.full([height], 1e-10, tl.float32).to(tl.int32, bitcast=True)
                for first in range(0, group, step):
                    top = largest(
                        load_rows(rows, has_token, begin + first, end, step).to(tl.float32), top
                    )
                scale = tl.div_rn(top.to(tl.float32, bitcast=True), largest_code)[:, None]
            for first in range(0, group, step):
                left = load_rows(rows, has_token, begin + first, end, step)
                corner = b + (head * b_0 + tl.cast(begin + first, tl.int64) * b_1 + column * b_2)
                wanted = first_of(step, end - begin - first)[:, None] & has_n[None, :]
                right = tl.load(corner + (k[:, None] * b_1 + n[None, :] * b_2), wanted, 0)
                if not rounds:
                    values = right if b_scale is None else operand_of(right, stored, "float16")
                    part = tl.dot(left, values.to(left.dtype), part, input_precision="ieee")
                else:
                    ratio = tl.div_rn(left.to(tl.float32), tl.broadcast_to(scale, left.shape))
                    codes = (
                        to_int8(ratio) if stored == "int8" else to_fp8(ratio, stored == "e4m3fnuz")
                    )
                    part = tl.dot(
                        operand_of(codes, stored, form), operand_of(right, stored, form), part
                    )
            if rounds:
                part *= scale * (1.0 if form == "float16" else 1.0 if form == stored else 4.0)
            total += part

        if b_scale is not None:
            total *= tl.load(b_scale + head * b_scale_0)
        if bias is not None:
            more = tl.load(bias + (head * bias_0 + column) + n, has_n, 0)[None, :]
            if round_to_bias:
                total = total.to(more.dtype).to(tl.float32) + more.to(tl.float32)
                total = total.to(more.dtype).to(tl.float32)
            else:
                total += more.to(tl.float32)
        at = out + (first_token * out_0 + head * out_1) + token * out_0
        store_rows(at, has_token, column, outputs, total)


def bmm_transpose_fp8(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor | None,
    group_size: int,
    out: Tensor,
    bias: Tensor | None,
    round_to_bias: bool = False,
    weight_only: bool = False,
) -> None:
    if weight_only:
        # Tensor cores truncate each term, so a sum starts afresh before that nears the error bound.
        group_size = 256 if out.dtype == torch.float32 else 1024
    (tokens, heads, depth), outputs, options = a.shape, b.shape[2], options_of(a)
    tile, group, stored = options.product, max(min(group_size, depth), 1), _CODES.get(b.dtype, "")
    height, across = block(tokens, tile.rows), block(outputs, tile.columns)
    launch(
        product_kernel,
        a,
        heads * count(tokens, height) * count(outputs, across),
        tile,
        a=a,
        b=b,
        bias=bias,
        b_scale=None if b_scale is None else b_scale.expand(heads),
        out=out,
        tokens=tokens,
        outputs=outputs,
        depth=depth,
        group=group,
        stored=stored,
        form=options.fp8 if stored in ("e4m3fn", options.fp8) else "float16",
        largest_code=LARGEST.get(b.dtype, 0.0),
        rounds=not weight_only,
        round_to_bias=round_to_bias,
        height=height,
        across=across,
        step=block(group, tile.width * 2 // a.itemsize, 32),
    )


def bmm_transpose(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    bmm_transpose_fp8(a, matrices_of(b), None, 0, out, bias, weight_only=True)
