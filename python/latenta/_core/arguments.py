"""The checks that every public call shares, the vendors' calls included, and results to allocate.

Each check raises TypeError or ValueError with the call's name and the argument's. The shapes,
dtypes and index values of an operator's tensors are checked in C++, before anything is written.
"""

import numbers
import os
import re
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError

VALUE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int32, torch.int64)

_NUMBERS = float, int, torch.SymFloat, torch.SymInt, numbers.Real
_STRIDED = torch.strided
_INT64_END = 2**63
_SIZE_END = 2**31
_FLOAT32_MAX = torch.finfo(torch.float32).max
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_DEVICE_BYTES = 2**48  # A device's own allocator reports a smaller request that it cannot serve.


def _kind_error(op: str, name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{op}: {name} must be {expected}, got {type(value).__name__}")


def _require_one(op: str, kind: type, name: str, value: Any) -> None:
    """Its callers skip it for the usual value, as calls add up to the time of a small kernel."""
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise _kind_error(op, name, "an int" if kind is int else f"a {kind.__name__}", value)
    if kind is Tensor:
        if value.layout != _STRIDED:  # type: ignore[attr-defined]
            raise TypeError(f"{op}: {name} must be a strided Tensor, got {value.layout}")  # type: ignore[attr-defined]
    elif kind is int and not -_INT64_END <= value < _INT64_END:  # type: ignore[operator]
        raise ValueError(f"{op}: {name} must fit in 64 bits, got {value}")


def require(op: str, kind: type, **arguments: Any) -> None:
    """A bool does not count as an int, and an int must fit in 64 bits."""
    for name, value in arguments.items():
        if (
            type(value) is not kind
            or (kind is Tensor and value.layout != _STRIDED)  # type: ignore[attr-defined]
            or (kind is int and not 0 <= value < _SIZE_END)  # type: ignore[operator]
        ):
            _require_one(op, kind, name, value)


def allow(op: str, kind: type, **arguments: object) -> None:
    """Like `require`, for arguments that may be None."""
    for name, value in arguments.items():
        if value is not None:
            _require_one(op, kind, name, value)


def require_callable(op: str, name: str, value: object) -> None:
    if not callable(value):
        raise _kind_error(op, name, "callable", value)


def require_number(op: str, name: str, value: Any, least: float = -_FLOAT32_MAX) -> None:
    """Takes a real number that is finite in float32, or a tensor that holds one number."""
    if type(value) is float:
        pass  # This is the usual case, and `isinstance` is slow for Tensor.
    elif isinstance(value, Tensor):
        if value.numel() != 1 or value.dtype == torch.bool or value.is_complex() or value.is_meta:
            raise _kind_error(op, name, "a number", value)
        if not value.is_cpu or torch.compiler.is_compiling():  # Reading it would be a wait.
            return
    elif isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise _kind_error(op, name, "a number", value)
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise ValueError(f"{op}: {name} must be finite in float32, got {value}")
    if value < least:
        raise ValueError(f"{op}: {name} must be at least {least}, got {value}")


def require_count(op: str, least: int, **arguments: Any) -> None:
    for name, value in arguments.items():
        _require_one(op, int, name, value)
        if value < least:
            raise ValueError(f"{op}: {name} must be at least {least}, got {value}")


def require_size(op: str, least: int, **arguments: Any) -> None:
    """Takes a count below 2^31, so that the product of two such counts fits in 64 bits."""
    for name, value in arguments.items():
        if type(value) is not int or not least <= value < _SIZE_END:
            require_count(op, least, **{name: value})
        if value >= _SIZE_END:
            raise ValueError(f"{op}: {name} must be below 2^31, got {value}")


def require_memory(op: str, device: torch.device, nbytes: int, **sizes: object) -> None:
    """Refuses `sizes` that call for more bytes than the whole machine has."""
    if nbytes > (_HOST_BYTES if device.type == "cpu" else _DEVICE_BYTES):
        names, values = " and ".join(sizes), " and ".join(map(str, sizes.values()))
        raise ValueError(
            f"{op}: {names} must fit in memory, got {values}, for {nbytes / 2**30:.3g} GiB"
        )


def require_choice(op: str, name: str, value: object, choices: Collection[object]) -> None:
    """The value must have its choice's type too, so True is not taken for 1."""
    if (type(value) is str or value is None) and value in choices:
        return
    for choice in choices:
        same_kind = isinstance(value, type(choice))
        if same_kind and isinstance(value, bool) == isinstance(choice, bool) and value == choice:
            return
    raise ValueError(f"{op}: {name} must be one of {tuple(choices)}, got {value!r:.80}")


def require_items(op: str, name: str, value: Any, kind: type, count: int | None = None) -> None:
    """Takes a sequence whose items are of one kind."""
    if not isinstance(value, (tuple, list, Sequence)) or isinstance(value, (str, bytes)):
        raise _kind_error(op, name, f"a sequence of {kind.__name__}s", value)
    if count is not None and len(value) != count:
        raise ValueError(f"{op}: {name} must have {count} entries, got {len(value)}")
    for i, item in enumerate(value):
        if type(item) is not int or kind is not int or not 0 <= item < _SIZE_END:
            _require_one(op, kind, f"{name}[{i}]", item)


def refuse_given(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{op}: {name} is not supported, so it must be None")


def device_of(op: str, device: Any) -> torch.device:
    """Returns the argument `device` as one on which tensors can be allocated."""
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise _kind_error(op, "device", "a torch.device or a str", device)
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{op}: device must be one that this machine has, got {device!r}"
        ) from error
    return torch.device(device)


def require_value_dtype(op: str, name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in VALUE_DTYPES:
        raise TypeError(f"{op}: {name} must be float32, bfloat16 or float16, got {dtype}")


def require_dtype(
    op: str, dtypes: torch.dtype | tuple[torch.dtype, ...], **tensors: Tensor | None
) -> None:
    """An argument that is None passes."""
    allowed = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if type(tensor) is not Tensor or tensor.layout != _STRIDED:
            _require_one(op, Tensor, name, tensor)
        if tensor.dtype not in allowed:
            names = " or ".join(str(x).removeprefix("torch.") for x in allowed)
            raise TypeError(f"{op}: {name} must be {names}, got {tensor.dtype}")


def require_one_device(op: str, **tensors: Tensor | None) -> None:
    """For tensors that PyTorch computes with before an operator has checked them. None passes."""
    first, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if type(tensor) is not Tensor or tensor.layout != _STRIDED:
            _require_one(op, Tensor, name, tensor)
        if device is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{op}: {name} must be on {device} like {first}, got {tensor.device}")


def shape_of(op: str, name: str, tensor: Any, axes: str, *sizes: int | None) -> torch.Size:
    """`axes` are letters with commas between them; `sizes` are those of the first, or None."""
    if type(tensor) is not Tensor or tensor.layout != _STRIDED:
        _require_one(op, Tensor, name, tensor)
    shape: torch.Size = tensor.shape
    fits = len(shape) == axes.count(",") + 1
    for size, found in zip(sizes, shape, strict=False) if sizes else ():
        fits = fits and (size is None or size == found)
    if not fits:
        named = zip_longest(axes.split(", "), sizes)
        expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in named)
        raise ValueError(f"{op}: {name} must have shape [{expected}], got {list(shape)}")
    return shape


class Renamed:
    """Within it, an operator's refusal gets the name of the outer call `op`, and of its arguments.

    `names` maps the operator's argument names to those of the outer call.
    """

    def __init__(self, op: str, names: dict[str, str]) -> None:
        self.op, self.names = op, names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, (TypeError, ValueError)):
            return
        if refusal := re.fullmatch(r"[\w.]+: (.*)", str(error), re.DOTALL):
            text = refusal[1]
            if inner := "|".join(map(re.escape, sorted(self.names, key=len, reverse=True))):
                text = re.sub(rf"\b(?:{inner})\b", lambda found: self.names[found[0]], text)
            error.args = (f"{self.op}: {text}",)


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
    _require_one(op, Tensor, name, given)
    return given


def output(
    op: str,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    like: Tensor,
    shape: Sequence[int],
    name: str = "out",
) -> Tensor:
    """The result of an operator that takes `out` and `out_dtype`."""
    if out_dtype is not None:
        require_value_dtype(op, "out_dtype", out_dtype)
    out = result(op, name, out, like, shape, out_dtype)
    if out_dtype is not None and out.dtype != out_dtype:
        raise TypeError(f"{op}: {name} must have out_dtype, {out_dtype}, got {out.dtype}")
    return out
