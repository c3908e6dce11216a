"""Registers the native operators as `torch.ops.latenta.*`.

Each writes into tensors that its caller owns and returns nothing, so tracing needs no shape rules.
"""

from collections.abc import Callable
from typing import Any

import torch

from latenta import _backend, _cuda, _native
from latenta._gradients import refuse_gradients

_library = torch.library.Library("latenta", "DEF")

# The native function behind each operator.
NATIVE: dict[str, Callable[..., None]] = {}


def _allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def lend_cpu() -> tuple[Any, ...]:
    return _allocate, torch.get_num_threads(), None


def register(name: str, arguments: str) -> Callable[..., None]:
    """Defines an operator from its schema's arguments, and returns it."""
    _library.define(f"{name}({arguments}) -> ()")
    op: Any = getattr(torch.ops.latenta, name).default
    names = [argument.name for argument in op._schema.arguments]
    # PyTorch leaves out trailing arguments that have their defaults.
    defaults = tuple(argument.default_value for argument in op._schema.arguments)
    NATIVE[name] = getattr(_native, name)

    def named_tensors(args: tuple[Any, ...]) -> list[tuple[str, torch.Tensor]]:
        return [
            (label, tensor)
            for label, arg in zip(names, args, strict=False)
            for tensor in (arg if isinstance(arg, list) else (arg,))
            if isinstance(tensor, torch.Tensor)
        ]

    def call(gpu: int | None, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            refuse_gradients(name, named_tensors(args))
        args += defaults[len(args) :]
        if _backend.goes_to_triton(name, gpu is not None):
            _backend.run_in_triton(name, NATIVE[name], args, [x for _, x in named_tensors(args)])
        else:
            NATIVE[name](lend_cpu() if gpu is None else _cuda.lend(gpu), *args)

    def run(*args: Any) -> None:
        call(None, args)

    def run_on_gpu(*args: Any) -> None:
        # A call with tensors on several devices is refused, so any of them will do.
        first = args[0][0] if isinstance(args[0], list) and args[0] else args[0]
        if not getattr(first, "is_cuda", False):
            first = next(tensor for _, tensor in named_tensors(args) if tensor.is_cuda)
        call(first.get_device(), args)

    def fake(*args: Any) -> None:
        tensors = named_tensors(args)
        # One stray meta tensor sends a real call here, which would leave its results unwritten.
        on_meta = [label for label, tensor in tensors if tensor.device.type == "meta"]
        if 0 < len(on_meta) < len(tensors):
            raise ValueError(f"{name}: {on_meta[0]} must be on the other tensors' device, got meta")
        if torch.is_grad_enabled():
            refuse_gradients(name, tensors)

    _library.impl(name, run_on_gpu, "CUDA")
    # Every other device comes here, so that one without a back end is refused by name.
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=_library)
    return op  # type: ignore[no-any-return]


def register_in_python(
    name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Defines an operator that has no native function; `fake` allocates its result."""
    _library.define(name + schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=_library)
    op: Callable[..., Any] = getattr(torch.ops.latenta, name).default
    return op
