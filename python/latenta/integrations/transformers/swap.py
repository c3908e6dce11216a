"""Puts a function of latenta's in the place of a module's method, and takes it out again."""

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, ClassVar, NamedTuple

from latenta.layer.options import Options
from latenta.models.modules import is_own_forward, is_wrapped_by_accelerate

NAME = "latenta"  # As an `attn_implementation`
_STATE = "_latenta"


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
        if (module := self.module()) is None:
            raise ReferenceError("latenta: the model is gone; keep it as long as its methods")
        return self.function(module, *args, **kwargs)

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


def slot_of(module: Any) -> str:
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
    forward = module.__dict__.get(slot_of(module))
    return forward is None or is_ours(forward) or is_own_forward(module, forward)


def can_swap(module: Any) -> bool:
    """Not if a stranger's wrapper has taken the stock `forward`."""
    return _is_replaceable(module) or was_swapped(module)


def swap_in(module: Any, swap: Swap) -> None:
    if _is_replaceable(module):
        module.__dict__[slot_of(module)] = WeakMethod(_dispatch, module)
    module.__dict__[_STATE] = swap


def swap_out(module: Any) -> None:
    state, slot = module.__dict__, slot_of(module)
    if not is_ours(state.get(slot)):
        if was_swapped(module):  # A wrapper holds `_dispatch`, so `swap_in` will work again.
            state[_STATE] = None
        return
    state.pop(_STATE, None)
    if slot == "forward":
        del state[slot]
    else:
        state[slot] = MethodType(type(module).forward, module)


class Wrapper:
    """Stands in for a method of the module that holds it, around any stranger's wrapper."""

    __slots__ = ("inner", "module")
    method: ClassVar[str]

    def __init__(self, module: Any, inner: Callable[..., Any] | None) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)  # A strong one would be a cycle.
        self.inner = inner

    @classmethod
    def attach(cls, module: Any) -> None:
        slot = slot_of(module) if cls.method == "forward" else cls.method
        if not isinstance(inner := vars(module).get(slot), cls):
            vars(module)[slot] = cls(module, None if is_own_forward(module, inner) else inner)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """transformers reads the parameters of `forward`."""
        module = self.module()
        return self.inner or MethodType(getattr(type(module), self.method), module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(), self.inner)


def unwrap(module: Any) -> None:
    """Takes each `Wrapper` off a module."""
    state = vars(module)
    for slot in [slot for slot, value in state.items() if isinstance(value, Wrapper)]:
        if slot == state[slot].method and state[slot].inner is None:
            del state[slot]
        else:
            state[slot] = state[slot].__wrapped__
