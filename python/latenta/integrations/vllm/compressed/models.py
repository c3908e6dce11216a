"""Puts latenta's attention into vLLM's own models of DeepSeek-V4 and V4.1, where it has none."""

from functools import cache
from importlib import import_module
from typing import Any

from vllm import ModelRegistry
from vllm.model_executor.models.registry import _LazyRegisteredModel
from vllm.platforms import current_platform

from latenta._core.errors import UnsupportedError
from latenta.integrations.vllm.releases import check_compressed


class _Taken(_LazyRegisteredModel):
    """Importing such a model takes seconds, so it is changed only once vLLM asks for it."""

    def load_model_cls(self) -> Any:
        _take(self.module_name)
        return super().load_model_cls()


def register_models() -> None:
    for name in ("DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"):
        own = ModelRegistry.models[name]
        ModelRegistry.models[name] = _Taken(own.module_name, own.class_name)


@cache
def _attention(package: str) -> type:
    check_compressed()
    from latenta.integrations.vllm.compressed.layer import Replacement

    own = import_module(f"{package}.attention").DeepseekV4Attention
    return type("LatentaCompressedAttention", (Replacement, own), {})


@cache
def _take(package: str) -> None:
    if package.endswith("v4") and current_platform.is_cpu():
        vars(import_module(f"{package}.cpu.model"))["DeepseekV4CPUAttention"] = _attention(package)
        import_module(f"{__package__}.without_avx512").supply_missing_kernels()
        return
    model: Any = import_module(f"{package}.nvidia.model")
    select = model._select_dsv4_attn_cls

    def select_ours(config: Any) -> Any:
        if current_platform.is_cpu():
            raise UnsupportedError(
                "latenta has DeepSeek-V4.1's attention on a CPU, but vLLM has the rest of that "
                "model only for GPUs"
            )
        own = select(config)
        # Later releases have V4.1's kernels for sm_80, and the rest of their model counts on them.
        is_served = current_platform.has_device_capability(90) or "Ampere" in own.__name__
        return own if is_served else _attention(package)

    model._select_dsv4_attn_cls = select_ours
