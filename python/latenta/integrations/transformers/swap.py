"""Puts a function of latenta's in the place of a module's `forward`, and takes it out again."""

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from latenta.layer.options import Options
from latenta.models.modules import is_own_forward, is_wrapped_by_accelerate

NAME = "latenta"  # As an `attn_implementation`
_STATE = "_latenta"

# What is kept for each swapped module. Not on the module, or its copies would take it along.
MEMORIES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Swap(NamedTuple):
    forward: Callable[..., Any]  # Takes the module and the options first
    options: Options
    by_name: bool = False  # It holds only while the `attn_implementation` is latenta


class WeakMethod:
    """A function bound to a module that holds it. A strong reference would be a cycle."""

    __slots__ = ("function", "module")

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakMethod, (self.function, self.module())


def _dispatch(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper may keep calling this after `swap_out`, and then gets the stock `forward`."""
    if (swap := swap_of(module)) is None:
        return type(module).forward(module, *args, **kwargs)
    return swap.forward(module, swap.options, *args, **kwargs)


def is_ours(function: Any) -> bool:
    """Models that version 0.1.0 pickled hold partial functions."""
    if isinstance(function, partial):
        function = function.func
    if isinstance(function, WeakMethod):
        return True
    # Not by `__module__`, which `functools.wraps` gives to strangers' wrappers too.
    return str(getattr(function, "__globals__", {}).get("__package__")) == __package__


def _slot(module: Any) -> str:
    """Inside accelerate's wrapper, which brings inputs and offloaded weights to the device."""
    return "_old_forward" if is_wrapped_by_accelerate(module) else "forward"


def swap_of(module: Any) -> Swap | None:
    """The swap that is in force."""
    swap: Swap | None = module.__dict__.get(_STATE)
    if swap is None and isinstance(old := module.__dict__.get("forward"), partial) and is_ours(old):
        return Swap(old.func, old.args[1])
    if swap is not None and swap.by_name and module.config._attn_implementation != NAME:
        return None
    return swap


def was_swapped(module: Any) -> bool:
    return _STATE in module.__dict__


def _is_replaceable(module: Any) -> bool:
    forward = module.__dict__.get(_slot(module))
    return forward is None or is_ours(forward) or is_own_forward(module, forward)


def can_swap(module: Any) -> bool:
    """Not if a stranger's wrapper has taken the stock `forward`."""
    return _is_replaceable(module) or was_swapped(module)


def swap_in(module: Any, swap: Swap) -> None:
    if _is_replaceable(module):
        module.__dict__[_slot(module)] = WeakMethod(_dispatch, module)
    module.__dict__[_STATE] = swap


def swap_out(module: Any) -> None:
    state, slot = module.__dict__, _slot(module)
    if not is_ours(state.get(slot)):
        if was_swapped(module):  # A wrapper holds `_dispatch`, so `swap_in` will work again.
            state[_STATE] = None
        return
    state.pop(_STATE, None)
    if slot == "forward":
        del state[slot]
    else:
        state[slot] = MethodType(type(module).forward, module)
