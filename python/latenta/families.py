"""The supported families of models, and what sets each MLA family apart."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

Pairing = Literal["halves", "adjacent", "adjacent_to_halves", "none"]


class UnsupportedError(ValueError):
    """A model or an option that latenta cannot compute."""


class Family(NamedTuple):
    attention: str  # The class in transformers
    pairing: Pairing | None  # None: `rope_interleave` decides
    scales_by_rank: bool = False  # Query and latent grow by sqrt(hidden / rank)
    scales_by_position: bool = False  # Queries grow past the original context length
    indexer_pairing: Pairing | None = None  # Of a sparse family
    shares_indices: bool = False  # Some layers have no indexer, and attention returns indices too


FAMILIES = {
    "axk1": Family("AXK1Attention", None),
    "deepseek_v2": Family("DeepseekV2Attention", "adjacent"),
    "deepseek_v3": Family("DeepseekV3Attention", None),
    "deepseek_v32": Family("DeepseekV32Attention", "adjacent_to_halves", indexer_pairing="halves"),
    "glm4_moe_lite": Family("Glm4MoeLiteAttention", None),
    "glm_moe_dsa": Family(
        "GlmMoeDsaAttention",
        "adjacent_to_halves",
        indexer_pairing="adjacent_to_halves",
        shares_indices=True,
    ),
    "longcat_flash": Family("LongcatFlashMLA", "adjacent_to_halves", scales_by_rank=True),
    "minicpm3": Family("MiniCPM3Attention", "halves"),
    "mistral4": Family("Mistral4Attention", None, scales_by_position=True),
    "youtu": Family("YoutuAttention", None),
}

# Models whose text layers are those of another family.
ALIASES = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3"}

SUPPORTED = ", ".join(sorted([*FAMILIES, *ALIASES]))

# transformers' classes for text and for vision attention.
QWEN_VL = {
    "qwen2_vl": ("Qwen2VLAttention", "VisionAttention"),
    "qwen2_5_vl": ("Qwen2_5_VLAttention", "Qwen2_5_VLVisionAttention"),
    "qwen3_vl": ("Qwen3VLTextAttention", "Qwen3VLVisionAttention"),
    "qwen3_vl_moe": ("Qwen3VLMoeTextAttention", "Qwen3VLMoeVisionAttention"),
}

_BY_CLASS = {
    (f"transformers.models.{name}.modeling_{name}", family.attention): family
    for name, family in FAMILIES.items()
}


def family_of_module(op: str, attention: object) -> Family:
    """Only transformers' own classes count: a subclass or remote code may compute anything."""
    kind = type(attention)
    family = _BY_CLASS.get((kind.__module__, kind.__name__))
    if family is None:
        raise UnsupportedError(
            f"{op}: the attention class {kind.__module__}.{kind.__name__} is not supported; "
            f"latenta knows transformers' own classes for {SUPPORTED}"
        )
    return family


def family_named(op: str, model_type: Any) -> Family:
    family = FAMILIES.get(ALIASES.get(model_type, model_type))
    if family is None:
        raise UnsupportedError(
            f"{op}: config's model_type {model_type!r} is not supported; latenta knows {SUPPORTED}"
        )
    return family


class Settings:
    """Reads a transformers configuration, or the contents of a config.json, alike."""

    def __init__(self, config: Any) -> None:
        self.get: Callable[[str, Any], Any] = (
            config.get
            if isinstance(config, Mapping)
            else lambda name, default: getattr(config, name, default)
        )

    @property
    def rope(self) -> Mapping[str, Any]:
        return self.get("rope_parameters", None) or self.get("rope_scaling", None) or {}

    def pairing(self, family: Family) -> Pairing:
        if family.pairing is not None:
            return family.pairing
        return "adjacent_to_halves" if self.get("rope_interleave", True) else "halves"

    def position_scaling(self, family: Family) -> tuple[float, int] | None:
        if not family.scales_by_position:
            return None
        try:
            return self.rope["llama_4_scaling_beta"], self.rope["original_max_position_embeddings"]
        except KeyError as missing:
            raise ValueError(f"MLAWeights: config's rope_parameters must have {missing}") from None

    def top_k(self, family: Family) -> int | None:
        if family.indexer_pairing is None:
            return None
        if not isinstance(top_k := self.get("index_topk", None), int):
            raise ValueError(f"MLAWeights: config's index_topk must be a count, got {top_k!r}")
        return top_k

    def softmax_scale(self, key_width: int) -> float:
        """key_width ** -0.5, times the square of YaRN's correction."""
        rope = self.rope
        scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        strength = rope.get("mscale_all_dim") if scaled else None
        if not strength or rope["factor"] <= 1:
            return 1 / math.sqrt(key_width)
        return float((0.1 * strength * math.log(rope["factor"]) + 1) ** 2 / math.sqrt(key_width))
