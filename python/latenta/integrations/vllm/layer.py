"""vLLM's MLA layer, with latenta's back ends in it."""

from dataclasses import replace
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import (
    MultiHeadLatentAttentionWrapper as MultiHeadLatentAttentionWrapper,
)
from vllm.utils.torch_utils import _encode_layer_name

from latenta._core.errors import UnsupportedError
from latenta.cache.paged import LatentCache
from latenta.integrations.vllm import SWITCH, chosen_parts, rounds_probabilities, whole_layer
from latenta.integrations.vllm.backend import (
    Backend,
    KeysBackend,
    SparseBackend,
    settle_cache_dtype,
)
from latenta.integrations.vllm.log import say_once
from latenta.integrations.vllm.metadata import Metadata
from latenta.integrations.vllm.modules import (
    Fused,
    Unfused,
    is_plain_rotation,
    pairing_of,
    run_indexer,
    why_not_fused,
)
from latenta.integrations.vllm.prefill import PrefillBackend
from latenta.layer.batch import Batch
from latenta.layer.indexer import Keys
from latenta.layer.options import CONTEXT_CHUNK, Options
from latenta.layer.stages import attend, earlier_selection
from latenta.ops.bmm import bmm_transpose
from latenta.weights.heads import IndexerSettings

INDEXER_WIDTH = 128  # vLLM has space for one scale a key only at this width.


class DecodeAttention(MLAAttention):
    def _v_up_proj(self, x: Tensor, out: Tensor) -> None:
        weights = self.impl.head_weights
        w_uv = weights.kv_up.weight.unflatten(0, (weights.heads, -1))[:, weights.nope_dim :]
        bmm_transpose(x, w_uv.mT, out=out.view(-1, weights.heads, weights.value_dim))


class WholeAttention(MLAAttention):
    """Runs from hidden states on, behind vLLM's own attention operator.

    That operator is where vLLM splits its compiled graphs, and where it sends and loads caches. So
    it carries hidden states, positions and query scales in place of queries, latents and rope keys.
    """

    prepare: Fused | Unfused

    def process_weights_after_loading(self, act_dtype: torch.dtype | None = None) -> None:
        self.impl.process_weights_after_loading(act_dtype)

    def forward_impl(
        self,
        hidden: Tensor,
        positions: Tensor,
        query_scale: Tensor,
        kv_cache: Tensor,
        metadata: Metadata | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if metadata is None:
            # vLLM measures memory by this run: the queries, their states, and the expanded keys.
            tokens = 4 * len(hidden) + CONTEXT_CHUNK
            hidden.new_empty(tokens, self.num_heads, self.qk_head_dim + self.v_head_dim)
            return output.zero_()
        rows = slice(len(metadata.everything.slots))
        # Layers without an indexer have metadata of their own, but the same pages.
        pages = f"latenta {metadata.everything.block_table.data_ptr()}"
        batch = replace(
            metadata.everything,
            positions=positions[rows],
            slots=get_attention_context(self.layer_name)[3][rows],
            query_scale=query_scale[rows] if len(query_scale) else None,
            selections=get_forward_context().additional_kwargs.setdefault(pages, {}),
        )
        heads, cache = self.impl.head_weights, self.impl.cache_of(kv_cache)
        if self.indexer is None and heads.top_k is not None:
            earlier_selection(batch, heads.top_k)  # It raises before the cache is written.
        (queries, q_inner), keys = self.prepare(hidden[rows], cache, batch, heads), None
        if self.indexer is not None:
            layer, keys = self.prepare.layer, self._keys(hidden.dtype, batch)
            heads.indexer = IndexerSettings(pairing_of(layer.indexer_rope_emb))
            index_q, weights = run_indexer(layer, hidden[rows], q_inner, heads, cache, batch, keys)
            queries = queries._replace(index_q=index_q, index_weights=weights)
        options = Options(round_probabilities=rounds_probabilities(cache.latent.is_cpu))
        values = attend(heads, queries, cache, batch, keys, options)
        output[rows] = values.flatten(1)
        if len(output) > rows.stop:
            output[rows.stop :] = 0
        return output

    def _keys(self, dtype: torch.dtype, batch: Batch) -> Keys:
        common, _, pages, slots = get_attention_context(self.indexer.k_cache.prefix)
        places = common.block_table_tensor[: len(batch.seq_lens)], slots[: len(batch.slots)]
        return Keys(LatentCache.from_planar(pages, dtype=dtype), *places)


def _attention(*args: Any, use_sparse: bool, **kwargs: Any) -> Any:
    parts = chosen_parts()
    if "decode" in parts:
        settle_cache_dtype(kwargs)
    if "prefill" in parts:
        kwargs["prefill_backend_cls"] = PrefillBackend
    if whole_layer():
        backend = SparseBackend if use_sparse else Backend
        return WholeAttention(*args, use_sparse=use_sparse, attn_backend=backend, **kwargs)
    if use_sparse:
        raise UnsupportedError(
            f"latenta: {SWITCH} must have both decode and prefill for a sparse model, or neither"
        )
    if "decode" in parts:
        say_once("replaces MLA's decode, cache write and value up-projection")
        return DecodeAttention(*args, attn_backend=Backend, **kwargs)
    say_once("replaces MLA's prefill attention")
    return MLAAttention(*args, **kwargs)


class LatentaMLA(MultiHeadLatentAttentionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The wrapper takes no back end, and on a CPU vLLM would refuse to look for a sparse one.
        with mock.patch.object(mla, "MLAAttention", _attention):
            super().__init__(*args, **kwargs)
        self.is_whole = isinstance(self.mla_attn, WholeAttention)
        if not self.is_whole:
            return
        kind = "sparse MLA's indexer," if self.is_sparse else "MLA's"
        say_once(f"replaces {kind} decode, prefill, cache write and value up-projection")
        reason = why_not_fused(self)
        self.mla_attn.prepare = Unfused(self) if reason else Fused(self)
        say_once(
            f"leaves MLA's first projections to vLLM, as {reason}"
            if reason
            else "fuses MLA's first projections, norms and RoPE"
        )
        if self.indexer is not None:
            self._take_indexer()

    def _take_indexer(self) -> None:
        indexer = self.indexer
        if (
            type(indexer).__name__ != "Indexer"
            or indexer.head_dim != INDEXER_WIDTH
            or not is_plain_rotation(self.indexer_rope_emb)
        ):
            raise UnsupportedError(
                f"latenta: the indexer must be DeepSeek-V3.2's, with keys of {INDEXER_WIDTH} and "
                f"plain RoPE, got {type(indexer).__name__} with keys of {indexer.head_dim}"
            )
        indexer.k_cache.get_attn_backend = lambda: KeysBackend

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if not self.is_whole:
            more = {"skip_o_proj": True} if skip_o_proj else {}
            return cast(Tensor, super().forward(positions, hidden_states, llama_4_scaling, **more))
        scale = hidden_states.new_empty(0) if llama_4_scaling is None else llama_4_scaling.flatten()
        out = hidden_states.new_empty(hidden_states.shape[0], self.num_heads * self.v_head_dim)
        name = _encode_layer_name(self.mla_attn.layer_name)
        torch.ops.vllm.unified_mla_attention_with_output(
            hidden_states, positions, scale.float(), out, name
        )
        if self.g_proj is not None:
            out = out * self.g_proj(hidden_states)[0].sigmoid()
        return out if skip_o_proj else cast(Tensor, self.o_proj(out)[0])
