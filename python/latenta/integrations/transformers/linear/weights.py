"""Reads the weights of a linear layer or of experts at each call, or an 8-bit copy of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from latenta._core.staleness import fingerprint
from latenta.backends.runtime import active_isa
from latenta.integrations.transformers.copies import QUANTISED
from latenta.integrations.transformers.swap import WeakMethod
from latenta.models.modules import FP8_LINEAR
from latenta.models.mrope_families import class_of
from latenta.weights.prepared import prepared_matrix
from latenta.weights.projections import (
    WEIGHT_BLOCK,
    AnyProjection,
    Fp8Projection,
    Projection,
    WeightOnlyInt8Projection,
)
from latenta.weights.quantization import in_form

_TENSORS = Tensor, nn.Parameter
_VALUES = torch.bfloat16, torch.float32, torch.float16

# PyTorch has bfloat16 kernels for these, against which latenta's have not been timed. So it keeps
# the products that are bound by arithmetic.
_UNTIMED, _FEW_TOKENS = ("amx", "neon_bf16"), 16


def is_linear(module: Any) -> bool:
    return type(module) is nn.Linear or class_of(module) == FP8_LINEAR


def has_hook(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def options_if_bare(module: Any) -> Any:
    """Returns the options of an enabled module that its parent need not call, or else None."""
    state = module.__dict__
    if type(state.get("forward")) is not WeakMethod or has_hook(module):
        return None
    swap = state.get("_latenta")
    return swap and swap.options


def can_take(x: Any) -> bool:
    """Whether the kernels compute with `x` what PyTorch would."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in _VALUES
        and x.layout == torch.strided
        and x.numel() > 0
        and x.dim() > 0
    )


def prefers_own(module: Any, x: Tensor) -> bool:
    """Whether a module runs its own `forward`, if PyTorch can multiply by its weights."""
    if has_hook(module) or all_modules._global_forward_hooks or torch.is_autocast_enabled("cpu"):
        return True
    if all_modules._global_forward_pre_hooks:
        return True
    if torch.is_grad_enabled():
        return x.requires_grad or any(each.requires_grad for each in module.parameters())
    return False


def is_faster_in_pytorch(x: Tensor, projection: AnyProjection) -> bool:
    is_many = x.numel() > _FEW_TOKENS * x.shape[-1] and type(projection) is Projection
    return is_many and x.dtype == torch.bfloat16 and active_isa() in _UNTIMED


def projection_of(
    module: Any,
    dtype: torch.dtype,
    quant: str | None,
    names: tuple[str, str, str] = ("weight", "bias", "weight_scale_inv"),
    is_transposed: bool = False,
) -> AnyProjection | None:
    """Returns None if the kernels cannot apply those parameters to inputs of `dtype`."""
    parameters = module._parameters
    weight, bias = parameters.get(names[0]), parameters.get(names[1])
    if type(weight) not in _TENSORS or not weight.is_cpu or weight.layout != torch.strided:
        return None
    if bias is None and names[1] not in parameters and getattr(module, names[1], None) is not None:
        return None  # Pruning computes the bias in a hook.
    if bias is not None and (type(bias) not in _TENSORS or not bias.is_contiguous()):
        return None
    if not weight.is_contiguous() and not weight.mT.is_contiguous():
        return None
    weight = weight.mT if is_transposed else weight
    if weight.dtype == torch.float8_e4m3fn:
        is_in_blocks = list(getattr(module, "block_size", None) or ()) == [WEIGHT_BLOCK] * 2
        return Fp8Projection(weight, parameters[names[2]].float(), bias) if is_in_blocks else None
    if weight.dtype != dtype:
        return None
    if quant is None:
        return Projection(weight, bias)
    # A step asks this of every matrix, and each value of a sample is a read from memory.
    copies, state = QUANTISED.setdefault(module, {}), fingerprint(weight, places=3)
    if (known := copies.get(names[0])) is None or known[0] != state:
        copies.pop(names[0], None)  # The old copy is freed before the new one is made.
        with torch.inference_mode(False), torch.no_grad():
            known = copies[names[0]] = state, _quantised(names[0], weight, quant)
    return known[1] if bias is None else known[1]._replace(bias=bias)


def _quantised(name: str, weight: Tensor, quant: str) -> AnyProjection:
    """Works on one expert or a few rows at a time, so that it needs little memory of its own."""
    kind: Callable[..., AnyProjection] = (
        Fp8Projection if quant == "fp8" else WeightOnlyInt8Projection
    )
    parts = weight.unbind() if weight.dim() == 3 else weight.split(8 * WEIGHT_BLOCK)
    stored = torch.float8_e4m3fn if quant == "fp8" else torch.int8
    codes, scales = weight.new_empty(weight.shape, dtype=stored), []
    targets = codes.unbind() if weight.dim() == 3 else codes.split(8 * WEIGHT_BLOCK)
    for part, target in zip(parts, targets, strict=True):
        form: Any = in_form("linear_quant", name, Projection(part), quant)
        target.copy_(form.weight)
        scales.append(form.scale)
    if weight.dim() == 3:
        return kind(codes, torch.stack(scales))
    return kind(prepared_matrix(codes), torch.cat(scales))
