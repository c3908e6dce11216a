"""Weights in the NZ layout. The CPU's kernels read them in place, and nothing is kept."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.arguments import shape_of
from latenta.backends import choice
from latenta.cache.strips import STRIP

ROWS = 16  # A matrix is padded to a multiple of so many


def to_nz(matrix: Tensor) -> Tensor:
    """A weight [outputs, inputs] in the NZ layout: [1, strips, padded outputs, 32 bytes]."""
    outputs, inputs = shape_of("to_nz", "matrix", matrix, "outputs, inputs")
    run = STRIP // matrix.itemsize
    padded = pad(matrix, (0, -inputs % run, 0, -outputs % ROWS))
    return torch.unflatten(padded, 1, (-(-inputs // run), run)).transpose(0, 1)[None].contiguous()


def check_nz(op: str, name: str, nz: Tensor, outputs: int, inputs: int) -> None:
    run = STRIP // nz.itemsize
    shape = 1, -(-inputs // run), -(-outputs // ROWS) * ROWS, run
    if nz.shape not in (shape, shape[1:]):
        raise ValueError(
            f"{op}: {name} must have shape {list(shape)}, the NZ layout of [{outputs}, "
            f"{inputs}] in {nz.dtype}, got {list(nz.shape)}"
        )


def kernels_read_strips(weight: Tensor) -> bool:
    return weight.is_cpu and not torch.compiler.is_compiling() and not choice.forced


def as_operand(strips: Tensor, width: int) -> Tensor:
    """Returns `strips` [..., strips, rows, run] as the operators take a matrix [..., rows, width].

    That is a view [..., rows, strips, run] where the kernels read one, and otherwise a plain copy
    that lasts for one call. See src/cpu/matmul/weight_strips.hpp.
    """
    count, rows, run = strips.shape[-3:]
    view = strips.transpose(-3, -2)
    is_whole = count * run == width and rows > 1 and strips.stride()[-2:] == (run, 1)
    if is_whole and kernels_read_strips(strips):
        return view
    return view.contiguous().flatten(-2)[..., :width]


def matrices_in(nz: Tensor, inputs: int, *outputs: int) -> list[Tensor]:
    """The matrices that are stored one above the other in an NZ weight."""
    strips = (nz[0] if nz.dim() == 4 else nz)[:, : sum(outputs)]
    return [as_operand(part, inputs) for part in strips.split(list(outputs), 1)]
