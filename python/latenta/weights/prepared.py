"""A layer's weights, copied once to where and how the kernels read them best."""

import mmap
from collections.abc import Hashable
from contextlib import suppress
from itertools import accumulate
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from latenta._core.arguments import require
from latenta._core.library import extension
from latenta._core.staleness import fingerprint
from latenta.weights.compressed import CompressedWeights
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import matrix_of

_LINE, _HUGE_PAGE = 64, 2 << 20
PANEL, _RUNS = 64, {torch.int8: 4, torch.bfloat16: 2, torch.float8_e4m3fn: 2}  # See project.hpp

Weights = TypeVar("Weights", MLAWeights, CompressedWeights)


def check_quant(op: str, name: str, quant: object) -> None:
    if quant not in (None, "fp8", "int8"):
        raise ValueError(f"{op}: {name} must be 'fp8' or 'int8', got {quant!r}")


def _block(size: int, device: torch.device) -> Tensor:
    """A step streams every weight, so on small pages it misses the TLB at each 4 KiB."""
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE :][:size]


def _packed(matrix: Tensor, room: Tensor) -> Tensor | None:
    """A view of `room` with the values of `matrix`, as [outputs / 64, 64, inputs / run, run]."""
    (outputs, inputs), run = matrix.shape, _RUNS.get(matrix.dtype, 1)
    if not matrix.is_cpu or not matrix.numel() or outputs % PANEL or inputs % run:
        return None
    extension.pack_weight(matrix.detach(), room, torch.get_num_threads())
    return room.view(outputs // PANEL, inputs // run, PANEL, run).transpose(1, 2)


def prepared_matrix(matrix: Tensor) -> Tensor:
    """A copy of one matrix, packed if it can be, as `PreparedWeights` would make it."""
    return _copied(matrix, _block(matrix.nbytes, matrix.device), True)


def _copied(matrix: Tensor, block: Tensor, may_pack: bool) -> Tensor:
    room = block[: matrix.nbytes].view(matrix.dtype).view(matrix.shape)
    packed = _packed(matrix, room) if may_pack else None
    return room.copy_(matrix) if packed is None else packed


class PreparedWeights(Generic[Weights]):
    """Owns a copy of each projection's matrix: all in one block, in a step's order.

    On a CPU, each but `kv_up` is packed as the kernels stream it, if 64 divides its outputs. It
    then has four axes, and `weight.reshape(outputs, inputs)` is the matrix again. `mla_preprocess`
    and `project` take the weights of `current()` too.

    Norms, biases, scales and the indexer of `MLAWeights` stay the caller's own tensors.

    Args:
        quant: "fp8" or "int8" copies plain projections in that form of `MLAWeights.quantize`.
    """

    def __init__(self, original: Weights, quant: str | None = None) -> None:
        if not isinstance(original, CompressedWeights):
            require("PreparedWeights", MLAWeights, original=original)
        check_quant("PreparedWeights", "quant", quant)
        self.original: Weights | None = original
        self.quant = quant
        self._weights: Weights
        self._copy(original)

    @property
    def nbytes(self) -> int:
        """The memory that the copies take."""
        return sum(x.nbytes for x in _matrices(self._weights).values())

    def current(self) -> Weights:
        """The prepared weights; copied again first, if the original has changed."""
        if self.original is not None and _state(self.original) != self._made_from:
            self._copy(self.original)
        return self._weights

    def is_of(self, weights: Weights) -> bool:
        return weights is (self.original or self._weights)

    def follow(self, original: Weights) -> Weights:
        """`current()` of another original, such as a new reading of the same module.

        If that has the same matrices, their copies are kept, and all else is taken from it.
        """
        if self.is_of(original):
            return self.current()
        if self.original is None or _state(original) != self._made_from:
            self._copy(original)
        else:
            parts: dict[str, Any] = self._weights.matrices()
            for name, part in original.matrices().items():
                if type(part) is type(parts[name]):
                    parts[name] = part._replace(weight=parts[name].weight)
                else:  # The copy has been quantised, so its scale is its own.
                    parts[name] = parts[name]._replace(bias=part.bias)
            self._weights = original.with_parts(parts)
        self.original = original
        return self._weights

    def release(self) -> Weights:
        """Lets go of the original, whose changes are then no longer followed."""
        weights, self.original = self.current(), None
        return weights

    def _copy(self, original: Weights) -> None:
        made_from = _state(original)
        if self.quant is not None:
            with torch.inference_mode(False), torch.no_grad():
                original = original.quantize(self.quant)
        projections: dict[str, Any] = original.matrices()
        matrices: dict[str, Tensor] = _matrices(original)
        starts = [0, *accumulate(-(-x.nbytes // _LINE) * _LINE for x in matrices.values())]
        parts: dict[str, Any] = {}
        with torch.inference_mode(False), torch.no_grad():
            block = _block(starts[-1], original.q_up.weight.device)
            for start, name in zip(starts, matrices, strict=False):
                matrix = matrix_of(part := projections[name])
                copy = _copied(matrix, block[start:], original.may_pack(name))
                parts[name] = part._replace(weight=copy)
        self._weights, self._made_from = original.with_parts(parts), made_from


def _matrices(weights: Weights) -> dict[str, Tensor]:
    return {name: part.weight for name, part in weights.matrices().items()}


def _state(weights: Weights) -> list[Hashable]:
    return [(name, fingerprint(matrix)) for name, matrix in _matrices(weights).items()]
