"""Where kernels report a bad index, for `latenta.check_indices`."""

import torch
from torch import Tensor

from latenta import _cuda

# A kernel stores the place of its fault in this list.
_faults = [""]


def fault(op: str, text: str) -> int:
    _faults.append(f"{op}: {text}")
    return len(_faults) - 1


class Flag:
    """One for each device: a stream's own would be allocated within the graph that it captures."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.word = torch.zeros((), dtype=torch.int32, device=device)

    def check(self) -> None:
        if code := int(self.word):
            self.word.zero_()
            raise ValueError(_faults[code])


def flag_of(tensor: Tensor) -> Tensor:
    key = tensor.get_device(), None
    flag = _cuda.error_flags.get(key) or _cuda.error_flags.setdefault(key, Flag(tensor.device))
    assert isinstance(flag, Flag)
    return flag.word


def report(code: int, bad: Tensor) -> Tensor:
    """Returns `bad`."""
    flag_of(bad).masked_fill_(bad.any(), code)
    return bad


def report_offsets(code: int, offsets: Tensor, total: int) -> Tensor:
    wrong = (offsets[0] != 0) | (offsets[-1] != total) | (offsets[1:] < offsets[:-1]).any()
    return report(code, wrong)
