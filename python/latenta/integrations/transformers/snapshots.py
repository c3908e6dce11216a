"""Lets the layers of a step share what one of them has read from a tensor, if it is unchanged."""

import torch
from torch import Tensor


class Snapshot:
    """All values of a tensor, or of none. A hook may change a mask between two layers."""

    def __init__(self, value: object) -> None:
        self._value = value.detach().clone() if isinstance(value, Tensor) else value

    def matches(self, value: object) -> bool:
        own = self._value
        if not (isinstance(own, Tensor) and isinstance(value, Tensor)):
            return own is value
        if (own.shape, own.dtype, own.device) != (value.shape, value.dtype, value.device):
            return False
        return torch.equal(*_in_words(own, value))


def _in_words(*tensors: Tensor) -> tuple[Tensor, ...]:
    """PyTorch compares one value at a time, so eight booleans are compared as one word."""
    like = tensors[0]
    is_dense = all(x.is_contiguous() and not x.storage_offset() for x in tensors)
    if like.dtype != torch.bool or like.numel() < 4096 or not is_dense:
        return tensors
    whole = like.numel() // 8 * 8
    if not torch.equal(tensors[0].view(-1)[whole:], tensors[1].view(-1)[whole:]):
        return tensors
    return tuple(x.view(-1)[:whole].view(torch.int64) for x in tensors)
