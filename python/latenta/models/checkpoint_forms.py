"""Recognises the form of one projection by the names and dtypes of its tensors."""

from functools import partial

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta._core.staleness import derived
from latenta.weights.projections import (
    WEIGHT_BLOCK,
    AnyProjection,
    Fp8Projection,
    Int8Projection,
    Projection,
    StaticInt8Projection,
)
from latenta.weights.quantization import folded_zero_point

# Tensors by which quantisers are known whose forms latenta lacks.
_FOREIGN = {
    "qweight": "AWQ or GPTQ",
    "weight_packed": "compressed-tensors' packed form",
    "weight_scale_2": "NVFP4",
    "SCB": "bitsandbytes",
    "weight.absmax": "bitsandbytes",
    "weight._data": "quanto",
    "W_q": "HQQ",
}


class Stored:
    """The tensors under one name. Each is removed from `left` as it is used."""

    def __init__(self, op: str, left: dict[str, Tensor], name: str, prefix: str = "") -> None:
        self.op, self.left, self.name, self.prefix = op, left, name, prefix

    def has(self, field: str) -> bool:
        return f"{self.name}.{field}" in self.left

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

    def values(self, field: str, count: int) -> Tensor:
        """A tensor of so many values, or of one."""
        tensor = self.need(field)
        if tensor.numel() not in (1, count) or sum(size > 1 for size in tensor.shape) > 1:
            raise ValueError(
                f"{self.op}: {self.label(field)} must have {'1' if count == 1 else f'1 or {count}'}"
                f" values, got shape {list(tensor.shape)}"
            )
        return tensor

    def unsupported(self, field: str, why: str) -> UnsupportedError:
        return UnsupportedError(f"{self.op}: {self.label(field)} is not supported {why}")


def refuse_foreign_forms(op: str, tensors: dict[str, Tensor], prefix: str) -> None:
    for name in tensors:
        for field, method in _FOREIGN.items():
            if name.endswith(f".{field}"):
                raise UnsupportedError(
                    f"{op}: '{prefix}{name}' is a weight of {method}, which is not supported; "
                    "latenta takes plain, fp8 (e4m3fn) and W8A8 weights"
                )


def projection_of(stored: Stored, weight_only: bool) -> AnyProjection:
    """With `weight_only`, an int8 form keeps nothing that concerns its input."""
    weight, bias = stored.need("weight"), stored.take("bias")
    if weight.itemsize > 1 or weight.dim() != 2:
        return Projection(weight, bias)
    if weight.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise stored.unsupported("weight", f"in {weight.dtype}; of 8 bits, only e4m3fn and int8")
    for field in ("weight_offset", "weight_zero_point"):
        if (offset := stored.take(field)) is not None and offset.float().any():
            raise stored.unsupported(field, "unless it is zero")
    if weight.dtype == torch.float8_e4m3fn:
        return _fp8(stored, weight, bias)
    if stored.has("deq_scale"):
        return _folded_int8(stored, weight, bias, weight_only)
    return _int8(stored, weight, bias, weight_only)


def _floats(shape: tuple[int, ...], scale: Tensor) -> Tensor:
    if scale.dtype == torch.int64:  # The bits of a float32, as float16 models store them
        scale = scale.int().view(torch.float32)
    return scale.float().flatten().expand(shape)


def _product(shape: tuple[int, ...], scale: Tensor, input_scale: Tensor) -> Tensor:
    return _floats(shape, scale) * _floats((1,), input_scale)


def _quotient(shape: tuple[int, ...], scale: Tensor, input_scale: Tensor) -> Tensor:
    return _floats(shape, scale) / _floats((1,), input_scale)


def _as_floats(scale: Tensor, *shape: int) -> Tensor:
    return derived(partial(_floats, shape), scale)


def _fp8(stored: Stored, weight: Tensor, bias: Tensor | None) -> Fp8Projection:
    scale = stored.need("weight_scale_inv", "weight_scale")
    if not scale.is_floating_point():
        raise stored.unsupported("weight_scale_inv", f"in {scale.dtype}")
    for field in ("activation_scale", "input_scale", "input_zero_point", "input_scale_ub"):
        stored.take(field)  # Activations are not rounded.
    if scale.numel() == 1:
        scale = _as_floats(scale, *(-(-count // WEIGHT_BLOCK) for count in weight.shape))
    elif scale.shape in ((len(weight),), (len(weight), 1)):
        scale = _as_floats(scale, len(weight))
    else:
        scale = derived(Tensor.float, scale)
    return Fp8Projection(weight, scale, bias)


def _int8(
    stored: Stored, weight: Tensor, bias: Tensor | None, weight_only: bool
) -> Int8Projection | StaticInt8Projection:
    """compressed-tensors' names."""
    scale = stored.values("weight_scale", len(weight))
    input_scale = stored.values("input_scale", 1) if stored.has("input_scale") else None
    has_zero = input_scale is not None and stored.has("input_zero_point")
    zero = stored.values("input_zero_point", 1) if has_zero else None
    if input_scale is None or weight_only:
        return Int8Projection(weight, _as_floats(scale, len(weight)), bias)
    return StaticInt8Projection(
        weight,
        derived(partial(_product, (len(weight),)), scale, input_scale),
        _as_floats(input_scale, 1),
        None if zero is None else derived(_offset, zero),
        None if zero is None else derived(folded_zero_point, weight, zero),
        bias,
    )


def _offset(zero_point: Tensor) -> Tensor:
    return zero_point.float().reshape(1)


def _folded_int8(
    stored: Stored, weight: Tensor, bias: Tensor | None, weight_only: bool
) -> Int8Projection | StaticInt8Projection:
    """msModelSlim's names. Its `quant_bias` holds the zero point, and any `bias` beside it."""
    scale, input_scale = stored.values("deq_scale", len(weight)), stored.values("input_scale", 1)
    offset, int_bias = stored.values("input_offset", 1), stored.need("quant_bias")
    stored.take("weight_scale")
    if not weight_only:
        scales = _as_floats(scale, len(weight)), _as_floats(input_scale, 1)
        return StaticInt8Projection(weight, *scales, derived(_offset, offset), int_bias)
    if bias is not None and bias.any():
        raise stored.unsupported("bias", "unless it is zero")
    return Int8Projection(weight, derived(partial(_quotient, (len(weight),)), scale, input_scale))
