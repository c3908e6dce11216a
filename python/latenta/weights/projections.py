"""The forms of a linear projection."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import require, require_one_device
from latenta._core.staleness import refresh

WEIGHT_BLOCK = 128


class Projection(NamedTuple):
    """x . weight^T + bias"""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Fp8Projection(NamedTuple):
    """x . (weight[n, k] * scale[n // 128, k // 128])^T + bias; with one axis, by scale[n]"""

    weight: Tensor  # float8_e4m3fn
    scale: Tensor  # float32; a checkpoint's weight_scale_inv
    bias: Tensor | None = None


class Int8Projection(NamedTuple):
    """(i8(x / s) . weight^T) * s * scale + bias, with s = max|x| / 127 for each token"""

    weight: Tensor  # int8
    scale: Tensor  # [outputs], float32
    bias: Tensor | None = None


class StaticInt8Projection(NamedTuple):
    """(i8(x / input_scale + input_offset) . weight^T + int_bias) * scale + bias"""

    weight: Tensor  # int8
    scale: Tensor  # [outputs], float32: input_scale times the weight's scale
    input_scale: Tensor  # [1], float32
    input_offset: Tensor | None = None  # [1], float32
    int_bias: Tensor | None = None  # [outputs], int32; holds -input_offset * weight.sum(1)
    bias: Tensor | None = None


class WeightOnlyInt8Projection(NamedTuple):
    """x . (weight[n, k] * scale[n])^T + bias; x is not rounded"""

    weight: Tensor  # int8
    scale: Tensor  # [outputs], float32
    bias: Tensor | None = None

    @property
    def weight_only(self) -> bool:
        """This tells the kernels that it is not an `Int8Projection`."""
        return True


AnyProjection = (
    Projection | Fp8Projection | Int8Projection | StaticInt8Projection | WeightOnlyInt8Projection
)

STORED = {
    Fp8Projection: torch.float8_e4m3fn,
    Int8Projection: torch.int8,
    StaticInt8Projection: torch.int8,
    WeightOnlyInt8Projection: torch.int8,
}


def shape_of(projection: AnyProjection) -> tuple[int, ...]:
    """[outputs, inputs], also of a packed weight: that is the matrix with both axes cut in two."""
    shape = projection.weight.shape
    return (shape[0] * shape[1], shape[2] * shape[3]) if len(shape) == 4 else shape


def matrix_of(projection: AnyProjection) -> Tensor:
    """The weight with two axes; a copy, if it is packed."""
    weight = projection.weight
    return weight.reshape(shape_of(projection)) if weight.dim() == 4 else weight


def matrices_of(b: Tensor) -> Tensor:
    """The weight of `bmm_transpose` as [H, K, N]; a copy, if it is packed."""
    return b.flatten(3).flatten(1, 2).mT if b.dim() == 5 else b


def as_input(x: Tensor, projection: AnyProjection) -> Tensor:
    """Converts 16-bit rows to the dtype of a plain weight. Float32 rows suit every weight."""
    is_converted = isinstance(projection, Projection) and x.dtype != torch.float32
    return x.to(projection.weight.dtype) if is_converted else x


def has_block_scales(projection: AnyProjection) -> bool:
    return isinstance(projection, Fp8Projection) and projection.scale.dim() != 1


def check_form(op: str, name: str, projection: object) -> None:
    """The kernels tell forms apart by their tensors, so those must be what the class says."""
    if not isinstance(projection, AnyProjection):
        raise TypeError(f"{op}: {name} must be a Projection, got {type(projection).__name__}")
    weight = projection.weight
    require(op, Tensor, **{f"{name}.weight": weight})
    if weight.dim() not in (2, 4):  # A packed weight has four.
        raise ValueError(f"{op}: {name} must have a weight of 2 axes, got {list(weight.shape)}")
    is_plain = isinstance(projection, Projection)
    if is_plain and weight.dtype in STORED.values():
        raise TypeError(
            f"{op}: {name} must be an Fp8Projection or an Int8Projection, with its scale, "
            f"to have a weight of {weight.dtype}"
        )
    if is_plain and projection.bias is None:
        return
    members = {f"{name}.{x}": y for x, y in zip(projection._fields, projection, strict=True)}
    needed = len(members) - len(projection._field_defaults)
    require(op, Tensor, **dict([*members.items()][1:needed]))
    require_one_device(op, **members)
    if not is_plain and weight.dtype != (stored := STORED[type(projection)]):
        raise TypeError(f"{op}: {name}.weight must be {stored}, got {weight.dtype}")


def scale_shapes(projection: AnyProjection) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor that a form has besides its weight and bias."""
    outputs = shape_of(projection)[:1]
    blocks = tuple(-(-count // WEIGHT_BLOCK) for count in shape_of(projection))
    every = {
        "scale": (blocks if has_block_scales(projection) else outputs, torch.float32),
        "input_scale": ((1,), torch.float32),
        "input_offset": ((1,), torch.float32),
        "int_bias": (outputs, torch.int32),
    }
    return {field: every[field] for field in projection._fields if field in every}


def mapped(projection: AnyProjection, convert: Callable[[Tensor], Tensor]) -> AnyProjection:
    """Codes and scales follow `convert` to another device, but not to another dtype."""
    refresh(*projection)
    projection = projection._replace(weight=matrix_of(projection))

    def one(field: str, tensor: Tensor) -> Tensor:
        if field == "bias" or isinstance(projection, Projection):
            return convert(tensor)
        sample = convert(tensor.new_empty([0] * tensor.dim()))
        return convert(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

    pairs = zip(projection._fields, projection, strict=True)
    return projection._replace(**{field: one(field, x) for field, x in pairs if x is not None})
