"""From the arguments of torch_npu's attention to those of one of latenta's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import (
    INDEX_DTYPES,
    require,
    require_choice,
    require_dtype,
    require_number,
    require_one_device,
    require_size,
    require_value_dtype,
    shape_of,
)
from latenta.backends.flattening import unchecked
from latenta.cache.paged import LatentCache
from latenta.integrations.ascend import masks
from latenta.integrations.ascend.layouts import LAYOUTS, OP, Sizes, as_bsnd, as_pages
from latenta.integrations.ascend.masks import Lengths


class Given(NamedTuple):
    """The arguments that matter."""

    query: Tensor
    query_rope: Tensor | None
    key: Tensor
    value: Tensor
    key_rope: Tensor | None
    block_table: Tensor | None
    atten_mask: Tensor | None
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


class Operands(NamedTuple):
    op: str
    named: dict[str, Any]  # The members of its call, but for the results
    sizes: Sizes
    rows: int  # That belong to a sequence


def first_rows(x: Tensor, count: int) -> Tensor:
    """Of [B, S, N, D], as [count, N, D]. That is a copy unless the rows are evenly spaced."""
    return x.flatten(0, 1)[:count]


def operands_of(given: Given) -> Operands:
    layout = _check(given)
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
    named |= {"scale": given.scale, "round_probabilities": given.round_probabilities}
    if given.query_rope is not None:
        q_rope = as_bsnd("query_rope", given.query_rope, layout, sizes.N)
        shape_of(OP, "query_rope", q_rope, "B, S, N, R", *sizes[:3])
        named["q_rope"] = first_rows(q_rope, count)
    op, keys = _operator(given, lengths, k, v, rope, "T" in layout)
    named["q_latent" if op == "mla_decode" else "q"] = first_rows(q, count)
    return Operands(op, named | keys, sizes, count)


def _check(given: Given) -> str:
    """Returns the layout of the inputs."""
    require(OP, Tensor, query=given.query, key=given.key, value=given.value)
    require_one_device(OP, **dict(zip(Given._fields, given[:7], strict=False)))
    require_dtype(OP, INDEX_DTYPES, block_table=given.block_table)
    require_value_dtype(OP, "query", given.query.dtype)
    require_dtype(OP, given.query.dtype, key=given.key, value=given.value)
    if (given.query_rope is None) != (given.key_rope is None):
        raise ValueError(f"{OP}: query_rope and key_rope must come together, got only one")
    require_choice(OP, "input_layout", given.input_layout, LAYOUTS)
    require_choice(OP, "sparse_mode", given.sparse_mode, range(5))
    require_size(OP, 1, num_heads=given.num_heads)
    require_size(OP, 0, num_key_value_heads=given.num_key_value_heads, block_size=given.block_size)
    require_number(OP, "scale", given.scale)
    require(OP, int, pre_tokens=given.pre_tokens, next_tokens=given.next_tokens)
    require(OP, bool, round_probabilities=given.round_probabilities)
    return LAYOUTS[given.input_layout][0]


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
        return named | dict(zip(names, parts.values(), strict=False))

    if given.block_table is None:
        if is_packed:
            parts = {name: x[0, : sum(lengths.keys)] for name, x in parts.items()}
            named["cu_seqlens_k"] = masks.offsets_of(lengths.keys, k.device)
        else:
            parts, named["k_lens"] = {name: x.transpose(1, 2) for name, x in parts.items()}, counts
        return "varlen_attention", views("k", "v", "k_rope")

    nz, table = given.key.dim() == 5, given.block_table[: len(counts)]
    named |= {"block_table": table, "seq_lens": counts}
    if all(count == 1 for count in lengths.rows):
        named["cu_seqlens_q"] = None
    if rope is None or k.shape[2] != 1 or not given.key.is_set_to(given.value):
        return "paged_attention", views("k_cache", "v_cache", "rope_cache") | {"nz": nz}
    cache = unchecked(LatentCache, latent=k[:, :, 0], rope=rope[:, :, 0], nz=nz)
    return "mla_decode", named | {"cache": cache}
