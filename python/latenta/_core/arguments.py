"""Python types, and results to allocate. Shapes, dtypes and values are checked in C++."""

from collections.abc import Sequence

import torch
from torch import Tensor

VALUE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def require(op: str, kind: type, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{op}: {name} must be a {kind.__name__}, got {type(value).__name__}")


def allow(op: str, kind: type, **arguments: object) -> None:
    """Like `require`, for arguments that may be None."""
    for name, value in arguments.items():
        if value is not None:
            require(op, kind, **{name: value})


def require_number(op: str, name: str, value: object) -> None:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")


def require_count(op: str, least: int, **arguments: object) -> None:
    require(op, int, **arguments)
    for name, value in arguments.items():
        if isinstance(value, int) and value < least:
            raise ValueError(f"{op}: {name} must be at least {least}, got {value}")


def require_value_dtype(op: str, name: str, dtype: object) -> None:
    if dtype not in VALUE_DTYPES:
        raise TypeError(f"{op}: {name} must be float32, bfloat16 or float16, got {dtype}")


def result(
    op: str,
    name: str,
    given: Tensor | None,
    like: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The caller's tensor, or a new one on the device and by default in the dtype of `like`."""
    if given is None:
        return like.new_empty(shape, dtype=dtype)
    require(op, Tensor, **{name: given})
    return given


def output(
    op: str, out: Tensor | None, out_dtype: torch.dtype | None, like: Tensor, shape: Sequence[int]
) -> Tensor:
    """The result of an operator that takes `out` and `out_dtype`."""
    if out_dtype is not None:
        require_value_dtype(op, "out_dtype", out_dtype)
    out = result(op, "out", out, like, shape, out_dtype)
    if out_dtype is not None and out.dtype != out_dtype:
        raise TypeError(f"{op}: out must have out_dtype, {out_dtype}, got {out.dtype}")
    return out
