"""From vLLM's description of a step to a `Batch`, without waiting for a GPU."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from latenta.layer.batch import Batch


class Step(NamedTuple):
    common: Any  # vLLM's CommonAttentionMetadata
    offsets: Tensor  # Its query_start_loc, but ending at the last token
    starts: list[int]  # The same on the host
    page_size: int

    def batch(self, first: int, end: int, decode_only: bool) -> Batch:
        """Of some requests. It has no positions yet."""
        common, starts = self.common, self.starts[first : end + 1]
        slots, offsets = common.slot_mapping[starts[0] : starts[-1]], self.offsets[first : end + 1]
        # The bound is exact for a prefill, and decode reads its lengths on the device.
        lengths = common.seq_lens if common.seq_lens.is_cpu else common.seq_lens_cpu_upper_bound
        return Batch(
            positions=slots[:0],
            slots=slots,
            seq_lens=common.seq_lens[first:end],
            cu_seqlens_q=offsets - starts[0] if first else offsets,
            block_table=common.block_table_tensor[first:end],
            page_size=self.page_size,
            query_scale=None,
            causal=common.causal is not False,
            new_tokens=tuple(b - a for a, b in pairwise(starts)),
            lengths=() if lengths is None else tuple(lengths[first:end].tolist()),
            decode_only=decode_only,
            pages_needed=0,
        )


@dataclass
class Metadata(MLACommonMetadata):
    step: Step | None = None

    def __post_init__(self) -> None:
        """vLLM would check here that it has a kernel for the head's width."""

    def _batch(self, first: int, end: int) -> Batch:
        assert self.step is not None
        return self.step.batch(first, end, end <= self.num_decodes)

    @cached_property
    def everything(self) -> Batch:
        return self._batch(0, self.num_reqs)

    @cached_property
    def decoded(self) -> Batch:
        return self._batch(0, self.num_decodes)

    @cached_property
    def prefilled(self) -> Batch:
        return self._batch(self.num_decodes, self.num_reqs)


class Builder(MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[Any] = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar[bool] = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata)
        # A captured graph reads it, so it stays in place. A request has at least a token.
        limits = vllm_config.scheduler_config
        most = max(limits.max_num_batched_tokens, limits.max_num_seqs)
        self._offsets = torch.zeros(most + 1, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        common = common_attn_metadata
        metadata: Metadata = super().build(common_prefix_len, common, fast_build)
        starts = common.query_start_loc_cpu[: common.num_reqs + 1].tolist()
        offsets = self._offsets[: len(starts)].copy_(common.query_start_loc[: len(starts)])
        # A graph's padding is tokens of no request, and requests of no token and no key.
        if len(starts) > 1 and starts[-2] == starts[-1] < common.num_actual_tokens:
            starts[-1] = common.num_actual_tokens
            offsets[-1:].fill_(starts[-1])
        metadata.step = Step(common, offsets, starts, self.page_size)
        return metadata


class KeysBuilder(AttentionMetadataBuilder):
    """For an indexer's cache, whose block table and slots are all that is needed."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        return common_attn_metadata
