"""merge_states, and the joining of attention's splits: a program for a few rows.

Not every Triton has tuples, so the kernel takes two single states and one stack of any number.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from latenta.backends.triton.launch import block, count, launch, options_of
from latenta.backends.triton.tiles import first_of, lanes, load_rows, program_at, store_rows, turns
from latenta.backends.triton.values import INF, beside_sink


@triton.jit
def _at(
    x: tl.tensor, x_0: tl.tensor, x_1: tl.tensor, i: tl.tensor, j: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    return x + (i * x_0 + j * x_1) + lane * x_1


@triton.jit
def _top(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = tl.load(at, inside, -INF)
    return tl.where(value == INF, -INF, value)


@triton.jit
def _share(
    share: tl.tensor,
    top: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    step: tl.constexpr,
) -> tl.tensor:
    """Of one state's output, which may hold anything where the state is empty."""
    values = load_rows(at, inside, first, width, step).to(tl.float32)
    return share[:, None] * tl.where(top[:, None] == -INF, 0.0, values)


@triton.jit(do_not_specialize=["stacked", "inner", "programs"])
def merge_kernel(
    a: tl.tensor,
    a_0: tl.tensor,
    a_1: tl.tensor,
    a_lse: tl.tensor,
    a_lse_0: tl.tensor,
    a_lse_1: tl.tensor,
    b: tl.tensor,
    b_0: tl.tensor,
    b_1: tl.tensor,
    b_lse: tl.tensor,
    b_lse_0: tl.tensor,
    b_lse_1: tl.tensor,
    outs: tl.tensor,
    outs_0: tl.tensor,
    outs_1: tl.tensor,
    outs_2: tl.tensor,
    tops: tl.tensor,
    tops_0: tl.tensor,
    tops_1: tl.tensor,
    tops_2: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    lse: tl.tensor,
    lse_0: tl.tensor,
    lse_1: tl.tensor,
    sink: tl.tensor,
    sink_0: tl.tensor,
    sink_1: tl.tensor,
    stacked: tl.tensor,
    inner: tl.tensor,
    programs: tl.tensor,
    width: tl.constexpr,
    height: tl.constexpr,
    step: tl.constexpr,
    looped: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """Rows have two axes, and a tile runs along the second. The stack's LSE is top + ln(sum)."""
    lane = lanes(height, wide)
    for turn in range(turns(programs, looped)):
        program = program_at(turn)
        i, j = program // tl.cdiv(inner, height), program % tl.cdiv(inner, height) * height
        inside = first_of(height, inner - j)
        top = tl.full([height], -INF, tl.float32)
        if a is not None:
            top_a = _top(_at(a_lse, a_lse_0, a_lse_1, i, j, lane), inside)
            top_b = _top(_at(b_lse, b_lse_0, b_lse_1, i, j, lane), inside)
            top = tl.maximum(top_a, top_b)
        if outs is not None:
            for n in range(stacked):
                own = _top(
                    _at(tops + tl.cast(n, tl.int64) * tops_0, tops_1, tops_2, i, j, lane), inside
                )
                top = tl.maximum(top, own)
        base = tl.where(top == -INF, 0.0, top)

        weight = tl.zeros([height], tl.float32)
        if a is not None:
            weight = tl.exp(top_a - base) + tl.exp(top_b - base)
        if outs is not None:
            for n in range(stacked):
                skipped = tl.cast(n, tl.int64) * tops_0
                share = tl.exp(_top(_at(tops + skipped, tops_1, tops_2, i, j, lane), inside) - base)
                if sums is not None:
                    share *= tl.load(_at(sums + skipped, tops_1, tops_2, i, j, lane), inside, 0)
                weight += share
        whole = base + tl.log(weight)
        factor = 1 / tl.where(weight == 0, 1.0, weight)
        if sink is not None:
            factor *= beside_sink(tl.load(_at(sink, sink_0, sink_1, i, j, lane), inside, 0), whole)

        for first in range(0, width, step):
            merged = tl.zeros([height, step], tl.float32)
            if a is not None:
                a_at, b_at = _at(a, a_0, a_1, i, j, lane), _at(b, b_0, b_1, i, j, lane)
                merged += _share(
                    tl.exp(top_a - base) * factor, top_a, a_at, inside, first, width, step
                )
                merged += _share(
                    tl.exp(top_b - base) * factor, top_b, b_at, inside, first, width, step
                )
            if outs is not None:
                for n in range(stacked):
                    skipped = tl.cast(n, tl.int64) * tops_0
                    own = _top(_at(tops + skipped, tops_1, tops_2, i, j, lane), inside)
                    share = tl.exp(own - base) * factor
                    if sums is not None:
                        share *= tl.load(_at(sums + skipped, tops_1, tops_2, i, j, lane), inside, 0)
                    at = _at(outs + tl.cast(n, tl.int64) * outs_0, outs_1, outs_2, i, j, lane)
                    merged += _share(share, own, at, inside, first, width, step)
            store_rows(_at(out, out_0, out_1, i, j, lane), inside, first, width, merged)
        tl.debug_barrier()  # The result may lie where other threads still read an LSE.
        tl.store(_at(lse, lse_0, lse_1, i, j, lane), whole, inside)


def merge_stack(
    outs: Tensor | None,
    tops: Tensor | None,
    sums: Tensor | None,
    out: Tensor,
    lse: Tensor,
    sink: Tensor | None,
    pair: Sequence[Tensor | None] = (None,) * 4,
) -> None:
    """`pair` is two further states: an output, its LSE, and the same again."""
    tokens, heads, width = out.shape
    step = block(width, 512)
    height = min(options_of(out).merge // step, 128)
    rows = dict(zip(("a", "a_lse", "b", "b_lse"), pair, strict=True))
    rows |= {"out": out, "lse": lse, "sink": None if sink is None else sink.expand(tokens, heads)}
    stacks = {"outs": outs, "tops": tops, "sums": sums}
    outer, inner = tokens, heads
    if heads * count(tokens, height) < tokens * count(heads, height):
        rows = {name: x if x is None else x.transpose(0, 1) for name, x in rows.items()}
        stacks = {name: x if x is None else x.transpose(1, 2) for name, x in stacks.items()}
        outer, inner = heads, tokens
    launch(
        merge_kernel,
        out,
        outer * count(inner, height),
        None,
        **rows,
        **stacks,
        stacked=0 if outs is None else len(outs),
        inner=inner,
        width=width,
        height=height,
        step=step,
    )


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """A view if they lie at even steps in one tensor, as those of an exchange do."""
    first = tensors[0]
    step = tensors[min(1, len(tensors) - 1)].storage_offset() - first.storage_offset()
    if step >= 0 and all(
        x.untyped_storage() is first.untyped_storage()
        and (x.dtype, x.stride(), x.storage_offset())
        == (first.dtype, first.stride(), first.storage_offset() + i * step)
        for i, x in enumerate(tensors)
    ):
        return first.as_strided((len(tensors), *first.shape), (step, *first.stride()))
    return torch.stack(list(tensors))


def merge_states(
    outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor, sink: Tensor | None = None
) -> None:
    if len(outs) == 1:
        merge_stack(outs[0][None], lses[0][None], None, out, lse, sink)
        return
    others, tops = (_stack(x[2:]) if len(x) > 2 else None for x in (outs, lses))
    merge_stack(others, tops, None, out, lse, sink, (outs[0], lses[0], outs[1], lses[1]))
