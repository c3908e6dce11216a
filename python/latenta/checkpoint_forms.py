"""Recognises the form of one projection by the names and dtypes of its tensors."""

import torch
from torch import Tensor

from latenta.families import UnsupportedError
from latenta.projections import (
    WEIGHT_BLOCK,
    AnyProjection,
    Fp8Projection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
)
from latenta.quantization import with_static_input


class Stored:
    """The tensors under one name. Each is removed from `left` as it is used."""

    def __init__(self, op: str, left: dict[str, Tensor], name: str, prefix: str = "") -> None:
        self.op, self.left, self.name, self.prefix = op, left, name, prefix

    def take(self, *fields: str) -> Tensor | None:
        for field in fields:
            if (tensor := self.left.pop(f"{self.name}.{field}", None)) is not None:
                return tensor.detach()
        return None

    def need(self, *fields: str) -> Tensor:
        if (tensor := self.take(*fields)) is None:
            raise ValueError(
                f"{self.op}: tensors must have {self.label(fields[0])}, which is missing"
            )
        return tensor

    def label(self, field: str) -> str:
        return f"'{self.prefix}{self.name}.{field}'"

    def spread(self, field: str, tensor: Tensor, count: int) -> Tensor:
        """[count] in float32, from so many values or from one."""
        if tensor.numel() not in (1, count) or sum(size > 1 for size in tensor.shape) > 1:
            raise ValueError(
                f"{self.op}: {self.label(field)} must have {'1' if count == 1 else f'1 or {count}'}"
                f" values, got shape {list(tensor.shape)}"
            )
        return tensor.float().flatten().expand(count)

    def unsupported(self, field: str, why: str) -> UnsupportedError:
        return UnsupportedError(f"{self.op}: {self.label(field)} is not supported {why}")


def projection_of(stored: Stored, weight_only: bool) -> AnyProjection:
    """With `weight_only`, an int8 form keeps nothing that concerns its input."""
    weight, bias = stored.need("weight"), stored.take("bias")
    if weight.dtype == torch.float8_e4m3fn:
        return _fp8(stored, weight, bias)
    if weight.dtype != torch.int8 or weight.dim() != 2:
        return Projection(weight, bias)
    for field in ("weight_offset", "weight_zero_point"):
        if (offset := stored.take(field)) is not None and offset.any():
            raise stored.unsupported(field, "unless it is zero")
    if f"{stored.name}.deq_scale" in stored.left:
        return _folded_int8(stored, weight, bias, weight_only)
    scale = stored.spread("weight_scale", stored.need("weight_scale"), len(weight))
    plain = Int8Projection(weight, scale, bias)
    if (input_scale := stored.take("input_scale")) is None:
        return plain
    zero = stored.take("input_zero_point")
    if weight_only:
        return plain
    zero = None if zero is None else stored.spread("input_zero_point", zero, 1)
    return with_static_input(plain, stored.spread("input_scale", input_scale, 1), zero)


def _fp8(stored: Stored, weight: Tensor, bias: Tensor | None) -> Fp8Projection:
    scale = stored.need("weight_scale_inv", "weight_scale")
    if not scale.is_floating_point():
        raise stored.unsupported("weight_scale_inv", f"in {scale.dtype}")
    stored.take("activation_scale", "input_scale")  # Activations are not rounded.
    if scale.numel() == 1 and scale.dim() < 2:
        scale = scale.float().expand([-(-count // WEIGHT_BLOCK) for count in weight.shape])
    return Fp8Projection(weight, scale.float(), bias)


def _folded_int8(
    stored: Stored, weight: Tensor, bias: Tensor | None, weight_only: bool
) -> Int8Projection | StaticInt8Projection:
    """msModelSlim's names. Its `quant_bias` holds the zero point and any bias."""
    if bias is not None:
        raise stored.unsupported("bias", "beside a deq_scale, as quant_bias may hold it too")
    scale = stored.need("deq_scale")
    if scale.dtype == torch.int64:  # The bits of a float32, as float16 models store them
        scale = scale.int().view(torch.float32)
    scale = stored.spread("deq_scale", scale, len(weight))
    input_scale = stored.spread("input_scale", stored.need("input_scale"), 1)
    offset = stored.spread("input_offset", stored.need("input_offset"), 1)
    int_bias = stored.need("quant_bias")
    stored.take("weight_scale")
    if weight_only:
        return Int8Projection(weight, scale / input_scale)
    return StaticInt8Projection(weight, scale, input_scale, offset, int_bias)
