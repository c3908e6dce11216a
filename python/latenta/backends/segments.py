"""Further segments of keys outside the native library: a float32 state for each, and one merge."""

from collections.abc import Sequence
from typing import Any

import torch

from latenta._core.library import argument_names, by_name

_TENSORS = (
    *("cache_latent", "cache_rope", "cache_scale", "static_scale"),
    *("indices", "counts", "block_table", "seq_lens", "cu_seqlens_q"),
)


def has_segments(op: str, args: Sequence[Any]) -> bool:
    return op in ("mla_decode", "sparse_mla") and bool(by_name(op, args)["segment_tensors"])


def attend_to_segments(op: str, args: Sequence[Any]) -> None:
    given = by_name(op, args)
    tensors, numbers = given["segment_tensors"], given["segment_numbers"]
    first = given | dict.fromkeys(("segment_tensors", "segment_numbers", "sink"))
    calls = [(op, first)]
    for i in range(len(tensors) // len(_TENSORS)):
        own = dict(zip(_TENSORS, tensors[i * len(_TENSORS) :], strict=False))
        causal, window, count, *numbers = numbers
        entry, numbers = numbers[:count], numbers[count:]
        own |= {
            "causal": bool(causal),
            "window": window or None,
        }
        own |= dict.fromkeys(("visible", "first_visible", "hide"))
        own |= {"entry": entry or None, "integer_products": False}
        calls.append(("mla_decode" if own["indices"] is None else "sparse_mla", first | own))

    outs, lses = (
        [given[name].new_empty(given[name].shape, dtype=torch.float32) for _ in calls]
        for name in ("out", "lse")
    )
    for (name, call), out, lse in zip(calls, outs, lses, strict=True):
        named = call | {"out": out, "lse": lse}
        getattr(torch.ops.latenta, name)(*map(named.get, argument_names(name)))
    torch.ops.latenta.merge_states(outs, lses, given["out"], given["lse"], given["sink"])
