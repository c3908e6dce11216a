"""Tells vLLM's registries about latenta's classes."""

import logging
from functools import cache
from typing import Any

from vllm import ModelRegistry, envs
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from latenta.integrations.vllm import SWITCH, chosen_parts, whole_layer
from latenta.integrations.vllm.compressed.models import register_models

# vLLM's own sparse models for GPUs call its kernels directly; the generic ones build our layer.
_GENERIC_MODELS = {
    "DeepseekV32ForCausalLM": "deepseek_v2:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v2:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "deepseek_mtp:DeepSeekMTP",
}


@cache
def install() -> None:
    parts = chosen_parts()
    # vLLM keys its compiled graphs by these variables, and would otherwise load a stock graph.
    envs.environment_variables[SWITCH] = lambda: ",".join(sorted(parts))
    if "mrope" in parts:
        from latenta.integrations.vllm.rope import LatentaMRotaryEmbedding, MRotaryEmbedding

        MRotaryEmbedding.register_oot(LatentaMRotaryEmbedding)
    if parts & {"decode", "prefill"}:
        from latenta.integrations.vllm.layer import LatentaMLA, MultiHeadLatentAttentionWrapper

        MultiHeadLatentAttentionWrapper.register_oot(LatentaMLA)

    # For models that build their attention without that wrapper. A CPU ignores CUSTOM.
    if "decode" in parts:
        for name in ("CUSTOM", "CPU_MLA", "AMX_MLA"):
            if not AttentionBackendEnum[name].is_overridden():
                register_backend(AttentionBackendEnum[name], f"{__package__}.backend.Backend")
    if "prefill" in parts:
        for name in ("CUSTOM", "CPU", "ZEN_CPU"):
            if not MLAPrefillBackendEnum[name].is_overridden():
                path = f"{__package__}.prefill.PrefillBackend"
                register_mla_prefill_backend(MLAPrefillBackendEnum[name], path)
    if whole_layer():
        for name, path in _GENERIC_MODELS.items():
            ModelRegistry.register_model(name, f"vllm.model_executor.models.{path}")
    if whole_layer() and (current_platform.is_cpu() or current_platform.is_cuda()):
        register_models()
    if current_platform.is_cpu() and parts & {"decode", "prefill"}:
        _adjust_cpu_limits(type(current_platform))


def _is_still_true(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(
        ("MLA is enabled on a non-GPU", "CPU MLA backend requires")
    )


def _adjust_cpu_limits(platform: Any) -> None:
    """vLLM's reference back end for MLA has one page size, and cannot continue a prompt.

    Those limits go with it, and otherwise must hold on AMX too, whose back end is not used.
    """
    update = platform.check_and_update_config

    def update_for_latenta(config: Any) -> None:
        if config.model_config is None or not config.model_config.use_mla:
            update(config)
            return
        if not whole_layer():
            config.attention_config.backend = AttentionBackendEnum.CPU_MLA
            update(config)
            return
        scheduler, pages = config.scheduler_config, config.cache_config
        kept = [
            (scheduler, "enable_chunked_prefill"),
            (scheduler, "max_num_batched_tokens"),
            (pages, "enable_prefix_caching"),
            *([(pages, "block_size")] if pages.user_specified_block_size else []),
        ]
        values = [getattr(owner, name) for owner, name in kept]
        log = logging.getLogger(platform.__module__)
        log.addFilter(_is_still_true)
        try:
            update(config)
        finally:
            log.removeFilter(_is_still_true)
        for (owner, name), value in zip(kept, values, strict=True):
            setattr(owner, name, value)

    platform.check_and_update_config = staticmethod(update_for_latenta)
