"""Qwen-VL's rotary embedding."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding as MRotaryEmbedding

from latenta.integrations.vllm.log import say_once
from latenta.ops.rope import mrope


class LatentaMRotaryEmbedding(MRotaryEmbedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        say_once("replaces MRotaryEmbedding")

    def forward_native(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """In place, as vLLM's own GPU kernel is."""
        if offsets is not None:
            raise ValueError("MRotaryEmbedding: offsets must be left out, got a tensor")

        def by_head(rows: Tensor) -> Tensor:
            return rows if rows.dim() == 3 else rows.unflatten(1, (-1, self.head_size))

        has_sections = positions.dim() == 2
        mrope(
            by_head(query),
            None if key is None else by_head(key),
            positions,
            self._match_cos_sin_cache_dtype(query),
            sections=self.mrope_section if has_sections else None,
            interleave_sections=has_sections and bool(self.mrope_interleaved),
            pairing="halves" if self.is_neox_style else "adjacent",
        )
        return query, key

    forward_cpu = forward_cuda = forward_hip = forward_native
