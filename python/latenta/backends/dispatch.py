"""Registers the native operators as `torch.ops.latenta.*`, and takes each call to its back end.

Each writes into tensors that its caller owns and returns nothing, so tracing needs no shape rules.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from latenta._core.gradients import refuse_gradients
from latenta._core.internals import is_watched
from latenta._core.library import argument_names, extension, library
from latenta.backends import choice, native
from latenta.backends.interface import kind_of

_PLAIN = Tensor, torch.nn.Parameter

# What `register` has returned. Each takes its schema's arguments, and checks no Python type.
ENTRIES: dict[str, Callable[..., None]] = {}


def register(name: str, composed: Callable[..., None] | None = None) -> Callable[..., None]:
    """Defines an operator by the binding's schema, and returns a function that calls it.

    `composed` is its form in calls of other operators, for back ends that have no C++.
    """
    library.define(f"{name}({extension.schemas[name]}) -> ()")
    op: Any = getattr(torch.ops.latenta, name).default
    names = argument_names(name)
    # PyTorch leaves out trailing arguments that have their defaults.
    defaults = tuple(argument.default_value for argument in op._schema.arguments)
    written = [i for i, x in enumerate(op._schema.arguments) if x.alias_info is not None]
    if composed is not None:
        choice.COMPOSED.operators[name] = composed

    def named_tensors(args: tuple[Any, ...]) -> list[tuple[str, Tensor]]:
        return [
            (label, tensor)
            for label, arg in zip(names, args, strict=False)
            for tensor in (arg if isinstance(arg, list) else (arg,))
            if isinstance(tensor, Tensor)
        ]

    def count_writes(args: tuple[Any, ...]) -> None:
        """Autograd then refuses a backward pass that needs the values that were overwritten."""
        increment_version([args[i] for i in written if i < len(args) and args[i] is not None])

    def run(*args: Any) -> None:
        named = named_tensors(args)
        if torch.is_grad_enabled():
            refuse_gradients(name, named)
        tensors = [tensor for _, tensor in named]
        kind, args = kind_of(tensors[0].device), args + defaults[len(args) :]
        try:
            choice.choose(name, kind).run(name, args, tensors)
        except extension.WrongKernelError as error:
            choice.after_native(name, kind, error).run(name, args, tensors)
        count_writes(args)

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
        if (
            torch.compiler.is_compiling()
            or choice.forced
            or is_watched()
            or not extension.are_plain(args, *_PLAIN, torch.is_grad_enabled())
        ):
            op(*args)
        else:
            try:
                native.NATIVE[name](native.cpu_resources(), *args)
            except extension.WrongKernelError:
                op(*args)  # That finds the next back end.
            else:
                count_writes(args)

    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=library)
    ENTRIES[name] = entry
    return entry
