"""Finds a layer's weights in a transformers module, or in a checkpoint's tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from latenta.checkpoint_forms import Stored, projection_of
from latenta.families import Family, Settings, UnsupportedError, family_named, family_of_module
from latenta.indexer import IndexerWeights, LayerNorm
from latenta.projections import WEIGHT_BLOCK, AnyProjection, Projection
from latenta.weights import MLAWeights, RMSNorm

_NAMES = {
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "kv_up": "kv_b_proj",
    "out": "o_proj",
}
_INDEXER = {"q": "wq_b", "k": "wk", "head_weights": "weights_proj"}
_FP8_LINEAR = "transformers.integrations.finegrained_fp8", "FP8Linear"
_WITH_RANK = {"q_down": "q_a_proj", "q_norm": "q_a_layernorm", "q_up": "q_b_proj", **_NAMES}
_WITHOUT_RANK = {"q_up": "q_proj", **_NAMES}


def weights_of_module(attention: Any) -> MLAWeights:
    op = "MLAWeights.from_module"
    family = family_of_module(op, attention)
    children = attention._modules
    names = _WITH_RANK if children.get("q_a_proj") is not None else _WITHOUT_RANK
    home = type(attention).__module__
    parts: dict[str, Any] = {}
    for field, name in names.items():
        child = children[name]
        if field.endswith("norm"):
            _require_plain(op, name, child, type(child).__module__ == home)
            parts[field] = RMSNorm(*_tensors_of(child), child.variance_epsilon)
        else:
            parts[field] = _projection_of_module(op, name, child)
    if family.indexer_pairing is not None and (indexer := children.get("indexer")) is not None:
        _require_plain(op, "indexer", indexer, type(indexer).__module__ == home)
        _require_plain(op, "indexer.k_norm", indexer.k_norm, type(indexer.k_norm) is nn.LayerNorm)
        parts["indexer"] = IndexerWeights(
            k_norm=LayerNorm(*_tensors_of(indexer.k_norm), indexer.k_norm.eps),
            pairing=family.indexer_pairing,
            **{
                x: _projection_of_module(op, f"indexer.{name}", indexer._modules[name])
                for x, name in _INDEXER.items()
            },
        )
    settings = Settings(attention.config)
    return _assemble(parts, attention.num_heads, family, settings, lambda _: attention.scaling)


def _tensors_of(child: Any) -> tuple[Tensor, Any]:
    bias = child._parameters.get("bias")
    return child._parameters["weight"].detach(), None if bias is None else bias.detach()


def _projection_of_module(op: str, name: str, child: Any) -> AnyProjection:
    kind = type(child)
    _require_plain(
        op, name, child, kind is nn.Linear or (kind.__module__, kind.__name__) == _FP8_LINEAR
    )
    weight, bias = _tensors_of(child)
    if weight.itemsize > 1:
        return Projection(weight, bias)
    _check_blocks(op, getattr(child, "block_size", None))
    tensors = {f"{name}.{key}": x for key, x in child._parameters.items() if x is not None}
    return projection_of(Stored(op, tensors, name), weight_only=name == _NAMES["kv_up"])


def _require_plain(op: str, name: str, child: nn.Module, known_class: bool) -> None:
    """Refuses anything that would make calling `child` differ from using its weights."""
    if not known_class:
        obstacle = f"is a {type(child).__module__}.{type(child).__name__}"
    elif child._forward_hooks or child._forward_pre_hooks or "forward" in vars(child):
        obstacle = "has a hook"
    elif name != "indexer" and type(child._parameters.get("weight")) not in (nn.Parameter, Tensor):
        obstacle = f"has a weight of type {type(child.weight).__name__}"
    else:
        return
    raise UnsupportedError(
        f"{op}: {name} {obstacle}, which is not supported: latenta reads the weights "
        "in place of calling the module"
    )


def _check_blocks(op: str, size: Any) -> None:
    """Small matrices have the same grid of scales under other sizes, so shapes cannot tell."""
    if size is not None and list(size) != [WEIGHT_BLOCK] * 2:
        raise UnsupportedError(
            f"{op}: fp8 blocks of {list(size)} are not supported, only 128 x 128"
        )


def weights_of_tensors(tensors: Mapping[str, Tensor], config: Any, prefix: str) -> MLAWeights:
    op = "MLAWeights.from_tensors"
    settings = Settings(config)
    _check_blocks(
        op, Settings(settings.get("quantization_config", {})).get("weight_block_size", None)
    )
    if (text_config := settings.get("text_config", None)) is not None:
        settings = Settings(text_config)
    family = family_named(op, settings.get("model_type", None))
    if prefix and not prefix.endswith("."):
        prefix += "."
    left = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
    left.pop("rotary_emb.inv_freq", None)
    parts: dict[str, Any] = {}
    for field, name in (_WITH_RANK if "q_a_proj.weight" in left else _WITHOUT_RANK).items():
        stored = Stored(op, left, name, prefix)
        parts[field] = (
            RMSNorm(stored.need("weight"), stored.take("bias"))
            if field.endswith("norm")
            else projection_of(stored, field == "kv_up")
        )
    if family.indexer_pairing is not None and (
        "indexer.wk.weight" in left or not family.shares_indices
    ):
        norm = Stored(op, left, "indexer.k_norm", prefix)
        parts["indexer"] = IndexerWeights(
            k_norm=LayerNorm(norm.need("weight"), norm.need("bias")),
            pairing=family.indexer_pairing,
            **{
                x: projection_of(Stored(op, left, f"indexer.{name}", prefix), False)
                for x, name in _INDEXER.items()
            },
        )
    if left:
        raise UnsupportedError(
            f"{op}: tensors has '{prefix}{next(iter(left))}', which is not supported: "
            "it is no part of this family's MLA layer, in a known form"
        )
    heads = settings.get("num_attention_heads", None)
    if not isinstance(heads, int) or heads < 1:
        raise ValueError(f"{op}: config's num_attention_heads must be at least 1, got {heads!r}")
    return _assemble(parts, heads, family, settings, settings.softmax_scale)


def _assemble(
    parts: Mapping[str, Any],
    heads: int,
    family: Family,
    settings: Settings,
    scale_for: Callable[[int], float],
) -> MLAWeights:
    scale, latent_scale = scale_for(parts["q_up"].weight.shape[0] // heads), 1.0
    if family.scales_by_rank:
        hidden = parts["kv_down"].weight.shape[-1]
        scale *= math.sqrt(hidden / parts["q_up"].weight.shape[-1])
        latent_scale = math.sqrt(hidden / parts["kv_up"].weight.shape[-1])
    return MLAWeights(
        heads=heads,
        scale=scale,
        pairing=settings.pairing(family),
        latent_scale=latent_scale,
        position_scaling=settings.position_scaling(family),
        top_k=settings.top_k(family),
        **parts,
    )
