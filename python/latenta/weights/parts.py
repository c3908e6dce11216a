"""The checks of one projection or norm of an MLA layer."""

from typing import NamedTuple

from torch import Tensor

from latenta._core.arguments import VALUE_DTYPES, allow, require, require_number
from latenta.weights.projections import AnyProjection, Projection, scale_shapes, shape_of

PACKED = ("q_down", "kv_down", "q_up", "gate", "out")  # Each head takes its own rows of kv_up.


class RMSNorm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * weight + bias"""

    weight: Tensor
    bias: Tensor | None = None
    eps: float = 1e-6


def check_dense(op: str, name: str, tensor: Tensor) -> None:
    if 1 not in tensor.stride() and 1 not in tensor.shape and tensor.numel() > 1:
        raise ValueError(f"{op}: {name} must be dense along an axis, got strides {tensor.stride()}")


def check_part(name: str, part: AnyProjection | RMSNorm, like: Tensor) -> None:
    weight, bias = part.weight, part.bias
    matrix = not isinstance(part, RMSNorm)
    if isinstance(part, RMSNorm):
        require("MLAWeights", Tensor, **{f"{name}.weight": weight})
        allow("MLAWeights", Tensor, **{f"{name}.bias": bias})
        require_number("MLAWeights", f"{name}.eps", part.eps, 0)
    for tensor in (weight,) if bias is None else (weight, bias):
        if tensor.dtype not in VALUE_DTYPES and (
            tensor is bias or isinstance(part, Projection | RMSNorm)
        ):
            raise TypeError(
                f"MLAWeights: {name} must be float32, bfloat16 or float16, got {tensor.dtype}"
            )
        if tensor.device != like.device:
            raise ValueError(
                f"MLAWeights: {name} must be on {like.device} like q_up, got {tensor.device}"
            )
        check_dense("MLAWeights", name, tensor)
    shape = shape_of(part) if name in PACKED and not isinstance(part, RMSNorm) else weight.shape
    if len(shape) != 1 + matrix or (bias is not None and bias.shape != shape[:1]):
        raise ValueError(
            f"MLAWeights: {name} must have a weight of {1 + matrix} axes and any bias as long as "
            f"the first, got {[list(x.shape) for x in (weight, bias) if x is not None]}"
        )
    if not isinstance(part, Projection | RMSNorm):
        _check_scales(name, part)


def _check_scales(name: str, part: AnyProjection) -> None:
    device = part.weight.device
    for member, (shape, dtype) in scale_shapes(part).items():
        tensor = getattr(part, member)
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (
            shape,
            dtype,
            device,
        ):
            raise (ValueError if tensor.dtype == dtype else TypeError)(
                f"MLAWeights: {name}.{member} must be {dtype} of shape {list(shape)} on {device}, "
                f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
