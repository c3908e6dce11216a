"""Under autocast a layer takes any input dtype, and computes in that of its weights."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def under_autocast(like: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if like.is_cuda else "cpu")


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    if not under_autocast(like):
        return nullcontext()
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)
