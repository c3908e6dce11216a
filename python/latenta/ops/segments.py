"""Checks the Python types of an attention call's further segments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from latenta._core.arguments import require, require_count, require_one_device
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment

_PLACES = "indices", "counts", "block_table", "seq_lens", "cu_seqlens_q"


def _is_usual(segment: Segment) -> bool:
    """Naming each member takes as long as a small kernel."""
    return (
        type(segment) is Segment
        and type(segment.cache) is LatentCache
        and segment.causal is True
        and segment.window is None
        and all(
            x is None or (type(x) is Tensor and x.layout == torch.strided and not x.is_meta)
            for x in segment[1:6]
        )
    )


def _check(op: str, name: str, segment: Segment) -> None:
    require(op, Segment, **{name: segment})
    require(op, LatentCache, **{f"{name}.cache": segment.cache})
    require(op, bool, **{f"{name}.causal": segment.causal})
    places = {f"{name}.{field}": getattr(segment, field) for field in _PLACES}
    require_one_device(op, **{f"{name}.cache": segment.cache.rope}, **places)
    if segment.window is not None:
        require_count(op, 1, **{f"{name}.window": segment.window})


def check_segments(op: str, segments: Sequence[Segment]) -> None:
    if isinstance(segments, Segment) or not isinstance(segments, (tuple, list)):
        raise TypeError(f"{op}: segments must be a list of Segment, got {type(segments).__name__}")
    for i, segment in enumerate(segments):
        if not _is_usual(segment):
            _check(op, f"segments[{i}]", segment)
