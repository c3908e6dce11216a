"""Gives an MLA or DeepSeek-V4 model under `attn_implementation="latenta"` what `enable` would.

transformers hands an attention function expanded keys, which is too late. It has no hook for a
whole layer, so this uses PyTorch's hook on modules as they are put together.
"""

import warnings
from typing import Any

import torch

from latenta.integrations.transformers import batching
from latenta.integrations.transformers.swap import NAME, Swap, can_swap, swap_in, was_swapped
from latenta.layer.options import Options
from latenta.models.deepseek_v4 import is_v4_attention
from latenta.models.families import is_known


def when_built(parent: Any, name: str, child: Any) -> None:
    """Called for every module that any other takes as a child, so it must return at once."""
    config = parent.__dict__.get("config")
    if getattr(config, "_attn_implementation", None) != NAME or child is None:
        return
    from transformers import PreTrainedModel

    from latenta.integrations.transformers import decoder, deepseek_v4, forward, guard

    # An encoder keeps no cache.
    has_cache = getattr(config, "is_decoder", True) or hasattr(parent, "generate")
    if has_cache and isinstance(parent, PreTrainedModel):
        guard.attach(parent)
    mla = [module for module in child.modules() if is_known(module)]
    layers = mla or [module for module in child.modules() if is_v4_attention(module)]
    if mla:
        batching.attach(parent)
    if name != "layers" or not layers or any(map(was_swapped, layers)):
        return
    if all(map(can_swap, layers)):
        function = forward.forward_or_stock if mla else deepseek_v4.forward_by_name
        for layer in layers:
            swap_in(layer, Swap(function, Options(), by_name=True))
        (decoder if mla else deepseek_v4).attach(parent)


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
