"""Gives an MLA model under `attn_implementation="latenta"` what `enable` would.

transformers hands an attention function expanded keys, which is too late. It has no hook for a
whole layer, so this uses PyTorch's hook on modules as they are put together.
"""

import warnings
from typing import Any

import torch

from latenta.integrations.transformers import batching
from latenta.integrations.transformers.swap import NAME, Swap, can_swap, swap_in, was_swapped
from latenta.layer.options import Options
from latenta.models.families import is_known


def rounds_by_default(module: Any) -> bool:
    """transformers' own attention rounds probabilities to 16 bits; a configuration may opt out."""
    config = getattr(module, "__dict__", {}).get("config")
    return config is None or bool(config.__dict__.get("round_probabilities", True))


def when_built(parent: Any, name: str, child: Any) -> None:
    """Called for every module that any other takes as a child, so it must return at once."""
    config = parent.__dict__.get("config")
    if getattr(config, "_attn_implementation", None) != NAME or child is None:
        return
    if not (layers := [module for module in child.modules() if is_known(module)]):
        return
    from latenta.integrations.transformers import decoder, forward

    batching.attach(parent)
    if name == "layers" and not any(map(was_swapped, layers)) and all(map(can_swap, layers)):
        for layer in layers:
            options = Options(round_probabilities=rounds_by_default(layer))
            swap_in(layer, Swap(forward.forward_or_stock, options, by_name=True))
        if not decoder.is_attached(parent):
            decoder.attach(parent)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def when_run(attention: Any) -> None:
    """For an MLA layer that has reached the attention function by its stock `forward`."""
    if was_swapped(attention):
        return  # It has said why.
    advice = (
        "call latenta.enable(model), which is many times faster"
        if is_known(attention)
        else f"latenta.enable does not know {type(attention).__name__}"
    )
    warnings.warn(
        f"latenta: this MLA model expands its whole cache at each step; {advice}", stacklevel=1
    )
