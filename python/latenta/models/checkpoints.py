"""Puts a layer's weights together from tensors under a checkpoint's names."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta._core.staleness import derived
from latenta.models.checkpoint_forms import Stored, projection_of, refuse_foreign_forms
from latenta.models.families import Traits, home_of
from latenta.models.settings import Settings
from latenta.models.traits import empty_module, traits_of
from latenta.weights.indexer import HeadScaling, IndexerWeights, KeyPooling, LayerNorm
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import Projection

_KEYS = {"kv_down": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "kv_up": "kv_b_proj"}
_QUERY_RANK = {"q_down": "q_a_proj", "q_norm": "q_a_layernorm", "q_up": "q_b_proj"}
INDEXER = {"q": "indexer.wq_b", "k": "indexer.wk", "head_weights": "indexer.weights_proj"}

# What changes nothing here: old checkpoints' angles, and scales for some engine's 8-bit cache.
IDLE = re.compile(
    r"(\w+\.)*rotary_emb\.inv_freq"
    r"|(\w+\.)*(q|k|v|kv|prob|kv_cache)_(scale|zero_point|offset)"
    r"|(\w+\.)*fa_[qkv]\.(scale|offset)"
)


def names_of(has_query_rank: bool, traits: Traits) -> dict[str, str]:
    """The modules of a layer, by each field of `MLAWeights`."""
    features = traits.features
    names = dict(_QUERY_RANK) if has_query_rank else {"q_up": "q_proj"}
    names |= {"kv_up": _KEYS["kv_up"]} if traits.shared_widths else _KEYS
    more = {"q_up": features.gated_queries, "gate": features.gate, "rope_norm": features.rope_norm}
    more |= {"head_scaling": features.head_scaling, "out": "o_proj"}
    return names | {field: name for field, name in more.items() if name is not None}


def indexer_names_of(traits: Traits) -> dict[str, str]:
    """Likewise, of `IndexerWeights`."""
    if traits.indexer_pairing is None:
        return {}
    features = traits.features
    more = {"input_norm": features.index_input_norm, "head_scaling": features.head_scaling}
    more["k_norm"] = "k_norm"
    return INDEXER | {field: f"indexer.{name}" for field, name in more.items() if name is not None}


def pooling_names_of(traits: Traits) -> tuple[str, ...]:
    """Of the gates and the position bias, which are no modules."""
    start = traits.indexer_pairing and traits.features.index_pooling
    return (f"indexer.{start}_gate", f"indexer.{start}_ape") if start else ()


def assemble(op: str, tensors: Mapping[str, Tensor], traits: Traits) -> MLAWeights:
    return _weights(_parts(op, dict(tensors), traits, ""), traits)


def _part(stored: Stored, field: str, traits: Traits) -> Any:
    if field == "head_scaling":
        return HeadScaling(stored.need("scale"), stored.need("bias"))
    if field in ("k_norm", "input_norm"):
        eps = traits.indexer_eps if field == "k_norm" else traits.input_eps
        return LayerNorm(stored.need("weight"), stored.need("bias"), eps)
    if field.endswith("norm"):
        eps = getattr(traits, field.replace("norm", "eps"))
        return RMSNorm(stored.need("weight"), stored.take("bias"), eps)
    return projection_of(stored, field == "kv_up")


def _parts(op: str, left: dict[str, Tensor], traits: Traits, prefix: str) -> dict[str, Any]:
    """Removes from `left` the tensors that it uses."""

    def modules(names: Mapping[str, str]) -> dict[str, Any]:
        return {x: _part(Stored(op, left, name, prefix), x, traits) for x, name in names.items()}

    def tensor(name: str) -> Tensor:
        if name not in left:
            raise ValueError(f"{op}: tensors must have '{prefix}{name}', which is missing")
        return left.pop(name).detach()

    has_query_rank = any(name.partition(".")[0] in _QUERY_RANK.values() for name in left)
    features, parts = traits.features, modules(names_of(has_query_rank, traits))
    if features.sink is not None:
        parts["sink"] = derived(Tensor.float, tensor(features.sink))
    if traits.shared_widths is not None:
        (latent, rope), like = traits.shared_widths, parts["head_scaling"].slope
        like = next((x.weight for x in parts.values() if isinstance(x, Projection)), like)
        parts["kv_down"] = Projection(like.new_empty(latent + rope, 0))
        parts["kv_norm"] = RMSNorm(like.new_ones(latent))
    if traits.indexer_pairing is not None:
        indexer = modules(indexer_names_of(traits))
        if pooling := [tensor(name) for name in pooling_names_of(traits)]:
            indexer["pooling"] = KeyPooling(Projection(pooling[0]), pooling[1])
        parts["indexer"] = IndexerWeights(
            pairing=traits.indexer_pairing, turns_last=features.index_turns_last, **indexer
        )
    return parts


def _weights(parts: Mapping[str, Any], traits: Traits) -> MLAWeights:
    return MLAWeights(
        heads=traits.heads,
        scale=traits.scale,
        pairing=traits.pairing,
        latent_scale=traits.latent_scale,
        position_scaling=traits.position_scaling,
        top_k=traits.top_k,
        window=traits.window,
        gated_queries=traits.features.gated_queries is not None,
        shares_latents=traits.shared_widths is not None,
        **parts,
    )


def weights_of_tensors(
    op: str, tensors: Mapping[str, Tensor], config: Any, prefix: str, layer: int | None
) -> MLAWeights:
    settings = Settings(op, config)
    if prefix and not prefix.endswith("."):
        prefix += "."
    if layer is None and (numbers := re.findall(r"layers\.(\d+)\.", prefix)):
        layer = int(numbers[-1])
    left = _tensors_of_layer(op, tensors, prefix, settings)
    refuse_foreign_forms(op, left, prefix)
    settings.check_quantisation({tensor.dtype for tensor in left.values()})
    # Beyond V3.2's layer, transformers' own class says what a configuration means.
    module = None if settings.family.is_plain else empty_module(op, settings, layer)
    if module is None:
        has_tensors = any(name.startswith("indexer.") for name in left)
        traits = settings.traits(settings.has_indexer(layer, has_tensors))
    else:
        traits = traits_of(op, module)
    if settings.family.shares_indices and traits.indexer_pairing is None:
        # The stock model passes over them too.
        left = {name: tensor for name, tensor in left.items() if not name.startswith("indexer.")}
    if module is not None:
        _check_shapes(op, left, module.state_dict(), prefix)

    parts = _parts(op, left, traits, prefix)
    if left:
        raise UnsupportedError(
            f"{op}: tensors has '{prefix}{next(iter(left))}', which is not supported: "
            "it is no part of this family's MLA layer, in a known form"
        )
    _check_biases(op, parts, traits, settings.attention_bias, prefix)
    if module is not None:
        return _weights(parts, traits)
    settings.check_widths(_widths_of(parts, traits.heads))
    q_up, kv_down, kv_up = (parts[x].weight.shape for x in ("q_up", "kv_down", "kv_up"))
    traits = settings.scaled(traits, q_up[0] // traits.heads, kv_down[-1], q_up[-1], kv_up[-1])
    return _weights(parts, traits)


def _tensors_of_layer(
    op: str, tensors: Mapping[str, Tensor], prefix: str, settings: Settings
) -> dict[str, Tensor]:
    """Those under `prefix`, by their names in transformers' attention module."""
    names = [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    if not names:
        raise ValueError(f"{op}: tensors has no name that starts with prefix, {prefix!r}")
    renamings = [] if settings.family.is_plain else _renamings(settings.config.model_type)
    found: dict[str, Tensor] = {}
    for name in names:
        key = f".self_attn.{name}"  # The patterns expect a module's name before its own.
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        if (key := key.removeprefix(".self_attn.")) in found:
            raise ValueError(f"{op}: tensors has '{prefix}{key}' under two names")
        if not IDLE.fullmatch(key):
            found[key] = tensors[prefix + name]
    return found


def _renamings(model_type: str) -> list[Any]:
    """Some families' files have other names than their modules. transformers has the list."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    mappings = map(get_checkpoint_conversion_mapping, (home_of(model_type), model_type))
    return [x for mapping in mappings for x in mapping or () if isinstance(x, WeightRenaming)]


def _check_shapes(
    op: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], prefix: str
) -> None:
    for name in sorted(found.keys() & expected.keys()):
        if found[name].shape != expected[name].shape:
            raise ValueError(
                f"{op}: '{prefix}{name}' must have shape {list(expected[name].shape)}, as config "
                f"has it, got {list(found[name].shape)}"
            )


def _check_biases(
    op: str, parts: Mapping[str, Any], traits: Traits, expected: bool | None, prefix: str
) -> None:
    """Under `attention_bias`, three of transformers' projections have a bias; otherwise none."""
    if expected is None:
        return
    named = {name: parts[field] for field, name in names_of("q_down" in parts, traits).items()}
    if "indexer" in parts:
        named |= {name: getattr(parts["indexer"], field) for field, name in INDEXER.items()}
    for name, part in named.items():
        wanted = expected and name in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")
        if wanted and part.bias is None and getattr(part, "int_bias", None) is None:
            raise ValueError(
                f"{op}: tensors must have '{prefix}{name}.bias', as config's attention_bias is true"
            )
        # Quantisers that smooth activations add biases of their own, to norms and 8-bit weights.
        if (
            not wanted
            and isinstance(part, Projection)
            and part.bias is not None
            and part.bias.any()
        ):
            raise ValueError(
                f"{op}: tensors has '{prefix}{name}.bias', which transformers would pass over, "
                f"as config's attention_bias is {str(expected).lower()}"
            )


def _widths_of(parts: Mapping[str, Any], heads: int) -> dict[str, int | None]:
    """By the settings that state them."""
    rows = {field: len(part.weight) for field, part in parts.items() if field != "indexer"}
    rope = rows["kv_down"] - rows["kv_norm"]
    widths = {
        "hidden_size": rows["out"],
        "q_lora_rank": rows.get("q_down"),
        "kv_lora_rank": rows["kv_norm"],
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": rows["q_up"] // heads - rope,
        "v_head_dim": parts["out"].weight.shape[-1] // heads,
    }
    if (indexer := parts.get("indexer")) is not None:
        widths |= {"index_n_heads": indexer.heads, "index_head_dim": indexer.width}
    return widths
