"""Each kernel must agree with the portable CPU kernels before its first use on a device.

Triton builds a kernel for each set of constants and dtypes. When a call needs one that is untried,
the kernel first runs on a sample: a small call with the same constants and with made-up inputs.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from threading import RLock
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from latenta.backends.interface import reject
from latenta.reference.accuracy import EPSILON, row_errors

# Both results err.
ALLOWED = 4

# Whether each kernel that has been tried in this process agreed.
verdicts: dict[Hashable, bool] = {}

# What a kernel and the portable kernels made of the same inputs.
Pairs = Sequence[tuple[Tensor, Tensor]]

# Takes the arguments of the launch that waits. Gives the results, and the dtype of any rounding on
# their way.
Sampler = Callable[[dict[str, Any]], tuple[Pairs, torch.dtype | None]]


@dataclass
class _NotAdmittedError(Exception):
    key: Hashable
    name: str
    device: torch.device
    arguments: dict[str, Any]


@dataclass
class _Trial:
    waiting: _NotAdmittedError
    launched: list[Hashable] = field(default_factory=list)


_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)
_one_at_a_time = RLock()


def waiting_launch() -> dict[str, Any] | None:
    """While a sample runs, the arguments of the real launch for which it stands."""
    trial = _trial.get()
    return None if trial is None else trial.waiting.arguments


def is_capturing(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    module = torch.get_device_module(device)
    with module.device(device):
        # A version of torch_npu without this function has no graphs.
        return bool(getattr(module, "is_current_stream_capturing", bool)())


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
    verdict, trial = verdicts.get(key), _trial.get()
    if verdict is None and trial is not None:
        trial.launched.append(key)
    elif not verdict:
        raise _NotAdmittedError(key, kernel.fn.__name__, device, arguments)


def guarded(op: str, kernel: Callable[[], None], plain: Callable[[], None], both: Sampler) -> None:
    """Runs `kernel` if it is admitted, and else `plain`.

    Only the last launch of `kernel` may write to the caller's tensors, as it may be run again.
    """
    while True:
        try:
            return kernel()
        except _NotAdmittedError as error:
            waiting = error.with_traceback(None)
        with _one_at_a_time:
            if waiting.key not in verdicts:
                _try(op, waiting, both)
        if not verdicts[waiting.key]:
            return plain()


def _try(op: str, waiting: _NotAdmittedError, both: Sampler) -> None:
    if is_capturing(waiting.device):
        raise RuntimeError(
            f"{op}: the Triton kernel {waiting.name} cannot be checked while a graph is captured; "
            "run the same call once before capturing it"
        )
    trial, reason = _Trial(waiting), None
    token = _trial.set(trial)
    try:
        pairs, rounded = both(waiting.arguments)
    except _NotAdmittedError as error:
        reason = f"needs {error.name}, which failed its check"
    except Exception as error:  # Each of the compiler's stages has its own.
        if not trial.launched or isinstance(error, torch.OutOfMemoryError):
            raise
        reason = f"did not compile or run ({str(error).strip()[-300:]})"
    else:
        if waiting.key not in trial.launched:
            reason = "was not reached by its check"
        elif not all(_agree(*pair, rounded) for pair in pairs):
            reason = "disagreed with the portable kernels"
    finally:
        _trial.reset(token)
    verdicts.update(dict.fromkeys([waiting.key, *trial.launched], reason is None))
    if reason is not None:
        reject(op, f"the Triton kernel {waiting.name} on {waiting.device} {reason}")


def _agree(got: Tensor, expected: Tensor, rounded: torch.dtype | None) -> bool:
    if got.itemsize == 1:  # Codes, of which a quotient's last bit may move a few to the next
        apart = (got.view(torch.uint8).int() - expected.view(torch.uint8).int() + 1) % 256
        return bool((apart <= 2).all() and (apart != 1).sum() <= apart.numel() / 100)
    if got.dim() == 2:  # An LSE
        return torch.allclose(got, expected, 1e-4, 1e-3)
    if got.numel() == 0:
        return True
    # The values of a narrow row may all cancel, so the whole result gives its magnitude.
    magnitude = expected.abs().max().expand_as(got) if got.shape[-1] < 32 else None
    dtype = max(got.dtype, rounded or got.dtype, key=EPSILON.__getitem__)
    return bool(row_errors(got, expected, dtype=dtype, magnitude=magnitude).max() <= ALLOWED)
