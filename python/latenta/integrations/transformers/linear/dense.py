"""What an enabled model runs in place of a linear layer, and of a gated MLP."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from latenta._core.gradients import fail_in_backward
from latenta.integrations.transformers.arguments import positional_names
from latenta.integrations.transformers.linear.weights import (
    can_take,
    has_hook,
    is_faster_in_pytorch,
    options_if_bare,
    prefers_own,
    projection_of,
)
from latenta.layer.options import Options
from latenta.models.mrope_families import class_of
from latenta.ops.mlp import Members, gated_mlp
from latenta.ops.project import project_unchecked
from latenta.weights.projections import Fp8Projection, shape_of

_V4_MLP = "transformers.models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4MLP"
_IS_TANH_GELU = {
    ("torch.nn.modules.activation", "SiLU"): False,
    ("transformers.activations", "SiLUActivation"): False,
    ("transformers.activations", "GELUTanh"): True,
}


def or_own_forward(run: Callable[..., Tensor | None]) -> Callable[..., Any]:
    """Makes a `forward` of a function that returns None for a call that it does not take.

    A graph gets the module's own `forward`, unless only latenta can run its weights.
    """
    outside_graph = torch.compiler.disable(run)

    @wraps(run)
    def forward(module: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
        out = None
        if kwargs:  # Each class has its own names for them.
            args, kwargs = _by_position(module, args, kwargs)
        if not args or kwargs:
            pass
        elif not torch.compiler.is_compiling():
            out = run(module, options, *args)
        elif options.linear_quant or any(x.itemsize == 1 for x in module.parameters(False)):
            out = outside_graph(module, options, *args)
        return type(module).forward(module, *args, **kwargs) if out is None else out

    return forward


def _by_position(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    names = positional_names(type(module))[len(args) :]
    return ((*args, *map(kwargs.get, names)), {}) if set(names) == set(kwargs) else (args, kwargs)


def rows_of(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def without_gradient(module: Any, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """For fp8 weights, which PyTorch cannot multiply on a CPU, even where a gradient is wanted."""
    with torch.no_grad():
        out = run()
    return fail_in_backward(out, [x, *(y for y in module.parameters() if y.itemsize > 1)])


@or_own_forward
def linear_forward(module: Any, options: Options, x: Any, /) -> Tensor | None:
    if not can_take(x):
        return None
    is_own = prefers_own(module, x)
    projection = projection_of(module, x.dtype, None if is_own else options.linear_quant)
    if projection is None or is_faster_in_pytorch(x, projection):
        return None
    if not is_own:
        return project_unchecked(x, projection)
    if type(projection) is not Fp8Projection:
        return None
    return without_gradient(module, x, lambda: project_unchecked(x, projection))


def _gated(self: Any, x: Any) -> Any:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _gated_and_named(self: Any, x: Any) -> Any:
    out = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    return out  # noqa: RET504


def _instructions(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_argcount)


def is_gated_mlp(module: Any) -> bool:
    """Hundreds of classes have this `forward`, and some differ by a detail. Its code decides."""
    known = _instructions(_gated), _instructions(_gated_and_named)
    return _instructions(type(module).forward) in known or class_of(module) == _V4_MLP


def gating_of(activation: Any, limit: float | None) -> Members | None:
    is_gelu = _IS_TANH_GELU.get(class_of(activation))
    if is_gelu is None or has_hook(activation) or "forward" in activation.__dict__:
        return None
    return {"tanh_gelu": is_gelu, "limit": None if limit is None else float(limit)}


def read_projections(parent: Any, names: tuple[str, ...], dtype: torch.dtype) -> list[Any] | None:
    """Returns None if one of those children must be called."""
    found = []
    for name in names:
        child = parent._modules.get(name)
        options = child and options_if_bare(child)
        if not options or (projection := projection_of(child, dtype, options.linear_quant)) is None:
            return None
        found.append(projection)
    return found


def read_mlp(module: Any, dtype: torch.dtype) -> Members | None:
    limit = module.limit if type(module).__name__ == _V4_MLP[1] else None
    gating = gating_of(module._modules.get("act_fn"), limit)
    found = gating and read_projections(module, ("gate_proj", "up_proj", "down_proj"), dtype)
    return {"gate": found[0], "up": found[1], "down": found[2], "gating": gating} if found else None


@or_own_forward
def mlp_forward(module: Any, options: Options, x: Any, /) -> Tensor | None:
    if not can_take(x) or prefers_own(module, x) or (mlp := read_mlp(module, x.dtype)) is None:
        return None
    if is_faster_in_pytorch(x, mlp["gate"]):
        return None
    width = shape_of(mlp["down"])[0]
    return gated_mlp(rows_of(x), mlp, width).view(*x.shape[:-1], width)
