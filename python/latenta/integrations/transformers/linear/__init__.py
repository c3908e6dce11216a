"""What an enabled model runs on a CPU in place of its other linear layers, MLPs and experts."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers.linear import dense, experts
from latenta.integrations.transformers.linear.weights import is_linear
from latenta.integrations.transformers.swap import Swap, can_swap
from latenta.layer.options import Options

# A router's scores decide which experts run, and an adapter is small. Neither is quantised.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def _forward_of(module: nn.Module) -> Callable[..., Any] | None:
    if is_linear(module):
        return dense.linear_forward
    if dense.is_gated_mlp(module):
        return dense.mlp_forward
    return experts.experts_forward if experts.is_experts(module) else None


def swaps_of(model: nn.Module, read: Collection[nn.Module], options: Options) -> dict[Any, Swap]:
    """Leaves out what lies within the modules of `read`, whose weights their own layer reads."""
    within = {module for layer in read for module in layer.modules()}
    exact = options._replace(linear_quant=None)
    swaps = {}
    for path, module in model.named_modules():
        if module in within or (forward := _forward_of(module)) is None or not can_swap(module):
            continue
        is_small = any(x in _ROUTERS or x.startswith("lora_") for x in path.split("."))
        swaps[module] = Swap(forward, exact if is_small else options)
        elsewhere = [x.device for x in module.parameters() if not x.is_cpu and not x.is_meta]
        if options.linear_quant is not None and elsewhere:
            raise UnsupportedError(
                f"enable: linear_quant is not supported on {elsewhere[0]}, where {path} is"
            )
    return swaps
