"""Decides which modules of a layer latenta reads, and calls the others.

A module with an adapter, a hook or offloaded weights must be called, on the very tensors that the
stock model would give it. Its result then takes the place of its weights.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.nn.modules import module as all_modules

from latenta.models.checkpoint_forms import Stored, projection_of
from latenta.models.checkpoints import pooling_names_of
from latenta.models.families import family_of_module
from latenta.models.modules import (
    Parts,
    bare_tensors,
    children_of,
    interference,
    obstacle,
    read_module,
)
from latenta.ops.indexer import rotated
from latenta.ops.project import project

KV_UP, OUT = "kv_b_proj", "o_proj"


def is_fused(parts: Parts) -> bool:
    """Whether latenta can read all weights that come before attention."""
    return all(name == OUT for name in parts.obstacles)


def parts_of(op: str, attention: Any) -> Parts:
    tensors, obstacles, traits = parts = read_module(op, attention)
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        obstacles = dict.fromkeys(children_of(attention, traits), "is under a global hook")
        return Parts(bare_tensors(attention, traits), obstacles, traits)
    if KV_UP in obstacles and (weight := _with_lora(attention.kv_b_proj)) is not None:
        tensors[f"{KV_UP}.weight"] = weight
        del obstacles[KV_UP]
    return parts


def _with_lora(module: Any) -> Tensor | None:
    """Returns the weight that peft's plain LoRA stands for. Absorption cannot call it."""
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
    """Calls one module. latenta runs a plain 8-bit one itself, as its kernels need a GPU."""
    weight = parts.tensors.get(f"{name}.weight")
    if weight is None or weight.itemsize > 1:
        result: Tensor = attention.get_submodule(name)(x)
        return result
    projection = projection_of(Stored("latenta", dict(parts.tensors), name), False)
    return torch.unflatten(project(x.flatten(0, -2).contiguous(), projection), 0, x.shape[:-1])


def projected(
    attention: Any,
    parts: Parts,
    hidden: Tensor,
    cos_sin: Tensor,
    positions: Tensor | None,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Returns the members of `Projected`, and any `gates` and `index_weights`.

    Under a head scaling, which follows the rotation, the queries are finished.
    """
    traits, features = parts.traits, parts.traits.features

    def run(x: Tensor, *names: str | None) -> Tensor:
        for name in filter(None, names):
            x = call(attention, parts, name, x)
        return x

    results, inner, by_head = {}, hidden, (*hidden.shape[:2], traits.heads, -1)
    if attention._modules.get("q_a_proj") is None:
        q = run(hidden, "q_proj")
    else:
        plain = run(hidden, "q_a_proj")
        inner = run(plain, "q_a_layernorm") * inner_scale(attention)
        inputs = inner if features.gated_queries is None else torch.cat([inner, plain], -1)
        q = run(inputs, features.gated_queries or "q_b_proj")
    if features.gated_queries is not None:
        q, results["gates"] = q.view(by_head).tensor_split([-attention.v_head_dim], -1)
    if features.gate is not None:
        results["gates"] = run(hidden, features.gate).reshape(by_head)
    if features.head_scaling is not None:
        scaling, q = attention.get_submodule(features.head_scaling), q.view(by_head).clone()
        if attention.qk_rope_head_dim:
            rows = torch.arange(len(cos_sin), device=q.device)
            rotated(q.flatten(0, 1), cos_sin, rows, traits.pairing, last=True)
        q = scaling(q.transpose(1, 2), positions, head_dim_first=True).transpose(1, 2)
    nope = attention.qk_nope_head_dim
    results["q"], results["q_rope"] = q.reshape(by_head).tensor_split([nope], -1)
    if traits.shared_widths is None:
        widths = [attention.kv_lora_rank, attention.qk_rope_head_dim]
        latent, k_rope = run(hidden, "kv_a_proj_with_mqa").split(widths, -1)
        results["latent"] = run(latent, "kv_a_layernorm") * traits.latent_scale
        results["rope"] = run(k_rope[:, None], features.rope_norm)[:, 0]
    wide = {}
    if traits.indexer_pairing is not None:
        indexer, norm = attention.indexer, features.index_input_norm
        q = run(inner if norm is None else run(hidden, f"indexer.{norm}"), "indexer.wq_b")
        q = q.unflatten(2, (indexer.n_heads, -1))
        if features.head_scaling is not None:
            scaling = indexer.get_submodule(features.head_scaling)
            q = scaling(q, positions, head_dim_first=False)
        k = run(hidden, "indexer.wk")
        results |= {"index_q": q, "index_k": run(_like(k, indexer.k_norm), "indexer.k_norm")}
        for name in pooling_names_of(traits)[:1]:
            results["index_gates"] = linear(hidden, parts.tensors[name])
        weights = run(_like(hidden, indexer.weights_proj), "indexer.weights_proj")
        wide["index_weights"] = weights.float()
    results = {name: x.to(dtype) for name, x in results.items()} | wide
    dense = {name: x if x.stride(-1) == 1 else x.contiguous() for name, x in results.items()}
    return {name: x.flatten(0, 1) for name, x in dense.items()}


def inner_scale(attention: Any) -> float:
    """Returns the part of the softmax scale that the stock model applies before `q_b_proj`."""
    family = family_of_module("latenta", attention)
    names = family.rank_scales if family.scales_inner else None
    return 1.0 if names is None else float(getattr(attention, names[0]))


def _like(x: Tensor, module: Any) -> Tensor:
    """Some parts of an indexer stay float32 in a 16-bit model."""
    return x.to(module.weight.dtype) if module.weight.itemsize > 1 else x
