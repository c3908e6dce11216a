"""Builds the call under the four attention functions, and checks its Python types."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from latenta._core.arguments import Renamed, output, require, require_number, result
from latenta._core.types import AttentionState
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache
from latenta.cache.segment import Segment
from latenta.cache.strips import pages_of_strips

Members = dict[str, Any]

# Each function's queries come first among the arguments that cannot be None.
_REQUIRED = {
    "mla_decode": ("q_latent", "q_rope", "cache", "block_table", "seq_lens"),
    "sparse_mla": ("q_latent", "q_rope", "cache", "indices"),
    "paged_attention": ("q", "k_cache", "v_cache", "block_table", "seq_lens"),
    "varlen_attention": ("q", "k", "v", "cu_seqlens_q"),
}
# These are the keys, values and rope of the functions that have them for each head.
_BY_HEAD = {
    "paged_attention": ("k_cache", "v_cache", "rope_cache"),
    "varlen_attention": ("k", "v", "k_rope"),
}
_FLAGS = "causal", "nz", "round_probabilities", "integer_products", "batch_invariant"
_NEVER_NONE = {op: frozenset(names + _FLAGS) for op, names in _REQUIRED.items()}
# Every other member is a tensor.
_KINDS: dict[str, type] = {
    **dict.fromkeys(_FLAGS, bool),
    **dict.fromkeys(("cache", "key_cache", "value_cache"), LatentCache),
    **dict.fromkeys(("k_scale", "v_scale"), float),
    "window": int,
}
_SAFE = bool, LatentCache  # Any value of these types is sound.

OPERATORS = {op: register(op) for op in _REQUIRED}


def _checked(op: str, owner: str, given: Members, required: Collection[str], q: Tensor) -> Members:
    """Returns the members that are not None. A scale that is a number becomes a tensor."""
    members = {}
    for name, x in given.items():
        if x is None and name not in required:
            continue
        members[name], kind = x, _KINDS.get(name, Tensor)
        # Naming an argument for `require` takes as long as a small kernel.
        is_sound = x.layout == torch.strided if type(x) is Tensor else kind in _SAFE
        if is_sound and type(x) is kind:
            continue
        if kind is float and not isinstance(x, Tensor):
            require_number(op, owner + name, x)
            members[name] = q.new_full((), float(x), dtype=torch.float32)
        else:
            require(op, Tensor if kind is float else kind, **{owner + name: x})
    return members


def _declare_strips(op: str, owner: str, members: Members, names: Sequence[str]) -> None:
    """Pages with five axes are in the NZ layout. C++ takes them with four, and a flag."""
    k, v = members.get(names[0]), members.get(names[1])
    k, v = (v if k is None else k), (k if v is None else v)
    if k is not None and v is not None and k.dim() == 5 and v.dim() == 5:
        members["nz"] = True
        for name in names:
            if name in members:
                members[name] = pages_of_strips(op, owner + name, members[name])


def _segments(op: str, segments: Sequence[Segment], q: Tensor) -> list[Members]:
    if isinstance(segments, Segment) or not isinstance(segments, (tuple, list)):
        raise TypeError(f"{op}: segments must be a list of Segment, got {type(segments).__name__}")
    found = []
    for i, segment in enumerate(segments):
        if type(segment) is not Segment:
            require(op, Segment, **{f"segments[{i}]": segment})
        owner, required = f"segments[{i}].", ("causal", "nz", "cache" if segment.k is None else "k")
        members = _checked(op, owner, segment._asdict(), required, q)
        if segment.block_table is not None or segment.indices is not None:
            _declare_strips(op, owner, members, ("k", "v", "k_rope"))
        found.append(members)
    return found


def _value_width(members: Members, q: Tensor, k: str, v: str) -> Sequence[int]:
    """Returns the last axis of the result. C++ refuses the shapes for which this is wrong."""
    if v in members:
        return tuple(members[v].shape)[-1:]
    if k in members:
        heads = sum(members[k].shape[2:3] if "block_table" in members else members[k].shape[1:2])
    else:
        heads = members["key_cache"].latent_dim // max(sum(q.shape[2:3]), 1)
    return (members["value_cache"].latent_dim // max(heads, 1),)


def attend(
    op: str,
    scale: float,
    segments: Sequence[Segment],
    out: Tensor | None,
    lse: Tensor | Literal[False] | None,
    out_dtype: torch.dtype | None,
    softcap: float | None,
    **given: Any,
) -> AttentionState:
    """`given` has the function's other arguments, with its queries first."""
    q, by_head, renamed = given[_REQUIRED[op][0]], _BY_HEAD.get(op), {}
    if by_head is not None:
        for name, member in ((by_head[0], "key_cache"), (by_head[1], "value_cache")):
            if isinstance(given[name], LatentCache):
                given[member], renamed[member] = given.pop(name), name
    members = _checked(op, "", given, _NEVER_NONE[op], q)
    require_number(op, "scale", scale)
    if softcap is not None:
        require_number(op, "softcap", softcap)
        members["softcap"] = float(softcap)
    if type(segments) is not tuple or segments:
        members["segments"] = _segments(op, segments, q)
    shape = tuple(q.shape)
    if by_head is not None:
        if op == "paged_attention":
            _declare_strips(op, "", members, by_head)
        shape = *shape[:2], *_value_width(members, q, by_head[0], by_head[1])
    like = q
    if q.itemsize == 1:
        like = members["q_rope"] if "q_rope" in members else q.new_empty(0, dtype=torch.float32)
    out = output(op, out, out_dtype, like, shape)
    totals: Any = None if lse is False else result(op, "lse", lse, q, shape[:2], torch.float32)
    written = out, totals, members.get("max_logits")
    if renamed:
        with Renamed(op, renamed):
            OPERATORS[op](written, scale=scale, out=out, lse=totals, **members)
    else:
        OPERATORS[op](written, scale=scale, out=out, lse=totals, **members)
    return AttentionState(out, totals)
