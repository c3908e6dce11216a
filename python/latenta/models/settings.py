"""A configuration as transformers reads it, and what it says about one layer."""

import math
import warnings
from collections.abc import Collection, Mapping
from copy import deepcopy
from importlib.util import find_spec
from os import PathLike
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta._core.types import Pairing
from latenta.models.families import ALIASES, Family, Traits, family_named
from latenta.weights.projections import WEIGHT_BLOCK

# A mapping without all of these is no config.json, but a few settings that someone wrote down.
_IN_EVERY_FILE = {"hidden_size", "kv_lora_rank", "num_hidden_layers"}
_SHARING = {"indexer_types", "index_topk_pattern", "index_topk_freq"}


def is_transformers_config(config: Any) -> bool:
    """Remote code's classes are not: they may keep any spelling."""
    return any(x.__module__.startswith("transformers.models.") for x in type(config).__mro__)


def _as_mapping(config: Any) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if hasattr(config, "to_dict"):
        return dict(config.to_dict())
    return {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}


def _text_settings(op: str, config: Any) -> dict[str, Any]:
    if isinstance(config, str | PathLike | Tensor):
        raise TypeError(
            f"{op}: config must be a transformers configuration or the contents of a config.json, "
            f"got a {type(config).__name__}"
        )
    whole = _as_mapping(config)
    text = {"model_type": whole.get("model_type")} | _as_mapping(whole.get("text_config") or whole)
    if text["model_type"] != "deepseek_v4":
        family_named(op, text["model_type"])
    return deepcopy(text)


def text_config(op: str, config: Any) -> Any:
    """The decoder's settings in transformers' own class, which knows each spelling and default."""
    if is_transformers_config(config):
        return config.get_text_config()
    from transformers import CONFIG_MAPPING

    stated = _text_settings(op, config)
    name = stated.pop("model_type")
    if name not in CONFIG_MAPPING or name == "kimi_k25":
        name = ALIASES.get(name, name)
    # Some classes ask that the heads divide the hidden size.
    stated.setdefault("hidden_size", stated.get("num_attention_heads", 1))
    try:
        return CONFIG_MAPPING[name](**stated)
    except Exception as error:  # Its validators raise errors of several kinds.
        raise ValueError(f"{op}: config is not a valid one for {name}: {error}") from error


