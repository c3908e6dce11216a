"""Runs vLLM's attention layer of DeepSeek-V4 or V4.1 as one `CompressedAttention`."""

from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from latenta._core.errors import UnsupportedError
from latenta.integrations.vllm import rounds_probabilities
from latenta.integrations.vllm.compressed.pages import OP, Owners, PagesBackend
from latenta.integrations.vllm.compressed.weights import is_v4_1, take_linear, weights_of
from latenta.integrations.vllm.log import say_once
from latenta.integrations.vllm.releases import importing_attention
from latenta.layer.compressed.attention import CompressedAttention
from latenta.layer.compressed.step import CompressedCaches

_CHUNK = 2048  # Tokens whose queries and values are alive at once
_ENTRY_WIDTHS = 512, 64


def _attend(hidden: Tensor, positions: Tensor, out: Tensor, name: LayerNameType) -> None:
    get_forward_context().no_compile_layers[_resolve_layer_name(name)].attend(
        hidden, positions, out
    )


# A compiled model sees one operator, and a captured one breaks at it.
with importing_attention():
    direct_register_custom_op(
        "latenta_compressed_attention",
        eager_break_during_capture(_attend),
        mutates_args=["out"],
        fake_impl=lambda hidden, positions, out, name: None,
    )


def _refuse_options(config: Any, prefix: str) -> None:
    parallel, model = config.parallel_config, config.model_config.hf_config
    is_v4 = model.model_type == "deepseek_v4"
    asked = {
        "LoRA": config.lora_config is not None,
        "a draft model's layers": extract_layer_index(prefix) >= model.num_hidden_layers,
        "V4's images": is_v4 and getattr(model, "vision_n_layers", 0) > 0,
        "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "micro-batches": parallel.use_ubatching,
        "kv_transfer_config": config.kv_transfer_config is not None,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    for name in (name for name, wanted in asked.items() if wanted):
        raise UnsupportedError(f"{OP} does not support {name}")


def _no_scorer(module: torch.nn.Module, *_: Any, **__: Any) -> None:
    torch.nn.Module.__init__(module)


class Replacement(AttentionLayerBase):
    """Goes before vLLM's base class, which still makes the parameters and describes the caches."""

    backend_cls = swa_backend_cls = PagesBackend

    def __init__(self, vllm_config: Any, prefix: str, **others: Any) -> None:
        _refuse_options(vllm_config, prefix)
        cache, dtype = vllm_config.cache_config, vllm_config.model_config.dtype
        is_exact = cache.cache_dtype == "auto" and dtype == torch.float32
        self.use_fp8_ds_mla_layout = not (is_exact or cache.cache_dtype.endswith("float16"))
        cache.swa_bounded_replay = False  # It only approximates the window after a cached prefix.
        # The base class would look for DeepGEMM, and compile kernels that need sm_90.
        with (
            mock.patch.object(SparseAttnIndexer, "__init__", _no_scorer),
            mock.patch.object(vllm_config.kernel_config, "enable_jit_warmup", False),
        ):
            super().__init__(vllm_config, prefix, **others)
        self._model_config = vllm_config.model_config.hf_config
        self._dtype = dtype
        for linear in (x for x in self.modules() if isinstance(x, LinearBase)):
            take_linear(linear, dtype)
        self._take_caches(vllm_config.compilation_config.static_forward_context)
        say_once("replaces DeepSeek-V4's attention, with its projections, compressors and indexer")

    def _take_caches(self, layers: dict[str, Any]) -> None:
        entries = self if self.compressor is not None else None
        if is_v4_1(self):
            entries = layers.get(self.compressed_cache_prefix)
        compressors = self.compressor, getattr(self.indexer, "compressor", None)
        keys = None if self.indexer is None else self.indexer.k_cache
        states = (None if x is None else x.state_cache for x in compressors)
        self._owners = Owners(self.swa_cache_layer, entries, keys, *states)
        for owner in (x for x in self._owners[2:] if x is not None):
            owner.get_attn_backend = lambda: PagesBackend
        if not self.use_fp8_ds_mla_layout:
            self.kv_cache_torch_dtype = self.swa_cache_layer.dtype = self._dtype
            if keys is not None:
                keys.head_dim, keys.dtype = self.indexer.head_dim, self._dtype
        elif (widths := (self.head_dim, self.rope_head_dim)) != _ENTRY_WIDTHS:
            raise UnsupportedError(
                f"{OP}: kv_cache_dtype must be bfloat16 unless heads have 512 channels of which 64 "
                "turn, got {} and {}".format(*widths)
            )

    def process_weights_after_loading(self, act_dtype: torch.dtype | None = None) -> None:
        weights = weights_of(self, self._model_config, self._dtype)
        rounds = rounds_probabilities(self.attn_sink.is_cpu)
        self.attention = CompressedAttention(weights, round_probabilities=rounds)
        self._caches: tuple[Tensor, CompressedCaches] | None = None

    def forward(
        self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None
    ) -> Tensor:
        out, name = torch.empty_like(hidden_states), _encode_layer_name(self.prefix)
        torch.ops.vllm.latenta_compressed_attention(hidden_states, positions, out, name)
        if self.wo_b.reduce_results and self.wo_b.tp_size > 1:
            return cast(Tensor, tensor_model_parallel_all_reduce(out))
        return out

    def attend(self, hidden: Tensor, positions: Tensor, out: Tensor) -> None:
        steps = get_forward_context().attn_metadata
        count = 0 if steps is None else steps[self.swa_cache_layer.prefix].tokens
        if not count:
            # vLLM measures memory by such a run.
            hidden.new_empty(3, min(len(hidden), _CHUNK), self.n_local_heads, self.head_dim)
            out.zero_()
            return
        pages = self.swa_cache_layer.kv_cache
        if self._caches is None or self._caches[0] is not pages:
            self._caches = pages, self._owners.caches(self._dtype)
        batch = self._owners.batch(positions[:count], state_is_a_ring=is_v4_1(self))
        cos_sin = self.rotary_emb.cos_sin_cache
        out[:count] = self.attention(hidden[:count], cos_sin, self._caches[1], batch)
        out[count:] = 0

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def bind_gemm_rs(self) -> None:
        """The output projection is latenta's, so vLLM cannot fuse it with the sum over ranks."""

    def forward_mqa(self, *_: Any) -> None:
        raise NotImplementedError("`forward` runs the whole layer")

    _o_proj = forward_kv = forward_mqa
