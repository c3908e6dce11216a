"""The MLA attention back ends."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonImpl
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.v1.attention.backend import AttentionBackend, AttentionType

from latenta._core.arguments import VALUE_DTYPES
from latenta._core.errors import UnsupportedError
from latenta._core.types import LayerQueries
from latenta.cache.paged import LatentCache
from latenta.integrations.vllm import rounds_probabilities, whole_layer
from latenta.integrations.vllm.log import say_once
from latenta.integrations.vllm.metadata import Builder, KeysBuilder, Metadata
from latenta.integrations.vllm.releases import adapts_kv_up
from latenta.layer.options import Options
from latenta.layer.stages import attend
from latenta.ops.attention import mla_decode
from latenta.ops.cache import write_cache
from latenta.weights.heads import HeadWeights
from latenta.weights.projections import Projection

CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8_ds_mla"]
_ENTRY_WIDTHS = 512, 64, 2


def _widths(options: dict[str, Any]) -> tuple[int, int, int]:
    return options["kv_lora_rank"], options["qk_rope_head_dim"], torch.get_default_dtype().itemsize


def settle_cache_dtype(options: dict[str, Any]) -> None:
    """A checkpoint may make "auto" mean fp8 with one scale, which is no format of this back end."""
    cache = options.get("cache_config")
    if cache is not None and cache.cache_dtype in ("fp8", "fp8_e4m3"):
        served = "fp8_ds_mla" if _widths(options) == _ENTRY_WIDTHS else "auto"
        say_once(f"serves the cache dtype {cache.cache_dtype} as {served}")
        cache.cache_dtype = served


def _refuse_options(options: dict[str, Any]) -> None:
    config = get_current_vllm_config()
    parallel = config.parallel_config
    names = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name")
    asked = {name: bool(options[name]) for name in names} | {
        "attention other than a decoder's": options["attn_type"] != AttentionType.DECODER,
        "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "LoRA on kv_b_proj; name other lora_target_modules": adapts_kv_up(config.lora_config),
    }
    for name in (name for name, wanted in asked.items() if wanted):
        raise UnsupportedError(f"latenta's vLLM back end does not support {name}")
    if (dtype := options["kv_cache_dtype"]) not in CACHE_DTYPES:
        raise UnsupportedError(f"latenta: kv_cache_dtype must be in {CACHE_DTYPES}, got {dtype!r}")
    if dtype == "fp8_ds_mla" and (widths := _widths(options)) != _ENTRY_WIDTHS:
        raise UnsupportedError(
            "latenta: kv_cache_dtype fp8_ds_mla needs a latent of 512, and 64 rope values of 2 "
            "bytes, got {} and {} of {}".format(*widths)
        )


class Impl(MLACommonImpl):
    def __init__(
        self,
        *,
        topk_indices_buffer: Tensor | None = None,
        index_group_builder: Any = None,
        **options: Any,
    ) -> None:
        _refuse_options(options)
        super().__init__(**options)
        self.supports_quant_query_input = False
        self.top_k = None if topk_indices_buffer is None else topk_indices_buffer.shape[1]
        self.dtype = torch.get_default_dtype()
        self._prefills = whole_layer()
        self._kv_up: Tensor | None = None
        self._cache: tuple[Tensor, LatentCache] | None = None

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def process_weights_after_loading(self, act_dtype: torch.dtype | None = None) -> None:
        self.dtype = act_dtype or self.dtype
        weight = get_and_maybe_dequant_weights(self.kv_b_proj, out_dtype=self.dtype).detach()
        # A captured graph reads the first one.
        self._kv_up = weight if self._kv_up is None else self._kv_up.copy_(weight)

    @property
    def head_weights(self) -> HeadWeights:
        assert self._kv_up is not None, "vLLM processes the weights before the first step"
        kv_up = Projection(self._kv_up)
        return HeadWeights(kv_up, self.num_heads, self.v_head_dim, self.scale, self.top_k)

    def cache_of(self, pages: Tensor) -> LatentCache:
        if self._cache is None or self._cache[0] is not pages:
            entry: dict[str, Any] = {"dtype": self.dtype} if pages.dtype == torch.uint8 else {}
            cache = LatentCache.from_packed(pages, latent_dim=self.kv_lora_rank, **entry)
            self._cache = pages, cache
        return self._cache[1]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            rows = slice(len(slot_mapping))
            write_cache(kv_c_normed[rows], k_pe[rows, 0], self.cache_of(kv_cache), slot_mapping)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Metadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        parts = (
            q.split([self.kv_lora_rank, self.qk_rope_head_dim], 2) if isinstance(q, Tensor) else q
        )
        batch, out = attn_metadata.decoded, parts[0].new_empty(parts[0].shape)
        rows = slice(len(batch.slots))
        mla_decode(
            parts[0][rows],
            parts[1][rows],
            self.cache_of(kv_c_and_k_pe_cache),
            batch.block_table,
            batch.seq_lens,
            scale=self.scale,
            cu_seqlens_q=batch.cu_seqlens_q,
            causal=batch.causal,
            out=out[rows],
            lse=False,
        )
        if len(out) > rows.stop:
            out[rows.stop :] = 0
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Metadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        if not self._prefills:
            given = q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale
            super().forward_mha(*given, output, output_scale)
            return
        batch = attn_metadata.prefilled
        rows = slice(len(batch.slots))
        q_nope, q_rope = q[rows].split([self.qk_nope_head_dim, self.qk_rope_head_dim], 2)
        queries, cache = LayerQueries(q_nope, q_rope), self.cache_of(kv_c_and_k_pe_cache)
        options = Options(round_probabilities=rounds_probabilities(output.is_cpu))
        output[rows] = attend(self.head_weights, queries, cache, batch, None, options).flatten(1)
        output[rows.stop :] = 0


class SparseImpl(Impl):
    is_sparse = True


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(VALUE_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up among its own.

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_pcp(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class SparseBackend(Backend):
    """It serves only latenta's own layer, which runs the indexer too."""

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return SparseImpl


class KeysBackend(AttentionBackend):
    """Describes an indexer's cache."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(VALUE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "LATENTA_INDEXER"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        raise NotImplementedError("an indexer's cache has no attention of its own")

    @staticmethod
    def get_builder_cls() -> type[KeysBuilder]:
        return KeysBuilder
