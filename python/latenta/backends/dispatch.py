"""Registers the native operators as `torch.ops.latenta.*`, and takes each call to its back end.

Each writes into tensors that its caller owns and returns nothing, so tracing needs no shape rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from latenta._core.gradients import refuse_gradients
from latenta._core.internals import is_watched
from latenta._core.library import extension, library
from latenta._core.staleness import refresh
from latenta.backends import choice, native
from latenta.backends.flattening import SCHEMA, Flat, flatten, named_tensors, unflatten
from latenta.backends.interface import kind_of

_PLAIN = Tensor, torch.nn.Parameter
_CPU = -1

# These are the functions that `register` has returned.
ENTRIES: dict[str, Callable[..., None]] = {}


def register(name: str, composed: Callable[..., None] | None = None) -> Callable[..., None]:
    """Defines an operator, and returns a function that calls it and checks no Python type.

    That function takes the tensors that the call writes, of which any may be None, and then the
    members of the operator's C++ struct as keywords. `composed` takes the same keywords, and runs
    the call as other operators on back ends that have no C++.
    """
    library.define(name + SCHEMA)
    op: Any = getattr(torch.ops.latenta, name).default
    if composed is not None:
        choice.COMPOSED.operators[name] = composed

    def run(*args: Any) -> None:
        flat = Flat(*args)
        tensors, call = [*flat.inputs, *flat.results], unflatten(flat)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            refuse_gradients(name, named_tensors(flat))
        kind = kind_of(tensors[0].device)
        try:
            choice.choose(name, kind).run(name, call, tensors)
        except extension.WrongKernelError as error:
            choice.after_native(name, kind, error).run(name, call, tensors)
        increment_version(flat.results)

    def fake(*args: Any) -> None:
        tensors = list(named_tensors(Flat(*args)))
        # One stray meta tensor sends a real call here, which would leave its results unwritten.
        on_meta = [label for label, tensor in tensors if tensor.device.type == "meta"]
        if 0 < len(on_meta) < len(tensors):
            raise ValueError(f"{name}: {on_meta[0]} must be on the other tensors' device, got meta")
        if torch.is_grad_enabled():
            refuse_gradients(name, tensors)

    def entry(written: Sequence[Tensor | None], /, **call: Any) -> None:
        results = [x for x in written if x is not None]
        # The way through the dispatcher takes several times as long as a small kernel.
        if torch.compiler.is_compiling() or choice.forced or is_watched():
            return op(*flatten(call, results))  # type: ignore[no-any-return]
        stale: list[Tensor] = []
        device = extension.plain_device(call, _PLAIN, torch.is_grad_enabled(), stale)
        if device is not None and (device == _CPU or not torch.version.hip):
            if stale:
                refresh(*stale)
            resources = native.cpu_resources() if device == _CPU else native.gpu_resources(device)
            try:
                native.NATIVE[name](resources, call)
            except extension.WrongKernelError:
                pass  # The dispatcher's way finds the next back end.
            else:
                # Autograd then refuses a backward pass that needs the overwritten values.
                return increment_version(results)
        return op(*flatten(call, results))  # type: ignore[no-any-return]

    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latenta::{name}", fake, lib=library)
    ENTRIES[name] = entry
    return entry
