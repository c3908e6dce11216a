"""The vLLM plugin. vLLM calls `register` in each of its processes; LATENTA_VLLM switches it on."""

import os
from importlib import import_module

from latenta.integrations.vllm.releases import check_release, importing_attention

SWITCH = "LATENTA_VLLM"
ROUNDING = "LATENTA_VLLM_ROUND"
PARTS = ("decode", "prefill", "mrope")


def chosen_parts() -> frozenset[str]:
    value = os.environ.get(SWITCH, "").strip()
    if value in ("", "0", "1"):
        return frozenset(PARTS if value == "1" else ())
    parts = frozenset(part.strip() for part in value.split(","))
    if not parts <= set(PARTS):
        raise ValueError(
            f"{SWITCH} must be 0, 1 or a list of {', '.join(PARTS)} with commas, got {value!r}"
        )
    return parts


def rounds_probabilities(on_cpu: bool) -> bool:
    """vLLM's GPU kernels all round them to 16 bits, and its CPU kernels do not all."""
    value = os.environ.get(ROUNDING, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{ROUNDING} must be 0 or 1, got {value!r}")
    return value == "1" if value else not on_cpu


def whole_layer() -> bool:
    """With both, nothing of vLLM's is left between a layer's input and its output projection."""
    return {"decode", "prefill"} <= chosen_parts()


def register() -> None:
    if not chosen_parts():
        return
    check_release(SWITCH)
    with importing_attention():
        import_module(f"{__name__}.install").install()
