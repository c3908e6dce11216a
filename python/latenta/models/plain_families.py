"""The Llama-style models: grouped-query attention with plain RoPE, and a gated MLP or experts."""

from typing import NamedTuple

from latenta.models.mrope_families import Attention, home_of_family


class PlainFamily(NamedTuple):
    prefix: str  # Of its classes' names
    attention: Attention
    # What its decoder layer's norms add to their weights. None if that layer is not Llama's.
    norm_offset: float | None = 0.0


def _family(prefix: str, norm_offset: float | None = 0.0, **form: object) -> PlainFamily:
    return PlainFamily(prefix, Attention(f"{prefix}Attention", **form), norm_offset)  # type: ignore[arg-type]


_NORMS = "q_norm", "k_norm"

PLAIN_FAMILIES = {
    "gemma": _family("Gemma", 1.0),
    "granite": _family("Granite", None),
    "llama": _family("Llama"),
    "ministral": _family("Ministral"),
    "mistral": _family("Mistral", window_in_config=True),
    "mixtral": _family("Mixtral", None, window_in_config=True),
    "qwen2": _family("Qwen2"),
    "qwen2_moe": _family("Qwen2Moe", None),
    "qwen3": _family("Qwen3", norms=_NORMS),
    "qwen3_moe": _family("Qwen3Moe", None, norms=_NORMS),
}

# These are by a class's module and name.
PLAIN_ATTENTION = {
    (home_of_family(name), own.attention.name): own.attention
    for name, own in PLAIN_FAMILIES.items()
}
PLAIN_LAYERS = {
    (home_of_family(name), f"{own.prefix}DecoderLayer"): own
    for name, own in PLAIN_FAMILIES.items()
    if own.norm_offset is not None
}
PLAIN_DECODERS = {(home_of_family(name), f"{x.prefix}Model") for name, x in PLAIN_FAMILIES.items()}
