"""The one attention call of the back ends that are written in Python.

As in C++, a function's own keys become the first segment. Each segment then goes through the back
end's one attention function, and their float32 states are merged with the sink.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from latenta.cache.segment import Segment, has_ranges, has_values

OPERATORS = "mla_decode", "sparse_mla", "paged_attention", "varlen_attention"

_RENAMED = {
    "q_latent": "q",
    "key_cache": "cache",
    "k_cache": "k",
    "v_cache": "v",
    "rope_cache": "k_rope",
}
_ABSENT: dict[str, Any] = dict.fromkeys(
    (
        *("q_rope", "q_scale", "sink", "lse", "max_logits", "softcap"),
        *("round_probabilities", "integer_products", "batch_invariant"),
    )
)


def operator_of(segment: Segment) -> str:
    """Returns the function whose own keys are of this kind. Reports of bad indices name it."""
    if segment.indices is not None:
        return "sparse_mla"
    if has_ranges(segment):
        return "varlen_attention"
    return "paged_attention" if has_values(segment) else "mla_decode"


def _attend(attention: Callable[..., None], merge: Callable[..., None], /, **given: Any) -> None:
    call = _ABSENT | {_RENAMED.get(name, name): x for name, x in given.items() if x is not None}
    own = Segment(**{name: call.pop(name) for name in Segment._fields if name in call})
    segments = [own, *(Segment(**members) for members in call.pop("segments", ()))]
    if len(segments) == 1:
        attention(**call, segments=segments)
        return
    out, lse, max_logits = call["out"], call["lse"], call["max_logits"]
    outs = out.new_empty(len(segments), *out.shape, dtype=torch.float32)
    lses, tops = outs.new_empty(2, *outs.shape[:3])
    for i, segment in enumerate(segments):
        state = {
            "out": outs[i],
            "lse": lses[i],
            "max_logits": None if max_logits is None else tops[i],
        }
        attention(**call | state | {"sink": None}, segments=[segment])
    lse = torch.empty_like(lses[0]) if lse is None else lse
    merge(outs=list(outs), lses=list(lses), out=out, lse=lse, sink=call["sink"])
    if max_logits is not None:
        max_logits.copy_(tops.amax(0))


def attention_operator(
    attention: Callable[..., None], merge: Callable[..., None]
) -> Callable[..., None]:
    """Returns a function that takes the members of any of the four operators.

    `attention` takes all the members of AttentionArgs as keywords, with one segment.
    """
    return partial(_attend, attention, merge)
