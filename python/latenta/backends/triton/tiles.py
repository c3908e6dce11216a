"""Device functions that address tiles, in the forms that every chip's compiler keeps.

Ascend's drops any mask that is not a range, `arange + scalar < scalar` or several joined by `&`: it
then reads and rewrites the whole tile. It copies a tile row by row unless its addresses are a
scalar plus strides. So what is loaded, divided or conditional goes into scalars, clamped there.
"""

import triton
import triton.language as tl


@triton.jit
def lanes(size: tl.constexpr, wide: tl.constexpr) -> tl.tensor:
    """Offsets within a tile. They go on top of a scalar base of 64 bits."""
    return tl.arange(0, size).to(tl.int64 if wide else tl.int32)


@triton.jit
def turns(programs: tl.tensor, looped: tl.constexpr) -> tl.tensor:
    """How many programs this core runs. A loop of one turn costs nothing."""
    count = 1
    if looped:
        count = tl.cdiv(programs - tl.program_id(0), tl.num_programs(0))
    return count


@triton.jit
def program_at(turn: tl.tensor) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) + turn * tl.num_programs(0)


@triton.jit
def within(x: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """In 32 bits."""
    return tl.minimum(tl.maximum(x, lowest), highest).to(tl.int32)


@triton.jit
def first_of(size: tl.constexpr, count: tl.tensor) -> tl.tensor:
    """The mask of a tile's first `count` entries."""
    return tl.arange(0, size) < within(count, 0, size)


@triton.jit
def load_rows(
    at: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    step: tl.constexpr,
    strip_rows: tl.constexpr = 0,
) -> tl.tensor:
    """Channels from `first` on of the rows at `at`, then zeros. An NZ page has `strip_rows`."""
    if strip_rows == 0:
        wanted = inside[:, None] & first_of(step, width - first)[None, :]
        rows = tl.load((at + first)[:, None] + tl.arange(0, step)[None, :], wanted, 0)
    else:
        run: tl.constexpr = 256 // at.dtype.element_ty.primitive_bitwidth
        strip = tl.arange(0, step // run)[None, :, None] * (strip_rows * run)
        starts = (at + first * strip_rows)[:, None, None] + strip
        wanted = (
            inside[:, None, None] & first_of(step // run, (width - first) // run)[None, :, None]
        )
        strips = tl.load(starts + tl.arange(0, run)[None, None, :], wanted, 0)
        rows = tl.reshape(strips, [at.shape[0], step])
    return rows


@triton.jit
def store_rows(
    at: tl.tensor, inside: tl.tensor, first: tl.tensor, width: tl.tensor, rows: tl.tensor
) -> None:
    step: tl.constexpr = rows.shape[1]
    wanted = inside[:, None] & first_of(step, width - first)[None, :]
    tl.store((at + first)[:, None] + tl.arange(0, step)[None, :], rows, wanted)
