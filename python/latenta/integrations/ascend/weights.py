"""Weights in the NZ layout. Each is unpacked once, and the copy lives as long as its memory."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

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

# By storage, since `.data` is a new tensor at each call.
_made: WeakKeyDictionary[Any, dict[Hashable, tuple[Hashable, Any]]] = WeakKeyDictionary()


def once(make: Callable[..., Made], source: Tensor, *numbers: Hashable) -> Made:
    """`make(source, *numbers)`, made again if `source` has changed. It must be no view of that."""
    if torch.compiler.is_compiling():
        return make(source, *numbers)
    own = _made.setdefault(source.untyped_storage(), {})
    key = make, source.storage_offset(), source.shape, source.stride(), source.dtype, numbers
    state = fingerprint(source)
    if (found := own.get(key)) is None or found[0] != state:
        with torch.inference_mode(False), torch.no_grad():
            found = own[key] = state, make(source, *numbers)
    made: Made = found[1]
    return made


def forget(weight: Tensor) -> None:
    """Drops the unpacked copy of an NZ weight, so that the next call makes another.

    It is needed after a write that PyTorch does not count, through `.data` or in inference mode,
    unless that rewrote the whole weight on a CPU.
    """
    require("forget", Tensor, weight=weight)
    _made.pop(weight.untyped_storage(), None)


def to_nz(matrix: Tensor) -> Tensor:
    """A weight [outputs, inputs] in the NZ layout: [1, strips, padded outputs, 32 bytes]."""
    outputs, inputs = shape_of("to_nz", "matrix", matrix, "outputs, inputs")
    run = STRIP // matrix.itemsize
    padded = pad(matrix, (0, -inputs % run, 0, -outputs % ROWS))
    return padded.unflatten(1, (-1, run)).transpose(0, 1)[None].contiguous()


def matrices_in(op: str, name: str, nz: Tensor, inputs: int, *outputs: int) -> list[Tensor]:
    """Those that lie one above the other in an NZ weight, each as the kernels read it best."""
    require(op, Tensor, **{name: nz})
    run = STRIP // nz.itemsize
    shape = 1, -(-inputs // run), -(-sum(outputs) // ROWS) * ROWS, run
    if nz.shape not in (shape, shape[1:]):
        raise ValueError(
            f"{op}: {name} must have shape {list(shape)}, the NZ layout of [{sum(outputs)}, "
            f"{inputs}] in {nz.dtype}, got {list(nz.shape)}"
        )
    return once(_unpacked, nz, inputs, outputs)


def _unpacked(nz: Tensor, inputs: int, outputs: tuple[int, ...]) -> list[Tensor]:
    whole = nz.reshape(nz.shape[-3:]).transpose(0, 1).flatten(1)[: sum(outputs), :inputs]
    matrices = whole.split(list(outputs))
    return list(matrices if torch.compiler.is_compiling() else map(prepared_matrix, matrices))
