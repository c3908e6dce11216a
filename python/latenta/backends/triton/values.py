"""Device functions for 8-bit codes. They work on bits, so every GPU gives the same ones."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def span(first: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Indices of 64 bits, as offsets need."""
    return first + tl.arange(0, size).to(tl.int64)


@triton.jit
def index_at(indices: tl.tuple, place: tl.tensor, mask: tl.tensor = True) -> tl.tensor:
    return tl.load(indices[0] + place * indices[1], mask, 0).to(tl.int64)


@triton.jit
def largest(x: tl.tensor, so_far: tl.tensor) -> tl.tensor:
    """Of each row's magnitudes, as the bits of a float32, among which NaN is the highest."""
    return tl.maximum(so_far, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The e4m3fn codes of float32: to nearest, ties to even, saturating."""
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
    # The last place of 2^14 is fp8's smallest step.
    small = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    code = tl.where(x != x, 0x7F, tl.where(size < 0x3C800000, small, normal))
    return (code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even, saturating; NaN becomes 0."""
    inside = tl.minimum(tl.maximum(tl.where(x != x, 0.0, x), -128.0), 127.0)
    return ((inside + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000).to(tl.int8)


@triton.jit
def fp8_as_float16(codes: tl.tensor) -> tl.tensor:
    size = codes.to(tl.int32) & 0x7F
    bits = tl.where(size == 0x7F, 0x7E00, size << 7) | ((codes.to(tl.int32) & 0x80) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def fp8_operand(codes: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """In e4m3fnuz the same bits stand for half as much, but for -0, which is its only NaN."""
    if form == "e4m3fnuz":
        size = codes & 0x7F
        halved = tl.where(size == 0x7F, 0x80, tl.where(size == 0, 0, codes))
        operand = halved.to(tl.uint8).to(tl.float8e4b8, bitcast=True)
    elif form == "e4m3fn":
        operand = codes.to(tl.float8e4nv, bitcast=True)
    else:
        operand = fp8_as_float16(codes)
    return operand


@triton.jit
def beside_sink(sink: tl.tuple, head: tl.tensor, inside: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """The share of each row's softmax that its keys keep."""
    rest = tl.exp(tl.load(sink[0] + head * sink[1], inside, 0) - lse)
    return tl.where(lse == -INF, 0.0, 1 / (1 + rest))
