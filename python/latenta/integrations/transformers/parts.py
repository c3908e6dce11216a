"""Decides which modules of a layer latenta reads, and calls the others.

A module with an adapter, a hook or offloaded weights must be called, on the very tensors that the
stock model would give it. Its result then takes the place of its weights.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as all_modules

from latenta.models.checkpoint_forms import Stored, projection_of
from latenta.models.families import Traits
from latenta.models.modules import children_of, interference, obstacle, read_module
from latenta.ops.project import project

KV_UP, OUT = "kv_b_proj", "o_proj"


class Parts(NamedTuple):
    tensors: dict[str, Tensor]  # Of the modules that are read, by their names in a checkpoint
    obstacles: dict[str, str]  # The others, and why each must be called
    traits: Traits

    @property
    def is_fused(self) -> bool:
        """Whether `mla_preprocess` can do all that comes before attention."""
        return all(name == OUT for name in self.obstacles)


def parts_of(op: str, attention: Any) -> Parts:
    tensors, obstacles, traits = read_module(op, attention)
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return Parts({}, dict.fromkeys(children_of(attention), "is under a global hook"), traits)
    if KV_UP in obstacles and (weight := _with_lora(attention.kv_b_proj)) is not None:
        tensors[f"{KV_UP}.weight"] = weight
        del obstacles[KV_UP]
    return Parts(tensors, obstacles, traits)


def _with_lora(module: Any) -> Tensor | None:
    """The weight that peft's plain LoRA stands for. Absorption needs it, and cannot call it."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    base = module.base_layer
    if obstacle(KV_UP, base, "") or base.weight.itemsize == 1 or module.lora_variant:
        return None
    if any(interference(x) or (x.training and getattr(x, "p", 0)) for x in module.modules()):
        return None
    if any(module.lora_bias.values()) or (module.merged and module.disable_adapters):
        return None
    weight = base.weight
    if not (module.merged or module.disable_adapters):
        for name in module.active_adapters:
            if name in module.lora_A:
                weight = weight + module.get_delta_weight(name)
    merged: Tensor = weight.to(base.weight.dtype)  # Adapters may be wider.
    return merged


def call(attention: Any, parts: Parts, name: str, x: Tensor) -> Tensor:
    """What one module gives. A plain 8-bit one is left to latenta: its own kernels need a GPU."""
    weight = parts.tensors.get(f"{name}.weight")
    if weight is None or weight.itemsize > 1:
        result: Tensor = attention.get_submodule(name)(x)
        return result
    projection = projection_of(Stored("latenta", dict(parts.tensors), name), False)
    return torch.unflatten(project(x.flatten(0, -2).contiguous(), projection), 0, x.shape[:-1])


def projected(
    attention: Any, parts: Parts, hidden: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    """All that `mla_preprocess` and the indexer would compute before they rotate, as [T, width]."""

    def run(x: Tensor, *names: str) -> Tensor:
        for name in names:
            x = call(attention, parts, name, x)
        return x

    if attention.q_lora_rank is None:
        inner, q = hidden, run(hidden, "q_proj")
    else:
        inner = run(hidden, "q_a_proj", "q_a_layernorm")
        q = run(inner, "q_b_proj")
    widths = [attention.kv_lora_rank, attention.qk_rope_head_dim]
    latent, k_rope = run(hidden, "kv_a_proj_with_mqa").split(widths, -1)
    latent = run(latent, "kv_a_layernorm") * parts.traits.latent_scale
    results = {"q": q.to(dtype), "latent": latent.to(dtype), "k_rope": k_rope.to(dtype)}
    if parts.traits.indexer_pairing is not None:
        weight = attention.indexer.weights_proj.weight
        wide = hidden.to(weight.dtype) if weight.itemsize > 1 else hidden
        results["index_q"] = run(inner, "indexer.wq_b").to(dtype)
        results["index_k"] = run(hidden, "indexer.wk", "indexer.k_norm").to(dtype)
        results["index_weights"] = run(wide, "indexer.weights_proj").float()
    return {name: x.flatten(0, 1) for name, x in results.items()}
