"""Puts a layer's weights together from tensors under a checkpoint's names."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta._core.provided import provide
from latenta.models.checkpoint_forms import Stored, projection_of, refuse_foreign_forms
from latenta.models.families import Traits
from latenta.models.settings import Settings
from latenta.weights.indexer import IndexerWeights, LayerNorm
from latenta.weights.mla import MLAWeights, RMSNorm
from latenta.weights.projections import Projection

_KEYS = {"kv_down": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "kv_up": "kv_b_proj"}
_QUERY_RANK = {"q_down": "q_a_proj", "q_norm": "q_a_layernorm", "q_up": "q_b_proj"}
INDEXER = {"q": "indexer.wq_b", "k": "indexer.wk", "head_weights": "indexer.weights_proj"}

# What changes nothing here: old checkpoints' angles, and scales for some engine's 8-bit cache.
_IDLE = re.compile(
    r"rotary_emb\.inv_freq"
    r"|(\w+\.)*(q|k|v|kv|prob|kv_cache)_(scale|zero_point|offset)"
    r"|(\w+\.)*fa_[qkv]\.(scale|offset)"
)


def names_of(has_query_rank: bool) -> dict[str, str]:
    """By each field of `MLAWeights`."""
    return {**(_QUERY_RANK if has_query_rank else {"q_up": "q_proj"}), **_KEYS, "out": "o_proj"}


def assemble(op: str, tensors: Mapping[str, Tensor], traits: Traits) -> MLAWeights:
    return _weights(_parts(op, dict(tensors), traits, ""), traits)


def _parts(op: str, left: dict[str, Tensor], traits: Traits, prefix: str) -> dict[str, Any]:
    """Removes from `left` the tensors that it uses."""
    parts: dict[str, Any] = {}
    for field, name in names_of("q_a_proj.weight" in left).items():
        stored = Stored(op, left, name, prefix)
        if field.endswith("norm"):
            eps = traits.q_eps if field == "q_norm" else traits.kv_eps
            parts[field] = RMSNorm(stored.need("weight"), stored.take("bias"), eps)
        else:
            parts[field] = projection_of(stored, field == "kv_up")
    if traits.indexer_pairing is not None:
        norm = Stored(op, left, "indexer.k_norm", prefix)
        parts["indexer"] = IndexerWeights(
            k_norm=LayerNorm(norm.need("weight"), norm.need("bias"), traits.indexer_eps),
            pairing=traits.indexer_pairing,
            **{x: projection_of(Stored(op, left, n, prefix), False) for x, n in INDEXER.items()},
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
        **parts,
    )


@provide
def weights_of_tensors(
    op: str, tensors: Mapping[str, Tensor], config: Any, prefix: str, layer: int | None
) -> MLAWeights:
    settings = Settings(op, config)
    if prefix and not prefix.endswith("."):
        prefix += "."
    if layer is None and (numbers := re.findall(r"layers\.(\d+)\.", prefix)):
        layer = int(numbers[-1])
    names = [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    left = {name: tensors[prefix + name] for name in names if not _IDLE.fullmatch(name)}
    refuse_foreign_forms(op, left, prefix)
    settings.check_quantisation({tensor.dtype for tensor in left.values()})
    has_indexer = settings.has_indexer(layer, any(name.startswith("indexer.") for name in left))
    if settings.family.shares_indices and not has_indexer:  # The stock model passes over them too.
        left = {name: tensor for name, tensor in left.items() if not name.startswith("indexer.")}

    traits = settings.traits(has_indexer)
    parts = _parts(op, left, traits, prefix)
    if left:
        raise UnsupportedError(
            f"{op}: tensors has '{prefix}{next(iter(left))}', which is not supported: "
            "it is no part of this family's MLA layer, in a known form"
        )
    _check_biases(op, parts, settings.attention_bias, prefix)
    settings.check_widths(_widths_of(parts, traits.heads))
    q_up, kv_down, kv_up = (parts[x].weight.shape for x in ("q_up", "kv_down", "kv_up"))
    traits = settings.scaled(traits, q_up[0] // traits.heads, kv_down[-1], q_up[-1], kv_up[-1])
    return _weights(parts, traits)


def _check_biases(op: str, parts: Mapping[str, Any], expected: bool | None, prefix: str) -> None:
    """Under `attention_bias`, three of transformers' projections have a bias; otherwise none."""
    if expected is None:
        return
    named = {name: parts[field] for field, name in names_of("q_down" in parts).items()}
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
