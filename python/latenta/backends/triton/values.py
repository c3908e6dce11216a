"""Device functions for 8-bit codes. They work on bits, so every GPU gives the same ones."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def largest(x: tl.tensor, so_far: tl.tensor) -> tl.tensor:
    """Of each row's magnitudes, as the bits of a float32, among which NaN is the highest."""
    return tl.maximum(so_far, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))


@triton.jit
def to_fp8(x: tl.tensor, fnuz: tl.constexpr = False) -> tl.tensor:
    """The e4m3fn or e4m3fnuz codes of float32: to nearest, ties to even, saturating."""
    bits = (x * 2 if fnuz else x).to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43F00000 if fnuz else 0x43E00000)  # 480 or 448
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
    # The last place of 2^14 is fp8's smallest step.
    small = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    code, sign = tl.where(size < 0x3C800000, small, normal), (bits >> 24) & 0x80
    if fnuz:
        code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 0x7F, code) | sign
    return code.to(tl.uint8)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even, saturating; NaN becomes 0."""
    inside = tl.minimum(tl.maximum(tl.where(x != x, 0.0, x), -128.0), 127.0)
    return ((inside + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000).to(tl.int8)


@triton.jit
def fp8_as_float16(codes: tl.tensor, fnuz: tl.constexpr = False) -> tl.tensor:
    byte = codes.to(tl.int32) & 0xFF
    size = byte & 0x7F
    bits = tl.where(byte == 0x80 if fnuz else size == 0x7F, 0x7E00, size << 7) | (
        (byte & 0x80) << 8
    )
    return bits.to(tl.int16).to(tl.float16, bitcast=True) * (128.0 if fnuz else 256.0)


@triton.jit
def operand_of(codes: tl.tensor, stored: tl.constexpr, form: tl.constexpr) -> tl.tensor:
    """In e4m3fnuz, e4m3fn's bits stand for half as much, but for -0, which is its only NaN."""
    if stored == "int8":
        operand = codes.to(tl.float16)
    elif form == "float16":
        operand = fp8_as_float16(codes, stored == "e4m3fnuz")
    elif form != stored:
        size = codes & 0x7F
        halved = tl.where(size == 0x7F, 0x80, tl.where(size == 0, 0, codes))
        operand = halved.to(tl.uint8).to(tl.float8e4b8, bitcast=True)
    else:
        operand = codes.to(tl.float8e4nv if form == "e4m3fn" else tl.float8e4b8, bitcast=True)
    return operand


@triton.jit
def beside_sink(sink: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """The share of each row's softmax that its keys keep."""
    return tl.where(lse == -INF, 0.0, 1 / (1 + tl.exp(sink - lse)))
