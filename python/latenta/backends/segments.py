"""Further segments of keys outside the native library: a float32 state for each, and one merge."""

import torch

from latenta.backends.flattening import Call

_SHARED = "q_latent", "q_rope", "scale", "round_probabilities", "batch_invariant"


def attend_to_segments(op: str, given: Call) -> None:
    from latenta.backends.dispatch import ENTRIES

    calls = [(op, given | {"segments": (), "sink": None})]
    for segment in given["segments"]:
        own = {x: given[x] for x in _SHARED} | segment._asdict() | {"sink": None}
        if segment.indices is None:
            own |= dict.fromkeys(("visible", "first_visible", "hide", "q_scale"))
        else:
            own |= {"causal": None, "max_logits": None}
        calls.append(("mla_decode" if segment.indices is None else "sparse_mla", own))
    outs, lses = (
        [given[name].new_empty(given[name].shape, dtype=torch.float32) for _ in calls]
        for name in ("out", "lse")
    )
    for (name, call), out, lse in zip(calls, outs, lses, strict=True):
        ENTRIES[name]((out, lse), **call | {"out": out, "lse": lse})
    results = {x: given[x] for x in ("out", "lse")}
    ENTRIES["merge_states"](results.values(), outs=outs, lses=lses, sink=given["sink"], **results)
