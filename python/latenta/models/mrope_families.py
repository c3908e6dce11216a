"""The models with several position axes and plain attention, and the vision towers beside them."""

from typing import Literal, NamedTuple

from latenta._core.errors import UnsupportedError


class Attention(NamedTuple):
    """One class of transformers. Strings name its attributes."""

    name: str
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # Or one for all three
    out: str = "o_proj"
    scale: str = "scaling"
    norms: tuple[str, ...] = ()  # Of each query head and each key head
    norm_offset: float = 0.0  # Is added to their weights
    norm_after: bool = False  # They follow the rotation
    pairing: Literal["halves", "adjacent"] = "halves"
    per_channel: bool = False  # The two channels of a pair have different angles
    is_gated: bool = False  # Each head's query is followed by as many gates
    returns_pair: bool = False  # Of a tower; text attention always does
    window_in_config: bool = False  # Otherwise the module has any `sliding_window`.


class MropeFamily(NamedTuple):
    text: Attention | None  # None where the text layers are MLA, or another family's
    tower: Attention


_NORMS = "q_norm", "k_norm"


def _tower(name: str, norms: tuple[str, ...] = ()) -> Attention:
    return Attention(f"{name}VisionAttention", ("qkv",), "proj", norms=norms)


def _unfused_tower(name: str, out: str = "out_proj") -> Attention:
    return Attention(f"{name}VisionAttention", out=out, returns_pair=True)


def _qwen3_5(name: str) -> MropeFamily:
    text = Attention(f"{name}Attention", norms=_NORMS, norm_offset=1.0, is_gated=True)
    return MropeFamily(text, _tower(name))


MROPE_FAMILIES = {
    "cohere_compass": MropeFamily(Attention("CohereCompassAttention"), _tower("CohereCompass")),
    "cosmos3_edge": MropeFamily(
        Attention("Cosmos3EdgeTextAttention"),
        Attention("Cosmos3EdgeVisionAttention", out="out_proj", scale="scale"),
    ),
    "dots3_note": MropeFamily(None, _tower("Dots3Note", _NORMS)),
    "ernie4_5_vl_moe": MropeFamily(
        Attention("Ernie4_5_VLMoeTextAttention", pairing="adjacent"), _tower("Ernie4_5_VLMoe")
    ),
    "glm4v": MropeFamily(Attention("Glm4vTextAttention", pairing="adjacent"), _tower("Glm4v")),
    "glm4v_moe": MropeFamily(Attention("Glm4vMoeTextAttention"), _tower("Glm4vMoe")),
    "glm5_next": MropeFamily(None, _tower("Glm5Next", _NORMS)),
    "glm_image": MropeFamily(Attention("GlmImageTextAttention"), _tower("GlmImage")),
    "glm_ocr": MropeFamily(
        Attention("GlmOcrTextAttention", pairing="adjacent"), _tower("GlmOcr", _NORMS)
    ),
    "hunyuan_vl": MropeFamily(
        Attention(
            "HunYuanVLDenseV1Attention",
            norms=("query_layernorm", "key_layernorm"),
            norm_after=True,
            per_channel=True,
        ),
        _unfused_tower("HunYuanVL", "o_proj"),
    ),
    "hy_v4_vl": MropeFamily(None, _unfused_tower("HYV4VL", "o_proj")),
    "minicpm_ocr": MropeFamily(None, _unfused_tower("MiniCPMOcr")),
    "minicpmv4_6": MropeFamily(None, _unfused_tower("MiniCPMV4_6")),
    "minicpmv4_7": MropeFamily(None, _unfused_tower("MiniCPMV4_7")),
    "paddleocr_vl": MropeFamily(Attention("PaddleOCRAttention"), _unfused_tower("PaddleOCR")),
    "qwen2_5_omni": MropeFamily(
        Attention("Qwen2_5OmniAttention"),
        _tower("Qwen2_5Omni")._replace(projections=("q", "k", "v")),
    ),
    "qwen2_5_vl": MropeFamily(Attention("Qwen2_5_VLAttention"), _tower("Qwen2_5_VL")),
    "qwen2_vl": MropeFamily(Attention("Qwen2VLAttention"), _tower("")),
    "qwen3_5": _qwen3_5("Qwen3_5"),
    "qwen3_5_moe": _qwen3_5("Qwen3_5Moe"),
    "qwen3_omni_moe": MropeFamily(
        Attention("Qwen3OmniMoeThinkerTextAttention", norms=_NORMS), _tower("Qwen3OmniMoe")
    ),
    "qwen3_vl": MropeFamily(Attention("Qwen3VLTextAttention", norms=_NORMS), _tower("Qwen3VL")),
    "qwen3_vl_moe": MropeFamily(
        Attention("Qwen3VLMoeTextAttention", norms=_NORMS), _tower("Qwen3VLMoe")
    ),
}

REFUSED = {
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), "its grouped-query attention is sparse"),
    "neomme": "it is an encoder, whose attention takes each token's own value out of the result",
}


def home_of_family(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


TEXTS = {
    (home_of_family(x), own.text.name): own.text for x, own in MROPE_FAMILIES.items() if own.text
}
TOWERS = {(home_of_family(x), own.tower.name): own.tower for x, own in MROPE_FAMILIES.items()}
_REFUSED_HOMES = {home_of_family(family): family for family in REFUSED}


def class_of(module: object) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__


def check_class(op: str, module: object) -> None:
    """Of any module of a model."""
    kind, *bases = type(module).__mro__
    for base in bases:
        if (key := (base.__module__, base.__name__)) in TEXTS or key in TOWERS:
            raise UnsupportedError(
                f"{op}: {kind.__name__} is not supported, as a subclass may compute anything"
            )
    if kind.__name__.endswith("Attention") and (family := _REFUSED_HOMES.get(kind.__module__)):
        raise UnsupportedError(f"{op}: {family} is not supported, as {REFUSED[family]}")
