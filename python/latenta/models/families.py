"""The supported families of models, and what sets each MLA family apart."""

from typing import Any, NamedTuple

from latenta._core.errors import UnsupportedError
from latenta._core.types import Pairing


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
ALIASES = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3", "sarvam_mla": "deepseek_v3"}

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


def is_known(attention: object) -> bool:
    return (type(attention).__module__, type(attention).__name__) in _BY_CLASS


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


class Traits(NamedTuple):
    """What one layer is, beyond its tensors; most of it as `MLAWeights` has it."""

    heads: int
    pairing: Pairing
    scale: float = 1.0
    latent_scale: float = 1.0
    position_scaling: tuple[float, int] | None = None
    top_k: int | None = None
    indexer_pairing: Pairing | None = None  # None in a layer without an indexer
    q_eps: float = 1e-6
    kv_eps: float = 1e-6
    indexer_eps: float = 1e-6
