"""latenta is for inference. A gradient through it is an error, never a silent zero."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def refuse_gradients(op: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor.requires_grad:
            raise RuntimeError(
                f"{op}: {name} requires a gradient, but latenta is inference only; "
                "call it under torch.no_grad(), or detach the tensor"
            )


@torch.library.custom_op("latenta::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    """An operator, so that a compiled backward pass raises when it runs, not when it is traced."""
    raise RuntimeError(
        "latenta is inference only, and has no gradient; "
        "to train a transformers model, call latenta.disable(model) first"
    )


_refuse_gradient.register_fake(lambda gradient: torch.empty_like(gradient))


class _FailingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, zero: Tensor) -> Tensor:
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        refused: Tensor = _refuse_gradient(gradient)
        return refused


def fail_in_backward(result: Tensor, sources: Iterable[Tensor]) -> Tensor:
    """Ties `result` to what it was computed from, so that only a backward pass raises.

    Models are often called without `torch.no_grad()` by code that wants no gradient.
    """
    if not torch.is_grad_enabled():
        return result
    zeros = [source[..., :0].sum().to(result) for source in sources if source.requires_grad]
    apply: Callable[..., Tensor] = _FailingBackward.apply
    return result + apply(sum(zeros)) if zeros else result
