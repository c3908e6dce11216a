"""Which releases of vLLM the plugin takes, and what differs between them."""

import inspect
import os
import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any
from unittest import mock

from latenta._core.errors import UnsupportedError

OLDEST, NEWEST = (0, 32), (0, 36)

_MLA = "model_executor.layers.attention.mla_attention"
_OUTPUT = "output_scale output_block_scale"
_QUANT = "quant_group_size quant_scale_ue8m0 quant_col_major quant_tma_aligned"

# All that the plugin overrides or calls, with the parameters that it has in the newest release.
INTERFACES = {
    "model_executor.layers.mla": {
        "MultiHeadLatentAttentionWrapper.forward": (
            "self positions hidden_states llama_4_scaling skip_o_proj"
        )
    },
    _MLA: {
        "MLAAttention.forward_impl": (
            f"self q k_c_normed k_pe kv_cache attn_metadata output {_OUTPUT} {_QUANT} "
            "q_dcp_replicated mqa_q_prepared"
        ),
        "MLAAttention.process_weights_after_loading": "self",
        "MLAAttention._v_up_proj": "self x out",
        "MLACommonImpl.do_kv_cache_update": (
            "self kv_c_normed k_pe kv_cache slot_mapping kv_cache_dtype k_scale skip_scale"
        ),
        "MLACommonImpl.forward_mha": (
            "self q kv_c_normed k_pe kv_c_and_k_pe_cache attn_metadata k_scale output output_scale"
        ),
        "MLACommonImpl.forward_mqa": "self q kv_c_and_k_pe_cache attn_metadata layer",
        "MLACommonMetadataBuilder.build": "self common_prefix_len common_attn_metadata fast_build",
        "unified_mla_attention_with_output": (
            f"q kv_c_normed k_pe output layer_name {_OUTPUT} kv_cache_dummy_dep {_QUANT} "
            "q_dcp_replicated mqa_q_prepared"
        ),
    },
    "model_executor.layers.attention.attention": {"get_attention_context": "layer_name"},
    "model_executor.layers.rotary_embedding": {
        "MRotaryEmbedding.forward_native": "self positions query key offsets"
    },
    "v1.attention.backends.mla.prefill.base": {
        "MLAPrefillBackend.run_prefill_new_tokens": (
            "self q k v return_softmax_lse out output_scale"
        ),
        "MLAPrefillBackend.run_prefill_context_chunk": "self chunk q k v out",
    },
}


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", import_module("vllm").__version__)[:2]))


def changed_interfaces() -> list[str]:
    changed = []
    for module, functions in INTERFACES.items():
        for name, parameters in functions.items():
            try:
                found = inspect.signature(attrgetter(name)(import_module(f"vllm.{module}")))
            except (ImportError, AttributeError):
                found = inspect.Signature()
            changed += [name] * (list(found.parameters) != parameters.split())
    return changed


def check_release(switch: str) -> None:
    if OLDEST <= release() <= NEWEST:
        return
    known = "latenta's plugin knows vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    known += f", and this is {import_module('vllm').__version__}"
    if release() < OLDEST:
        raise UnsupportedError(f"{known}. Install one of those, or unset {switch}.")
    if changed := changed_interfaces():
        raise UnsupportedError(
            f"{known}, which has changed {', '.join(changed)}. "
            f"Install one of those releases, or unset {switch}."
        )
    warnings.warn(f"{known}. It is tried, as the interfaces in use are unchanged.", stacklevel=1)


def check_compressed() -> None:
    """V4's layer is read by its attributes, so a signature would not show a change of meaning."""
    if release() > NEWEST:
        raise UnsupportedError(
            "latenta's plugin runs DeepSeek-V4 only in vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
        )


def importing_attention() -> AbstractContextManager[Any]:
    """0.32 decides at import whether a breakable graph breaks at attention.

    A plugin is loaded before the configuration turns those graphs on, so they would capture one
    step's lengths for good. Outside such a graph the break does nothing.
    """
    if release() > (0, 32):
        return nullcontext()
    return mock.patch.dict(os.environ, VLLM_USE_BREAKABLE_CUDAGRAPH="1")


def adapts_kv_up(lora_config: Any) -> bool:
    """From 0.35, vLLM applies adapters to the absorbed `kv_b_proj`, of which latenta has a copy."""
    if lora_config is None or release() < (0, 35):
        return False
    return not lora_config.target_modules or "kv_b_proj" in lora_config.target_modules
