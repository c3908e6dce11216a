"""The back ends that are written in Python. The native library checks their arguments."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from latenta.backends import interface, native, pytorch
from latenta.backends.flattening import Call


@cache
def triton_backend() -> ModuleType:
    if find_spec("triton") is None:
        raise ImportError(
            "latenta's Triton back end needs the package triton, 3.6 or later, or triton-ascend"
        )
    return import_module("latenta.backends.triton")


@cache
def _has_ascend_triton() -> bool:
    return find_spec("triton") is not None and find_spec("triton.backends.ascend") is not None


class PyTorch:
    name = "PyTorch"

    @property
    def operators(self) -> Mapping[str, Callable[..., None]]:
        return pytorch.OPERATORS

    def takes_device(self, kind: str) -> bool:
        return True

    def takes_operator(self, op: str) -> bool:
        return op in self.operators

    def function_for(self, op: str, call: Call) -> Callable[..., None]:
        return self.operators[op]

    def check(self, op: str, call: Call, tensors: Sequence[Tensor]) -> None:
        native.check(op, call, tensors)

    def run(self, op: str, call: Call, tensors: Sequence[Tensor]) -> None:
        self.check(op, call, tensors)
        with torch.autocast(tensors[0].device.type, enabled=False):
            self.function_for(op, call)(**call)
        if interface.on_launch is not None:
            interface.on_launch(op)


class Triton(PyTorch):
    name = "Triton"

    @property
    def operators(self) -> Mapping[str, Callable[..., None]]:
        operators: Mapping[str, Callable[..., None]] = triton_backend().OPERATORS
        return operators

    def takes_device(self, kind: str) -> bool:
        return kind in ("cuda", "rocm") or (kind == "npu" and _has_ascend_triton())

    def function_for(self, op: str, call: Call) -> Callable[..., None]:
        is_of_parts = "cache" in call and call["cache"].parts
        return (pytorch.OPERATORS if is_of_parts else self.operators)[op]

    def check(self, op: str, call: Call, tensors: Sequence[Tensor]) -> None:
        super().check(op, call, tensors)
        if not (tensors[0].device.type in ("cuda", "npu") or triton_backend().launch.INTERPRETED):
            raise ValueError(
                f"{op}: the tensors must be on a GPU or an NPU, since LATENTA_BACKEND asks for "
                f"Triton and TRITON_INTERPRET is not 1, got {tensors[0].device}"
            )


class Composed:
    """A layer's operators, as calls of the others. `layer.stages` enters them."""

    name = "composed"

    def __init__(self) -> None:
        self.operators: dict[str, Callable[..., None]] = {}

    def takes_device(self, kind: str) -> bool:
        return True

    def takes_operator(self, op: str) -> bool:
        return op in self.operators

    def run(self, op: str, call: Call, tensors: Sequence[Tensor]) -> None:
        native.check(op, call, tensors)
        with torch.autocast(tensors[0].device.type, enabled=False):
            self.operators[op](**call)
