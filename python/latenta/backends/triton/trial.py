"""On a chip that latenta has never run on, each kernel must first agree with the reference.

Triton builds a kernel for each set of constants and dtypes. A call that needs one which is still
untried is computed in plain PyTorch, and again by the kernel, into scratch tensors.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from latenta.reference.accuracy import row_errors

# Both results err, and the kernel may round its probabilities.
ALLOWED = 4

# Whether each kernel that has been tried in this process agreed.
verdicts: dict[Hashable, bool] = {}

_launched: ContextVar[list[Hashable] | None] = ContextVar("launched", default=None)

# What a kernel and the reference made of the same inputs.
Pairs = Sequence[tuple[Tensor, Tensor]]


class _NotAdmittedError(Exception):
    """Its argument is whether the kernel has failed already."""


@cache
def _constants_of(kernel: Any) -> set[str]:
    return {name for name, kind in kernel.fn.__annotations__.items() if kind is tl.constexpr}


def admit(kernel: Any, device: torch.device, arguments: dict[str, Any]) -> None:
    """Comes before each launch, and raises unless the kernel has agreed or is being tried."""
    constants = _constants_of(kernel)
    kinds = (
        x if name in constants else getattr(x, "dtype", type(x)) for name, x in arguments.items()
    )
    key: Any = kernel.fn.__name__, device, *kinds
    verdict, launched = verdicts.get(key), _launched.get()
    if verdict is None and launched is not None:
        launched.append(key)
    elif not verdict:
        raise _NotAdmittedError(verdict is False)


def guarded(
    op: str, kernel: Callable[[], None], plain: Callable[[], None], both: Callable[[], Pairs]
) -> None:
    """Runs `kernel` if it is admitted, and else `plain`. `both` runs the two on scratch tensors."""
    try:
        kernel()
    except _NotAdmittedError as error:
        if not error.args[0]:
            _try(op, both)
        plain()


def _try(op: str, both: Callable[[], Pairs]) -> None:
    launched: list[Hashable] = []
    token, reason = _launched.set(launched), None
    try:
        pairs = [(got.cpu(), expected.cpu()) for got, expected in both()]
    except _NotAdmittedError:  # A later kernel of the call has failed before.
        reason = "needs another that failed"
    except Exception as error:  # Each of the compiler's stages has its own.
        if not launched:
            raise
        reason = f"did not compile or run ({str(error).strip()[-300:]})"
    else:
        # Agreement on the zeros of a warm-up, or on a bad index's NaN, would prove nothing.
        first = pairs[0][1].float()
        if first.isnan().any() or not first.any():
            return
        if not all(_agree(*pair) for pair in pairs):
            reason = "disagreed with the reference"
    finally:
        _launched.reset(token)
    verdicts.update(dict.fromkeys(launched, reason is None))
    if reason is not None:
        warnings.warn(
            f"{op}: a Triton kernel {reason}, so such calls run in plain PyTorch", stacklevel=1
        )


def _agree(got: Tensor, expected: Tensor) -> bool:
    if got.itemsize == 1:  # Codes, of which a quotient's last bit may move a few to the next
        apart = (got.view(torch.uint8).int() - expected.view(torch.uint8).int() + 1) % 256
        return bool((apart <= 2).all() and (apart != 1).sum() <= apart.numel() / 100)
    if got.dim() == 2:  # An LSE
        return torch.allclose(got, expected, 1e-4, 1e-3, equal_nan=True)
    return got.numel() == 0 or bool(row_errors(got, expected.double()).max() <= ALLOWED)
