"""From the arguments of torch_npu's attention to those of one of latenta's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import (
    allow,
    require,
    require_count,
    require_number,
    require_value_dtype,
)
from latenta._core.library import argument_names
from latenta.cache.nz import STRIP
from latenta.integrations.arguments import require_choice, require_dtype, shape_of
from latenta.integrations.ascend import masks
from latenta.integrations.ascend.layouts import LAYOUTS, OP, Sizes, as_bsnd, as_pages
from latenta.integrations.ascend.masks import Lengths
from latenta.integrations.ascend.plans import by_signature


class Given(NamedTuple):
    """The arguments that matter. Tensors come first, and a `View` names one by its place."""

    query: Tensor
    query_rope: Tensor | None
    key: Tensor
    value: Tensor
    key_rope: Tensor | None
    block_table: Tensor | None
    atten_mask: Tensor | None
    out: Tensor | None
    keys_are_values: bool
    actual_seq_lengths: Sequence[int] | None
    actual_seq_lengths_kv: Sequence[int] | None
    num_heads: int
    num_key_value_heads: int
    scale: float
    pre_tokens: int
    next_tokens: int
    input_layout: str
    sparse_mode: int
    block_size: int
    round_probabilities: bool


class View(NamedTuple):
    """Of a given tensor, from its first element on."""

    source: int
    shape: torch.Size
    strides: tuple[int, ...]
    joins: bool = False  # It is [B, S, N, D], and [B * S, N, D] takes a copy.


class Plan(NamedTuple):
    op: str
    arguments: list[Any]  # Of its schema, but for the views and the LSE
    views: list[tuple[int, View]]  # With their places among those; the output's is the last
    lse_place: int
    sizes: Sizes
    out_shape: list[int]
    out: View  # As [B, S, N, D]
    rows: int  # That belong to a sequence
    layout: str  # Of the inputs
    compressed_mode: int | None  # The sparse mode, if it has such a mask


def _view(source: str, x: Tensor | None, joins: bool = False) -> View | None:
    return None if x is None else View(Given._fields.index(source), x.shape, x.stride(), joins)


def _rows(source: str, x: Tensor, count: int) -> View | None:
    """The first rows of [B, S, N, D]."""
    if min(x.shape[:2]) > 1 and x.stride(0) != x.shape[1] * x.stride(1):
        return _view(source, x, True)
    return _view(source, x.flatten(0, 1)[:count])


@by_signature
def plan_for(*arguments: Any) -> Plan:
    given = Given(*arguments)
    layout, out_layout = _check(given)
    q = as_bsnd("query", given.query, layout, given.num_heads)
    k, v, rope = _keys(given, layout)
    lengths = _lengths(given, layout, q.shape[:2], k)
    count, sizes = sum(lengths.rows), Sizes._make((*q.shape[:3], v.shape[3]))
    mode, mask = given.sparse_mode, given.atten_mask
    if sizes.S == 1 and rope is None and "T" not in layout:
        # Ascend decodes these with another kernel, which knows only a full mask.
        mask = mask if mode <= 1 else None
        mode = 0 if mask is None else 1
    named = masks.options_for(mode, mask, given.pre_tokens, given.next_tokens, lengths, q.device)
    named["hide"] = _view("atten_mask", named.get("hide"))
    named |= {"scale": given.scale, "round_probabilities": given.round_probabilities}
    named |= dict.fromkeys(("batch_invariant", "integer_products"), False)
    named["q"] = named["q_latent"] = _rows("query", q, count)
    if given.query_rope is not None:
        q_rope = as_bsnd("query_rope", given.query_rope, layout, sizes.N)
        shape_of(OP, "query_rope", q_rope, "B, S, N, R", *sizes[:3])
        named["q_rope"] = _rows("query_rope", q_rope, count)
    op, keys = _operator(given, lengths, k, v, rope, "T" in layout)

    shape = sizes.of(out_layout)
    out = q.new_empty(shape, device="meta") if given.out is None else given.out
    shape_of(OP, "out[0]", out, ", ".join(out_layout), *shape)
    out = as_bsnd("out[0]", out, out_layout, sizes.N)
    named |= keys | {"out": _rows("out", out, count)}
    names = argument_names(op)
    views = [(i, named[x]) for i, x in enumerate(names) if isinstance(named.get(x), View)]
    views.sort(key=lambda each: names[each[0]] == "out")
    whole = View(Given._fields.index("out"), out.shape, out.stride())
    operands = [named.get(x) for x in names]
    return Plan(
        op,
        operands,
        views,
        names.index("lse"),
        sizes,
        shape,
        whole,
        count,
        layout,
        mode if mode >= 2 and mask is not None else None,
    )


def _check(given: Given) -> tuple[str, str]:
    require(OP, Tensor, query=given.query, key=given.key, value=given.value)
    allow(OP, Tensor, query_rope=given.query_rope, key_rope=given.key_rope)
    require_value_dtype(OP, "query", given.query.dtype)
    require_dtype(OP, given.query.dtype, key=given.key, value=given.value)
    if (given.query_rope is None) != (given.key_rope is None):
        raise ValueError(f"{OP}: query_rope and key_rope must come together, got only one")
    require_choice(OP, "input_layout", given.input_layout, LAYOUTS)
    require_choice(OP, "sparse_mode", given.sparse_mode, range(5))
    require_count(OP, 1, num_heads=given.num_heads)
    require_count(OP, 0, num_key_value_heads=given.num_key_value_heads)
    require_number(OP, "scale", given.scale)
    require(OP, int, pre_tokens=given.pre_tokens, next_tokens=given.next_tokens)
    require(OP, bool, round_probabilities=given.round_probabilities)
    return LAYOUTS[given.input_layout]


def _keys(given: Given, layout: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Keys, values and rope, as [B or pages, rows, N, D]."""
    heads = given.num_key_value_heads or given.num_heads

    def view(name: str, x: Tensor) -> Tensor:
        if given.block_table is None:
            return as_bsnd(name, x, layout, heads)
        if (x.dim() == 5) != (given.key.dim() == 5):
            raise ValueError(f"{OP}: {name} must be in the NZ layout exactly when key is")
        return as_pages(name, x, heads, given.block_size)

    k, v = view("key", given.key), view("value", given.value)
    rope = None if given.key_rope is None else view("key_rope", given.key_rope)
    for name, x in (("value", v), ("key_rope", rope)):
        if x is not None:
            shape_of(OP, name, x, "B, S, N, D", *k.shape[:3])
    return k, v, rope


