"""Registers the native operators as `torch.ops.latenta.*`.

Each writes into tensors that its caller owns and returns nothing, so tracing needs no shape rules.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from latenta import _backend, _cuda, _native
from latenta._gradients import refuse_gradients

_library = torch.library.Library("latenta", "DEF")

# The native function behind each operator.
NATIVE: dict[str, Callable[..., None]] = {}

_SCALARS = {type(None), bool, int, float, str}


def _allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def lend_cpu() -> tuple[Any, ...]:
    return _allocate, torch.get_num_threads(), None


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether anything watches or traces the call, or a tensor is more than plain CPU memory."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return True
    return not _are_plain(args, torch.is_grad_enabled())


def _are_plain(args: Iterable[Any], with_gradients: bool) -> bool:
    for arg in args:
        kind = type(arg)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if not arg.is_cpu or arg.is_neg() or (with_gradients and arg.requires_grad):
                return False
        elif kind not in _SCALARS and not (kind is list and _are_plain(arg, with_gradients)):
            return False
    return True


def register(name: str, arguments: str) -> Callable[..., None]:
    """Defines an operator from its schema's arguments, and returns a function that calls it."""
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

    def entry(*args: Any) -> None:
        # The way through the dispatcher takes three times as long as a small kernel.
        if torch.compiler.is_compiling() or _backend.choice or _needs_dispatcher(args):
            op(*args)
        else:
            NATIVE[name](lend_cpu(), *args, *defaults[len(args) :])

    _library.impl(name, run_on_gpu, "CUDA")
    # Every other device comes here, so that one without a back end is refused by name.
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=_library)
    return entry


def register_in_python(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Any]:
    """Defines an operator that has no native function; `fake` allocates its result."""
    _library.define(name + schema, tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=_library)
    op: Callable[..., Any] = getattr(torch.ops.latenta, name).default
    return op
