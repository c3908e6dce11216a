"""Turns plain weights into their 8-bit forms, and back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.staleness import refresh
from latenta.weights.projections import (
    WEIGHT_BLOCK,
    AnyProjection,
    Fp8Projection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
    has_block_scales,
    matrix_of,
)

LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 240.0, torch.int8: 127.0}


def narrow(values: Tensor, dtype: torch.dtype, through_float16: bool = False) -> Tensor:
    """To nearest, ties to even, saturating. In int8, NaN becomes 0."""
    if dtype == torch.int8:
        values = values.half() if through_float16 else values
        return values.nan_to_num(0).round().clamp(-128, 127).to(dtype)
    return values.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """A true division on every device: by a plain number, a GPU multiplies with the reciprocal."""
    return largest / largest.new_full((), LARGEST[dtype])


def quantize(
    values: Tensor, dtype: torch.dtype, axes: tuple[int, ...], through_float16: bool = False
) -> tuple[Tensor, Tensor]:
    """Codes, and a float32 scale for each slice along `axes`, which stay with size 1."""
    values = values.float()
    if values.numel() == 0:
        return values.to(dtype), values.sum(axes, keepdim=True)
    scale = scale_for(values.abs().amax(axes, keepdim=True), dtype)
    return narrow(values / scale.masked_fill(scale == 0, torch.inf), dtype, through_float16), scale


def to_fp8(plain: Projection) -> Fp8Projection:
    """A block that was dequantised from fp8 gets its codes back, if its scale was max / 448 or the
    power of two above that. Published checkpoints use those two rules."""
    rows, columns = plain.weight.shape
    padded = pad(plain.weight, (0, -columns % WEIGHT_BLOCK, 0, -rows % WEIGHT_BLOCK))
    down, across = (count // WEIGHT_BLOCK for count in padded.shape)
    blocks = padded.reshape(down, WEIGHT_BLOCK, across, WEIGHT_BLOCK)
    codes, scale = quantize(blocks, torch.float8_e4m3fn, (1, 3))
    power = scale.log2().ceil().exp2()
    by_power = narrow(blocks.float() / power, torch.float8_e4m3fn)
    is_exact = (by_power.float() * power == blocks).all((1, 3), keepdim=True)
    codes = by_power.view(torch.uint8).where(is_exact, codes.view(torch.uint8)).view(codes.dtype)
    scale = power.where(is_exact, scale)
    weight = codes.reshape(padded.shape)[:rows, :columns].contiguous()
    return Fp8Projection(weight, scale[:, 0, :, 0], plain.bias)


def to_int8(plain: Projection) -> Int8Projection:
    codes, scale = quantize(plain.weight, torch.int8, (1,))
    return Int8Projection(codes, scale[:, 0], plain.bias)


def to_static_int8(plain: Projection, inputs: Tensor) -> StaticInt8Projection:
    """The range of `inputs`, zero included, fills int8's."""
    low, high = inputs.min().float().clamp(max=0), inputs.max().float().clamp(min=0)
    input_scale = ((high - low) / 255).clamp(min=torch.finfo().tiny)
    return with_static_input(to_int8(plain), input_scale, (-128 - low / input_scale).round())


def folded_zero_point(weight: Tensor, zero_point: Tensor) -> Tensor:
    """The `int_bias` that takes the inputs' zero point out of the sums again.

    A layer may need it at each call, so the rows are summed by a product with ones: PyTorch's sum
    would first widen the whole weight.
    """
    from latenta.ops.project import project

    ones = weight.new_ones(max(1, *weight.shape), dtype=torch.float32)
    summing = StaticInt8Projection(weight, ones[: len(weight)], ones[:1])
    sums = project(ones[None, : weight.shape[1]], summing)[0]
    return -zero_point.int().reshape(1) * sums.int()


def with_static_input(
    projection: Int8Projection, input_scale: Tensor, zero_point: Tensor | None
) -> StaticInt8Projection:
    weight, scale, bias = projection
    input_scale = input_scale.float().reshape(1)
    if zero_point is None:
        return StaticInt8Projection(weight, scale * input_scale, input_scale, bias=bias)
    offset, folded = zero_point.float().reshape(1), folded_zero_point(weight, zero_point)
    return StaticInt8Projection(weight, scale * input_scale, input_scale, offset, folded, bias)


def dequantize(projection: AnyProjection, dtype: torch.dtype) -> Tensor:
    """The weight's values."""
    if isinstance(projection, Projection):
        return matrix_of(projection).to(dtype)
    refresh(*projection)
    wide = torch.promote_types(dtype, torch.float32)
    weight, scale = matrix_of(projection).to(wide), projection.scale.to(wide)
    if has_block_scales(projection):
        for axis, count in enumerate(weight.shape):
            scale = scale.repeat_interleave(WEIGHT_BLOCK, axis).narrow(axis, 0, count)
        return (weight * scale).to(dtype)
    if isinstance(projection, StaticInt8Projection):
        scale = scale / projection.input_scale
    return (weight * scale[:, None]).to(dtype)


def in_form(
    op: str, name: str, plain: Projection, form: str, inputs: Tensor | None = None
) -> AnyProjection:
    """In "fp8", or else in int8, which is static if there are `inputs` to calibrate it."""
    plain = plain._replace(weight=matrix_of(plain))
    if not plain.weight.isfinite().all():
        raise ValueError(f"{op}: {name} must be finite, got a NaN or an infinity")
    if inputs is not None:
        return to_static_int8(plain, inputs)
    return to_fp8(plain) if form == "fp8" else to_int8(plain)