def _lengths(given: Given, layout: str, shape: torch.Size, k: Tensor) -> Lengths:
    (batch, each), name, listed = shape, "actual_seq_lengths", given.actual_seq_lengths
    rows = queries = masks.from_sums(name, listed, each) if "T" in layout else [each] * batch
    if "T" not in layout and listed is not None and (each != 1 or given.query_rope is not None):
        queries = masks.for_each(name, listed, batch, each)

    count, room, name, listed = len(rows), k.shape[1], f"{name}_kv", given.actual_seq_lengths_kv
    if given.block_table is not None:
        tables, columns = shape_of(OP, "block_table", given.block_table, "B, pages")
        if tables < count:
            raise ValueError(f"{OP}: block_table must have {count} rows, got {tables}")
        keys = masks.for_each(name, listed, count, columns * room)
    elif "T" not in layout:
        keys = [room] * count if listed is None else masks.for_each(name, listed, count, room)
    elif len(keys := masks.from_sums(name, listed, room)) != count:
        raise ValueError(f"{OP}: {name} must have {count} entries, got {len(keys)}")
    return Lengths(rows, queries, keys)


def _operator(
    given: Given, lengths: Lengths, k: Tensor, v: Tensor, rope: Tensor | None, is_packed: bool
) -> tuple[str, dict[str, Any]]:
    """The one that reads such keys, and its arguments for them."""
    counts = torch.tensor(lengths.keys, dtype=torch.int64, device=k.device)
    named: dict[str, Any] = {"cu_seqlens_q": masks.offsets_of(lengths.rows, k.device)}
    parts = {"key": k, "value": v} | ({} if rope is None else {"key_rope": rope})

    def views(*names: str) -> dict[str, Any]:
        return named | {
            name: _view(*part) for name, part in zip(names, parts.items(), strict=False)
        }

    if given.block_table is None:
        if is_packed:
            parts = {name: x[0, : sum(lengths.keys)] for name, x in parts.items()}
            named["cu_seqlens_k"] = masks.offsets_of(lengths.keys, k.device)
        else:
            parts, named["k_lens"] = {name: x.transpose(1, 2) for name, x in parts.items()}, counts
        return "varlen_attention", views("k", "v", "k_rope")

    nz, table = given.key.dim() == 5, given.block_table[: len(counts)]
    named |= {"block_table": _view("block_table", table), "seq_lens": counts, "nz": nz}
    if all(count == 1 for count in lengths.rows):
        named["cu_seqlens_q"] = None
    if rope is None or k.shape[2] != 1 or not given.keys_are_values:
        return "paged_attention", views("k_cache", "v_cache", "rope_cache")
    parts, named["entry"] = {"key": k[:, :, 0], "key_rope": rope[:, :, 0]}, [STRIP] if nz else None
    return "mla_decode", views("cache_latent", "cache_rope")
