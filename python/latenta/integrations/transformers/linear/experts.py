"""What an enabled model runs in place of a module that has transformers' experts interface."""

from typing import Any

import torch
from torch import Tensor

from latenta.integrations.transformers.linear.dense import (
    gating_of,
    or_own_forward,
    rows_of,
    without_gradient,
)
from latenta.integrations.transformers.linear.weights import (
    can_take,
    is_faster_in_pytorch,
    prefers_own,
    projection_of,
)
from latenta.layer.options import Options
from latenta.ops.mlp import Members, by_expert, gated_mlp, of_expert
from latenta.ops.project import project
from latenta.weights.projections import WEIGHT_BLOCK, AnyProjection, Fp8Projection

_DEFAULT_GATE = "transformers.integrations.moe", "_default_apply_gate"
# These are the default gate after a clamp at `limit`, unless one of `_OTHER_GATES` is set.
_CLAMPED_GATES = {
    ("transformers.integrations.finegrained_fp8", "FP8Experts._apply_gate"),
    ("transformers.models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4Experts._apply_gate"),
}
_OTHER_GATES = "gate_softcap", "swiglu_alpha", "limit_after_act"


def is_experts(module: Any) -> bool:
    """The interface says what such a module computes. A subclass may have its own `forward`."""
    is_declared = {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()
    home = getattr(type(module).forward, "__globals__", {}).get("__name__")
    return is_declared and home == _DEFAULT_GATE[0]


def _gating_of(experts: Any) -> Members | None:
    """Returns None if the module's own gate must be called."""
    state = vars(experts)
    if not experts.has_gate or "_apply_gate" in state:
        return None
    gate = type(experts)._apply_gate
    name, activation = (gate.__module__, gate.__qualname__), experts._modules.get("act_fn")
    if name == _DEFAULT_GATE:
        return gating_of(activation, None)
    is_clamped = name in _CLAMPED_GATES and not any(map(state.get, _OTHER_GATES))
    return gating_of(activation, state.get("limit")) if is_clamped else None


def _halves(both: AnyProjection) -> list[Any] | None:
    """Returns the gate's and the up projection's parts, unless a block of scales spans both."""
    if type(both) is Fp8Projection and both.weight.shape[1] % (2 * WEIGHT_BLOCK):
        return None
    pairs: list[Any] = [(None, None) if x is None else x.chunk(2, 1) for x in both]
    return [type(both)(*half) for half in zip(*pairs, strict=True)]


def _run(
    experts: Any, first: AnyProjection, down: AnyProjection, x: Tensor, routing: Members
) -> Tensor:
    gating, width = _gating_of(experts), down.weight.shape[1]
    if gating is not None and (halves := _halves(first)) is not None:
        mlp = {"gate": halves[0], "up": halves[1], "down": down, "gating": gating}
        return gated_mlp(x, mlp, width, routing)
    activate = experts._apply_gate if experts.has_gate else experts.act_fn

    def run_expert(expert: int, rows: Tensor) -> Tensor:
        inner = rows_of(activate(project(rows, of_expert(first, expert))))
        return project(inner, of_expert(down, expert), out_dtype=torch.float32)

    out = x.new_empty(len(x), width)
    by_expert(x, routing["experts"], routing["weights"], run_expert, out)
    return out


@or_own_forward
def experts_forward(
    experts: Any, options: Options, x: Any, chosen: Any, weights: Any, /
) -> Tensor | None:
    state = vars(experts)
    if not can_take(x) or x.dim() != 2 or not can_take(weights):
        return None
    if state.get("_is_expert_parallel") or state.get("has_post_expert_norm"):
        return None
    is_own = prefers_own(experts, x) or (weights.requires_grad and torch.is_grad_enabled())
    first, down = (
        projection_of(
            experts,
            x.dtype,
            None if is_own else options.linear_quant,
            (name, f"{name}_bias", f"{name}_scale_inv"),
            experts.is_transposed,
        )
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    )
    if first is None or down is None or (is_own and type(first) is not Fp8Projection):
        return None
    count = len(first.weight)
    if is_faster_in_pytorch(x[: chosen.numel() // count], first):
        return None
    # In transformers, the number of experts stands for none.
    routing = {"experts": chosen.masked_fill(chosen == count, -1), "weights": rows_of(weights)}
    if is_own:
        return without_gradient(experts, x, lambda: _run(experts, first, down, rows_of(x), routing))
    return _run(experts, first, down, rows_of(x), routing)
