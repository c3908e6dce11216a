"""Every use of PyTorch's private functions, each for want of a public one that would do."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# As a subclass's `__torch_function__`, this leaves all calls to its `__torch_dispatch__`.
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def is_watched() -> bool:
    """Whether a mode, a transform, a tracer or a profiler must see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def current_stream(index: int) -> int:
    """`torch.cuda.current_stream` would build a Python object at each call."""
    return torch._C._cuda_getCurrentRawStream(index)


def process_group_named(name: Any) -> Any:
    """An operator cannot take a group, only its name."""
    return torch._C._distributed_c10d._resolve_process_group(name)


def timeout_of(group: Any) -> timedelta:
    """A new group would not inherit it."""
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


def tensor_without_values(kind: Any, shape: Any, dtype: torch.dtype, device: Any) -> Any:
    """Returns an instance of a subclass of Tensor that sees each operator, and has no storage."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def map_tensors(kind: Any, convert: Callable[[Any], Any], arguments: Any) -> Any:
    """Converts each tensor of that class among an operator's arguments."""
    return tree_map_only(kind, convert, arguments)
