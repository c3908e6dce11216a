"""merge_states: a program for a few rows."""

import triton
import triton.language as tl
from torch import Tensor

from latenta.backends.triton.launch import block, count, launch, strided
from latenta.backends.triton.values import INF, beside_sink, span


@triton.jit
def _at(x: tl.tuple, row: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return x[0] + row // heads * x[1] + row % heads * x[2]


@triton.jit
def _lse(lse: tl.tuple, row: tl.tensor, heads: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = tl.load(_at(lse, row, heads), inside, -INF)
    return tl.where(value == INF, -INF, value)


@triton.jit(do_not_specialize=["rows"])
def merge_states_kernel(
    outs: tl.tuple,
    lses: tl.tuple,
    out: tl.tuple,
    lse: tl.tuple,
    sink: tl.tuple,
    rows: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    step: tl.constexpr,
) -> None:
    row = span(tl.program_id(0).to(tl.int64) * height, height)
    inside = row < rows
    top = tl.full([height], -INF, tl.float32)
    for i in tl.static_range(len(lses)):
        top = tl.maximum(top, _lse(lses[i], row, heads, inside))
    base = tl.where(top == -INF, 0.0, top)
    total = tl.zeros([height], tl.float32)
    for i in tl.static_range(len(lses)):
        total += tl.exp(_lse(lses[i], row, heads, inside) - base)

    for first in range(0, width, step):
        channel = span(first, step)[None, :]
        wanted = inside[:, None] & (channel < width)
        merged = tl.zeros([height, step], tl.float32)
        for i in tl.static_range(len(outs)):
            own = _lse(lses[i], row, heads, inside)
            share = tl.exp(own - base) / tl.where(total == 0, 1.0, total)
            at = _at(outs[i], row, heads)[:, None] + channel
            merged += share[:, None] * tl.load(at, wanted & (own != -INF)[:, None], 0)
        if sink is not None:
            merged *= beside_sink(sink, row % heads, inside, base + tl.log(total))[:, None]
        tl.store(_at(out, row, heads)[:, None] + channel, merged, wanted)
    tl.debug_barrier()  # The result may lie where other threads still read an LSE.
    tl.store(_at(lse, row, heads), base + tl.log(total), inside)


def merge_states(
    outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor, sink: Tensor | None
) -> None:
    tokens, heads, width = out.shape
    step = block(width, 512)
    height = 2048 // step
    launch(
        merge_states_kernel,
        out,
        count(tokens * heads, height),
        None,
        outs=tuple(map(strided, outs)),
        lses=tuple(map(strided, lses)),
        out=strided(out),
        lse=strided(lse),
        sink=strided(sink),
        rows=tokens * heads,
        heads=heads,
        width=width,
        height=height,
        step=step,
    )