def _without_transformers(stated: dict[str, Any]) -> SimpleNamespace:
    """Only the spellings that `Settings` depends on."""
    rope = dict(stated.get("rope_scaling") or stated.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    if length := stated.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = length
    return SimpleNamespace(**stated | {"rope_parameters": rope})


def pairing_of(family: Family, config: Any) -> Pairing:
    if family.pairing is not None:
        return family.pairing
    return "adjacent_to_halves" if getattr(config, "rope_interleave", True) else "halves"


def position_scaling_of(family: Family, config: Any) -> tuple[float, int] | None:
    if family.features.head_scaling is not None:
        return 1.0, 1
    if not family.scales_by_position:
        return None
    try:
        rope = config.rope_parameters
        return rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    except KeyError as missing:
        raise ValueError(f"MLAWeights: config's rope_parameters must have {missing}") from None


def check_blocks(op: str, size: Any) -> None:
    """Small matrices have the same grid of scales under other sizes, so shapes cannot tell."""
    if size is not None and list(size) != [WEIGHT_BLOCK] * 2:
        raise UnsupportedError(
            f"{op}: fp8 blocks of {list(size)} are not supported, only 128 x 128"
        )


class Settings:
    """Of a transformers configuration, or of the contents of a config.json."""

    def __init__(self, op: str, config: Any) -> None:
        stated = _text_settings(op, config)
        self.op, self.family = op, family_named(op, stated["model_type"])
        self.stated = stated.keys()
        self.is_whole = is_transformers_config(config) or self.stated >= _IN_EVERY_FILE
        self.heads = self._count("num_attention_heads", stated.get("num_attention_heads"))
        self.quantisation: dict[str, Any] = {"quantize": stated.get("quantize")}
        for level in (stated, _as_mapping(config)):
            self.quantisation |= _as_mapping(level.get("quantization_config"))

        for name in ("sliding_window", "attention_chunk_size", "per_layer_config"):
            if stated.get(name) and not (self.family.slides and name != "attention_chunk_size"):
                raise UnsupportedError(
                    f"{op}: config's {name} is not supported, got {stated[name]}"
                )
        if stated.get("is_causal") is False or _as_mapping(config).get("is_causal") is False:
            raise UnsupportedError(f"{op}: config's is_causal=False is not supported")
        if find_spec("transformers") is None:
            self.config: Any = _without_transformers(stated)
        else:
            self.config = deepcopy(text_config(op, config))
            self.config.standardize_rope_params()  # Building a model does so once more.

    def _count(self, name: str, value: Any) -> int:
        if not isinstance(value, int) or value < 1:
            raise ValueError(
                f"{self.op}: config's {name} must be at least 1, as an integer, got {value!r}"
            )
        return value

    @property
    def attention_bias(self) -> bool | None:
        """None leaves it to the tensors."""
        if not self.is_whole and "attention_bias" not in self.stated:
            return None
        return bool(getattr(self.config, "attention_bias", False))

    def has_indexer(self, layer: int | None, has_tensors: bool) -> bool:
        if not self.family.shares_indices:
            return self.family.indexer_pairing is not None
        if not self.stated & _SHARING:
            return self.is_whole or has_tensors
        kinds = getattr(self.config, "indexer_types", None) or []
        if kinds and "shared" not in kinds:
            return True
        if layer is not None and layer < len(kinds):
            return bool(kinds[layer] != "shared")
        if layer is None:
            warnings.warn(
                f"{self.op}: config's indexer_types lets some layers share an indexer, and prefix "
                "does not say which layer this is, so its tensors decide; give layer= to be sure",
                stacklevel=4,
            )
        return has_tensors

    def traits(self, has_indexer: bool) -> Traits:
        """Without the scales, which `scaled` adds."""
        family, top_k = self.family, None
        if family.indexer_pairing is not None:
            top_k = self._count("index_topk", getattr(self.config, "index_topk", None))
        return Traits(
            heads=self.heads,
            pairing=pairing_of(family, self.config),
            position_scaling=position_scaling_of(family, self.config),
            top_k=top_k,
            indexer_pairing=family.indexer_pairing if has_indexer else None,
        )

    def scaled(self, traits: Traits, key: int, hidden: int, query_rank: int, latent: int) -> Traits:
        """The softmax scale is key ** -0.5, times the square of YaRN's correction."""
        rope, scale = self.config.rope_parameters, 1 / math.sqrt(max(key, 1))
        strength = rope.get("mscale_all_dim") if rope["rope_type"] != "default" else None
        if strength and rope["factor"] > 1:
            scale *= (0.1 * strength * math.log(rope["factor"]) + 1) ** 2
        if self.family.rank_scales is None:
            return traits._replace(scale=scale)
        return traits._replace(
            scale=scale * math.sqrt(hidden / query_rank), latent_scale=math.sqrt(hidden / latent)
        )

    def check_widths(self, found: Mapping[str, int | None]) -> None:
        for name, width in found.items():
            if name in self.stated and (stated := getattr(self.config, name)) != width:
                raise ValueError(
                    f"{self.op}: config's {name} must be {width}, as the tensors have it with "
                    f"num_attention_heads={self.heads}, got {stated}"
                )

    def check_quantisation(self, dtypes: Collection[torch.dtype]) -> None:
        """What the tensors' names cannot show. A layer that was left plain is not concerned."""
        stated = self.quantisation
        groups = [
            stated,
            *(x for x in (stated.get("config_groups") or {}).values() if "weights" in x),
        ]
        if torch.float8_e4m3fn in dtypes:
            check_blocks(self.op, stated.get("weight_block_size"))
            for group in groups:
                check_blocks(self.op, (group.get("weights") or {}).get("block_structure"))
        if stated.get("transform_config"):
            raise UnsupportedError(f"{self.op}: config's transform_config is not supported")
        if torch.int8 in dtypes and any(map(_is_w8a16, groups)):
            raise UnsupportedError(
                f"{self.op}: W8A16 (int8 weights, and no input_activations in config's "
                "quantization_config) is not supported: latenta would round activations to int8"
            )


def _is_w8a16(group: Mapping[str, Any]) -> bool:
    if any(isinstance(value, str) and value.lower() == "w8a16" for value in group.values()):
        return True
    weights = group.get("weights") or {}
    is_int8 = (weights.get("type", "int"), weights.get("num_bits", 8)) == ("int", 8)
    describes_a_scheme = bool(weights) or "input_activations" in group
    return describes_a_scheme and is_int8 and not group.get("input_activations")
