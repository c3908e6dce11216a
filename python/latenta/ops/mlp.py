"""A gated MLP, experts, or whole Llama-style layers, as one call on the CPU. See plain.hpp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from latenta.backends.dispatch import register
from latenta.ops.project import project
from latenta.weights.projections import AnyProjection

Members = dict[str, Any]


def of_expert(projection: AnyProjection, expert: int) -> AnyProjection:
    """Takes one from a projection whose tensors have a first axis of experts."""
    members: list[Any] = [None if x is None else x[expert] for x in projection]
    return type(projection)(*members)


def by_expert(
    x: Tensor, experts: Tensor, weights: Tensor, run: Callable[[int, Tensor], Tensor], out: Tensor
) -> None:
    """Fills `out` with each token's weighted sum of `run(expert, rows of x)`."""
    sums = torch.zeros_like(out, dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        tokens, places = torch.where(experts == expert)
        sums.index_add_(0, tokens, run(expert, x[tokens]).float() * weights[tokens, places, None])
    out.copy_(sums)


def _composed(x: Tensor, mlp: Members, out: Tensor, routing: Members | None = None) -> None:
    def run(expert: int | None, rows: Tensor) -> Tensor:
        def apply(name: str, inputs: Tensor) -> Tensor:
            projection = mlp[name] if expert is None else of_expert(mlp[name], expert)
            return project(inputs, projection, out_dtype=torch.float32)

        gate, up = apply("gate", rows), apply("up", rows)
        if (limit := mlp["gating"].get("limit")) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        gate = gelu(gate, approximate="tanh") if mlp["gating"].get("tanh_gelu") else silu(gate)
        return apply("down", (gate * up).to(x.dtype))

    if routing is None:
        out.copy_(run(None, x))
    else:
        by_expert(x, routing["experts"], routing["weights"], run, out)


_gated_mlp = register("gated_mlp", _composed)
plain_layers = register("plain_layers")  # Only the native library has it.


def gated_mlp(x: Tensor, mlp: Members, width: int, routing: Members | None = None) -> Tensor:
    """From [T, D] to [T, width]. `mlp` and `routing` have the members of those C++ structs."""
    out = x.new_empty(x.shape[0], width)
    _gated_mlp((out,), x=x, mlp=mlp, routing=routing, out=out)
    return out
