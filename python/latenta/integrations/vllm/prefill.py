"""Prefill alone: vLLM expands the keys and merges the chunks, and latenta attends."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from latenta._core.arguments import VALUE_DTYPES
from latenta.integrations.vllm import rounds_probabilities
from latenta.ops.attention import varlen_attention


class PrefillBackend(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(VALUE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "LATENTA"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise ValueError("latenta: output_scale must be left out of a prefill, got a tensor")
        offsets = self._prefill_metadata.query_start_loc
        state = self._attend(q, k, v, offsets, offsets, causal=True, out=out)
        return state if return_softmax_lse else state[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(
            q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, causal=False, out=out
        )

    def _attend(self, q: Tensor, *keys: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)  # vLLM's is [H, T].
        rounds = rounds_probabilities(q.is_cpu)
        return varlen_attention(
            q, *keys, scale=self.scale, round_probabilities=rounds, lse=lse.T, **options
        ).out, lse
