"""The one place that chooses a back end."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

from latenta.backends.in_python import Composed, PyTorch, Triton
from latenta.backends.interface import Backend, reject
from latenta.backends.native import Native

NATIVE, TRITON, PYTORCH, COMPOSED = Native(), Triton(), PyTorch(), Composed()

# This one only saves Python's time. Elsewhere, a model calls the operators that it is made of.
CPU_ONLY = {"plain_layers"}

forced = os.environ.get("LATENTA_BACKEND", "")


def choose(op: str, kind: str) -> Backend:
    """For tensors on a device of this kind. The native library refuses a value that is unknown."""
    if op in CPU_ONLY:
        return NATIVE
    if COMPOSED.takes_operator(op):
        is_native = all(choose(x, kind) is NATIVE for x in ("mla_decode", "varlen_attention"))
        return NATIVE if is_native else COMPOSED
    if forced == "triton-prefill" and op == "varlen_attention":
        return TRITON
    order: list[Backend]
    if forced in ("", "triton-prefill"):
        order = [each for each in (NATIVE, TRITON, PYTORCH) if each.takes_device(kind)]
        if order == [PYTORCH]:
            _warn_once(kind)
    else:
        order = {"triton": [TRITON, PYTORCH], "pytorch": [PYTORCH]}.get(forced, [NATIVE])  # type: ignore[assignment]
    return next(each for each in order if each.takes_operator(op))


def after_native(op: str, kind: str, error: Exception) -> Backend:
    """The back end for a call whose native kernel has failed its check, and has written nothing."""
    _, start, problem = str(error).partition("the CUDA kernel ")
    if forced == "cuda" or not start:  # The variables that force a choice allow no other.
        raise error
    reject(op, start + problem)
    if COMPOSED.takes_operator(op):
        return COMPOSED
    has_triton = TRITON.takes_device(kind) and find_spec("triton") is not None
    return TRITON if has_triton and TRITON.takes_operator(op) else PYTORCH


@cache
def _warn_once(kind: str) -> None:
    warnings.warn(
        f"latenta has no kernels for {kind}, so it runs there in plain PyTorch, which is slow",
        stacklevel=1,
    )


@contextmanager
def chosen(backend: str) -> Iterator[None]:
    """For benchmarks and tests, which compare back ends in one process."""
    global forced
    before, forced = forced, backend
    try:
        yield
    finally:
        forced = before
