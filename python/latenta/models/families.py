"""The supported families of MLA models, and what sets each apart."""

from typing import Any, NamedTuple

from latenta._core.errors import UnsupportedError
from latenta._core.types import Pairing
from latenta.models.releases import OLDEST


class Features(NamedTuple):
    """What a layer may have beyond DeepSeek-V3.2's. A string names its module or tensor."""

    gate: str | None = None
    gated_queries: str | None = None  # In the place of q_b_proj
    sink: str | None = None
    rope_norm: str | None = None
    head_scaling: str | None = None  # By position; an indexer has its own under the same name
    index_input_norm: str | None = None
    index_pooling: str | None = None  # What the names of its gates and its bias start with
    index_turns_last: bool = False


class Family(NamedTuple):
    attention: str  # The class in transformers
    pairing: Pairing | None  # None: `rope_interleave` decides
    # The module's attributes by which query and latent grow: each is sqrt(hidden / rank).
    rank_scales: tuple[str, str] | None = None
    scales_inner: bool = False  # The first of those comes before q_b_proj, and not after it
    scales_by_position: bool = False  # Queries grow past the original context length
    indexer_pairing: Pairing | None = None  # Of a sparse family
    shares_indices: bool = False  # Some layers have no indexer, and attention returns indices too
    shares_latents: bool = False  # Some layers read the cache of an earlier one
    slides: bool = False  # Some layers have a window in the place of an indexer
    is_hybrid: bool = False  # Some layers are linear attention, and stay as they are
    has_axes: bool = False  # Its angles are those of M-RoPE
    features: Features = Features()
    oldest: tuple[int, int] = OLDEST  # Of transformers; earlier ones rotate or cache in another way

    @property
    def differs_by_layer(self) -> bool:
        return self.shares_indices or self.slides

    @property
    def is_plain(self) -> bool:
        """Whether its layers are V3's or V3.2's."""
        return self.features == Features() and not self.is_hybrid

    @property
    def fits_pages(self) -> bool:
        """Whether all that its layers keep fits the rows of transformers' continuous batching."""
        return not (self.is_hybrid or self.slides or self.shares_latents or self.has_axes)


_HY_V4 = Family(
    "HYV4Attention",
    "adjacent_to_halves",
    indexer_pairing="adjacent_to_halves",
    shares_indices=True,
    features=Features(gate="gate_proj", sink="sinks", index_turns_last=True),
    oldest=(5, 26),
)

FAMILIES = {
    "axk1": Family("AXK1Attention", None),
    "axk2": Family(
        "AXK2Attention",
        "adjacent_to_halves",
        indexer_pairing="halves",
        features=Features(gated_queries="q_gate_proj"),
    ),
    "bailing_hybrid": Family(
        "BailingHybridAttention",
        "adjacent_to_halves",
        is_hybrid=True,
        features=Features(gate="g_proj"),
    ),
    "deepseek_v2": Family("DeepseekV2Attention", "adjacent"),
    "deepseek_v3": Family("DeepseekV3Attention", None),
    "deepseek_v32": Family("DeepseekV32Attention", "adjacent_to_halves", indexer_pairing="halves"),
    "dots3_note": Family(
        "Dots3NoteTextAttention",
        "adjacent_to_halves",
        rank_scales=("q_lora_scale", "kv_lora_scale"),
        scales_inner=True,
        indexer_pairing="adjacent_to_halves",
        slides=True,
        features=Features(gate="g_proj", rope_norm="k_rope_only_layernorm"),
    ),
    "glm4_moe_lite": Family("Glm4MoeLiteAttention", None),
    "glm5_next": Family(
        "Glm5NextTextAttention",
        "none",
        indexer_pairing="halves",  # Of no channels
        shares_indices=True,
        is_hybrid=True,
        features=Features(index_pooling="index_kpool_compress"),
        oldest=(5, 26),
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaAttention",
        "adjacent_to_halves",
        indexer_pairing="adjacent_to_halves",
        shares_indices=True,
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl": _HY_V4._replace(attention="HYV4VLAttention", has_axes=True),
    "kimi_linear": Family("KimiLinearAttention", "none", is_hybrid=True),
    "longcat_flash": Family(
        "LongcatFlashMLA",
        "adjacent_to_halves",
        rank_scales=("mla_scale_q_lora", "mla_scale_kv_lora"),
    ),
    "minicpm3": Family("MiniCPM3Attention", "halves"),
    "mistral4": Family("Mistral4Attention", None, scales_by_position=True),
    "mistral_large4": Family(
        "MistralLarge4TextAttention",
        "adjacent_to_halves",
        indexer_pairing="adjacent_to_halves",
        shares_indices=True,
        shares_latents=True,
        features=Features(head_scaling="softmax_scaling", index_input_norm="q_input_norm"),
    ),
    "youtu": Family("YoutuAttention", None),
}

# Models whose text layers are those of another family.
ALIASES = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3", "sarvam_mla": "deepseek_v3"}

SUPPORTED = ", ".join(sorted([*FAMILIES, *ALIASES]))

_BY_CLASS = {
    (f"transformers.models.{name}.modeling_{name}", family.attention): family
    for name, family in FAMILIES.items()
}


def is_mla(module: object) -> bool:
    """Of any class. A layer that shares latents has None by this name."""
    return hasattr(module, "kv_a_proj_with_mqa")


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


def home_of(model_type: Any) -> str:
    """The folder in transformers that has its text layers."""
    return ALIASES.get(model_type, str(model_type).removesuffix("_text"))


def family_named(op: str, model_type: Any) -> Family:
    family = FAMILIES.get(home_of(model_type))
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
    features: Features = Features()
    window: int | None = None
    shared_widths: tuple[int, int] | None = None  # C and R, of a layer that shares latents
    rope_eps: float = 1e-6
    input_eps: float = 1e-6
