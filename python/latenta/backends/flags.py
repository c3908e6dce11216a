"""Where kernels report a bad index, for `latenta.check_indices`."""

from typing import Protocol

import torch
from torch import Tensor

from latenta._core.arguments import allow


class Flag(Protocol):
    def check(self) -> None: ...


# By a GPU's number or another device, and by stream; one for all streams has None.
# They are never dropped, since a captured graph
# may point to them.
error_flags: dict[tuple[int | torch.device, int | None], Flag] = {}


# A kernel stores the place of its fault in this list.
_faults = [""]


def fault(op: str, text: str) -> int:
    _faults.append(f"{op}: {text}")
    return len(_faults) - 1


class _Word:
    """One for each device: a stream's own would be allocated within the graph that it captures."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.word = torch.zeros((), dtype=torch.int32, device=device)

    def check(self) -> None:
        if code := int(self.word):
            self.word.zero_()
            raise ValueError(_faults[code])


def flag_of(tensor: Tensor) -> Tensor:
    key = tensor.get_device() if tensor.is_cuda else tensor.device, None
    flag = error_flags.get(key) or error_flags.setdefault(key, _Word(tensor.device))
    assert isinstance(flag, _Word)
    return flag.word


def report(code: int, bad: Tensor) -> Tensor:
    """Returns `bad`."""
    flag_of(bad).masked_fill_(bad.any(), code)
    return bad


def report_offsets(code: int, offsets: Tensor, total: int) -> Tensor:
    wrong = (offsets[0] != 0) | (offsets[-1] != total) | (offsets[1:] < offsets[:-1]).any()
    return report(code, wrong)


def check_indices(stream: torch.cuda.Stream | None = None) -> None:
    """Waits for the GPU, and raises ValueError for a bad index met since the last check.

    With `stream`, only that is waited for and checked. A graph reports to the stream on which it
    was captured. On the CPU there is nothing to check: a bad index raises at its call.
    """
    allow("check_indices", torch.cuda.Stream, stream=stream)
    flags = dict(error_flags)
    if stream is None:
        for index in {index for index, _ in flags if isinstance(index, int)}:
            torch.cuda.synchronize(index)
    else:
        stream.synchronize()
    for (device, own), flag in flags.items():
        if stream is None or (device == stream.device_index and own in (None, stream.cuda_stream)):
            flag.check()
