"""Segments as the registered operators take them: nine tensors each, and some numbers."""

from collections.abc import Sequence

from torch import Tensor

from latenta._core.arguments import allow, require, require_count
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment


def flatten_segments(
    op: str, segments: Sequence[Segment]
) -> tuple[list[Tensor | None] | None, list[int] | None]:
    if isinstance(segments, Segment) or not isinstance(segments, (tuple, list)):
        raise TypeError(f"{op}: segments must be a list of Segment, got {type(segments).__name__}")
    if not segments:
        return None, None
    tensors: list[Tensor | None] = []
    numbers: list[int] = []
    for i, segment in enumerate(segments):
        name = f"segments[{i}]"
        require(op, Segment, **{name: segment})
        require(op, LatentCache, **{f"{name}.cache": segment.cache})
        require(op, bool, **{f"{name}.causal": segment.causal})
        fields = ("indices", "counts", "block_table", "seq_lens", "cu_seqlens_q")
        places = {f"{name}.{field}": getattr(segment, field) for field in fields}
        allow(op, Tensor, **places)
        if segment.window is not None:
            require_count(op, 1, **{f"{name}.window": segment.window})
        parts, (scale, static_scale, entry) = segment.cache.operands()
        tensors += [*parts, scale, static_scale, *places.values()]
        numbers += [int(segment.causal), segment.window or 0, len(entry or ()), *(entry or ())]
    return tensors, numbers
