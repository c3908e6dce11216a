"""Weights in the NZ layout. Each is unpacked once, and the copy lives as long as its memory."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.arguments import require
from latenta._core.staleness import fingerprint
from latenta.cache.nz import STRIP
from latenta.integrations.arguments import shape_of
from latenta.weights.prepared import prepared_matrix

Made = TypeVar("Made")
ROWS = 16  # A matrix is padded to a multiple of so many

_MADE = "_latenta_made"  # An attribute of the storage, since `.data` is a new tensor each time


def once(make: Callable[..., Made], source: Tensor, *numbers: Hashable) -> Made:
    """`make(source, *numbers)`, made again if `source` has changed. It must be no view of that."""
    if torch.compiler.is_compiling():
        return make(source, *numbers)
    own: dict[Hashable, tuple[Hashable, Made]] = vars(source.untyped_storage()).setdefault(
        _MADE, {}
    )
    key = make, source.storage_offset(), source.shape, source.stride(), source.dtype, numbers
    state = fingerprint(source)
    if (found := own.get(key)) is None or found[0] != state:
        with torch.inference_mode(False), torch.no_grad():
            found = own[key] = state, make(source, *numbers)
    return found[1]


def forget(weight: Tensor) -> None:
    """Drops the unpacked copy of an NZ weight, so that the next call makes another.

    It is needed after a write that PyTorch does not count, through `.data` or in inference mode,
    unless that rewrote the whole weight on a CPU.
    """
    require("forget", Tensor, weight=weight)
    vars(weight.untyped_storage()).pop(_MADE, None)


def to_nz(matrix: Tensor) -> Tensor:
    """A weight [outputs, inputs] in the NZ layout: [1, strips, padded outputs, 32 bytes]."""
    outputs, inputs = shape_of("to_nz", "matrix", matrix, "outputs, inputs")
    run = STRIP // matrix.itemsize
    padded = pad(matrix, (0, -inputs % run, 0, -outputs % ROWS))
    return torch.unflatten(padded, 1, (-1, run)).transpose(0, 1)[None].contiguous()


def check_nz(op: str, name: str, nz: Tensor, outputs: int, inputs: int) -> None:
    run = STRIP // nz.itemsize
    shape = 1, -(-inputs // run), -(-outputs // ROWS) * ROWS, run
    if nz.shape not in (shape, shape[1:]):
        raise ValueError(
            f"{op}: {name} must have shape {list(shape)}, the NZ layout of [{outputs}, "
            f"{inputs}] in {nz.dtype}, got {list(nz.shape)}"
        )


def unpacked(nz: Tensor, inputs: int, *outputs: int) -> list[Tensor]:
    """The matrices that lie one above the other in an NZ weight, each as kernels read it best."""
    whole = nz.reshape(nz.shape[-3:]).transpose(0, 1).flatten(1)[: sum(outputs), :inputs]
    matrices = whole.split(list(outputs))
    return list(matrices if torch.compiler.is_compiling() else map(prepared_matrix, matrices))
