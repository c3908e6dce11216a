"""Which kernels were built, and which run."""

from typing import NamedTuple

from latenta._core.arguments import require
from latenta._core.library import extension


class InstructionSet(NamedTuple):
    name: str
    features: str  # What it needs of the processor
    supported: bool  # Whether this processor has that


def instruction_sets() -> list[InstructionSet]:
    """Every set in this build, fastest first."""
    return [InstructionSet(*entry) for entry in extension.instruction_sets()]


def active_isa() -> str:
    """The set in use: the one selected, else `LATENTA_ISA`'s, else the fastest supported."""
    return extension.active_isa()


def select_isa(name: str) -> None:
    """Switches the whole process to a set. Raises ValueError if it cannot run here."""
    require("select_isa", str, name=name)
    extension.select_isa(name)


def cuda_architectures() -> list[str]:
    """The GPU architectures in this build, such as "90"; none if it is CPU-only."""
    return extension.cuda_architectures().split()
