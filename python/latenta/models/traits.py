"""The numbers and settings of a transformers attention module."""

from importlib import import_module
from typing import Any

import torch

from latenta._core.errors import UnsupportedError
from latenta.models.families import Traits, family_of_module, home_of
from latenta.models.releases import require_release
from latenta.models.settings import Settings, pairing_of, position_scaling_of


def _top_k(op: str, source: Any, pools: bool) -> int:
    """`source` is an indexer, or the configuration of a layer that has none."""
    top_k: int = source.index_topk
    if not pools:
        return top_k
    if not source.index_kpool_always_select_tail:
        raise UnsupportedError(f"{op}: index_kpool_always_select_tail=False is not supported")
    rate: int = source.index_kpool
    return (top_k // rate + 1) * rate - 1


def traits_of(op: str, attention: Any) -> Traits:
    """From wherever the stock `forward` reads each number: the module, or its configuration."""
    family, config, modules = family_of_module(op, attention), attention.config, attention._modules
    require_release(op, family.oldest, type(attention).__name__)
    features, indexer, top_k = family.features, modules.get("indexer"), None
    if indexer is not None or family.shares_indices:
        top_k = _top_k(op, config if indexer is None else indexer, bool(features.index_pooling))
    index_modules = {} if indexer is None else indexer._modules
    query_scale, latent_scale = 1.0, 1.0
    if family.rank_scales is not None:
        query_scale, latent_scale = (getattr(attention, name) for name in family.rank_scales)
    shares = family.shares_latents and attention.is_kv_shared_layer
    return Traits(
        heads=attention.num_heads,
        pairing=pairing_of(family, config),
        scale=attention.scaling * query_scale,
        latent_scale=latent_scale,
        position_scaling=position_scaling_of(family, config),
        top_k=top_k,
        indexer_pairing=None if indexer is None else family.indexer_pairing,
        q_eps=getattr(modules.get("q_a_layernorm"), "variance_epsilon", 0.0),
        kv_eps=getattr(modules.get("kv_a_layernorm"), "variance_epsilon", 0.0),
        indexer_eps=getattr(index_modules.get("k_norm"), "eps", 0.0),
        features=features,
        window=attention.sliding_window if family.slides else None,
        shared_widths=(attention.kv_lora_rank, attention.qk_rope_head_dim) if shares else None,
        rope_eps=getattr(modules.get(features.rope_norm), "variance_epsilon", 0.0),
        input_eps=getattr(index_modules.get(features.index_input_norm), "eps", 0.0),
    )


def modelling_of(config: Any) -> dict[str, Any]:
    """What transformers' file for these text layers defines."""
    name = home_of(config.model_type)
    return vars(import_module(f"transformers.models.{name}.modeling_{name}"))


def require_layer(op: str, config: Any, layer: int | None) -> int:
    if layer is None or layer not in range(config.num_hidden_layers):
        raise ValueError(
            f"{op}: layer must be the number of one of {config.model_type}'s layers, got {layer}"
        )
    return layer


def empty_module(op: str, settings: Settings, layer: int | None) -> Any:
    """That layer's attention module, without values."""
    family, config = settings.family, settings.config
    layer = require_layer(op, config, layer) if family.differs_by_layer else 0
    with torch.device("meta"):
        return modelling_of(config)[family.attention](config, layer)
