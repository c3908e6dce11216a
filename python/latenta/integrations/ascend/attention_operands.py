"""From the arguments of torch_npu's attention to those of one of latenta's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from latenta.integrations.ascend.layouts import (
    LAYOUTS,
    OP,
    Sizes,
    as_bsnd,
    as_pages,
    first_rows,
    sizes_of,
)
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


def operands_of(given: Given) -> Operands:
    layout = _check(given)
    q = as_bsnd("query", given.query, layout, given.num_heads)
    k, v, rope = _keys(given, layout)
    sizes = Sizes(*sizes_of(q)[:3], v.shape[-1])
    lengths = _lengths(given, layout, sizes, k.shape[-3])
    count = sum(lengths.rows)
    mode, mask = given.sparse_mode, given.atten_mask
    if sizes.S == 1 and rope is None and "T" not in layout:
        # Ascend decodes these with another kernel, which knows only a full mask.
        mask = mask if mode <= 1 else None
        mode = 0 if mask is None else 1
    named = masks.options_for(mode, mask, given.pre_tokens, given.next_tokens, lengths, q.device)
    named |= {"scale": given.scale, "round_probabilities": given.round_probabilities}
    if given.query_rope is not None:
        q_rope = as_bsnd("query_rope", given.query_rope, layout, sizes.N)
        _require_rows_of("query_rope", q_rope, q)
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


def _require_rows_of(name: str, x: Tensor, like: Tensor) -> None:
    shape_of(OP, name, x, "B, S, N, D" if like.dim() == 4 else "S, N, D", *like.shape[:-1])


def _keys(given: Given, layout: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Keys, values and rope, as [B or pages, rows, N, D]."""
    heads = given.num_key_value_heads or given.num_heads

    def view(name: str, x: Tensor) -> Tensor:
        if given.block_table is None:
            return as_bsnd(name, x, layout, heads)
        if (x.dim() == 5) != (given.key.dim() == 5):
            raise ValueError(f"{OP}: {name} must be in the NZ layout exactly when key is")
        return as_pages(name, x, heads, given.block_size)

    k = view("key", given.key)
    is_shared = given.value is given.key or given.key.is_set_to(given.value)
    v = k if is_shared else view("value", given.value)
    rope = None if given.key_rope is None else view("key_rope", given.key_rope)
    for name, x in (("value", v), ("key_rope", rope)):
        if x is not None:
            _require_rows_of(name, x, k)
    return k, v, rope


def _lengths(given: Given, layout: str, sizes: Sizes, room: int) -> Lengths:
    (batch, each), name, listed = sizes[:2], "actual_seq_lengths", given.actual_seq_lengths
    rows = queries = masks.from_sums(name, listed, each) if "T" in layout else [each] * batch
    if "T" not in layout and listed is not None and (each != 1 or given.query_rope is not None):
        queries = masks.for_each(name, listed, batch, each)

    count, name, listed = len(rows), f"{name}_kv", given.actual_seq_lengths_kv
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
    table, device, nz = given.block_table, k.device, given.key.dim() == 5
    named: dict[str, Any] = {"cu_seqlens_q": None}
    if table is None or any(count != 1 for count in lengths.rows):
        named["cu_seqlens_q"] = masks.offsets_of(lengths.rows, device)
    if table is None:
        count = sum(lengths.keys)
        if is_packed:
            named["cu_seqlens_k"] = masks.offsets_of(lengths.keys, device)
        else:
            named["k_lens"] = masks.tensor_of(lengths.keys, device)
        for name, x in (("k", k), ("v", v), ("k_rope", rope)):
            if x is not None and is_packed:
                named[name] = first_rows(x, count)
            elif x is not None:
                named[name] = (x if x.dim() == 4 else x[None]).transpose(1, 2)
        return "varlen_attention", named

    count = len(lengths.keys)
    named["block_table"] = table if table.shape[0] == count else table[:count]
    named["seq_lens"] = masks.tensor_of(lengths.keys, device)
    if rope is None or k.shape[2] != 1 or v is not k:
        return "paged_attention", named | {"k_cache": k, "v_cache": v, "rope_cache": rope, "nz": nz}
    cache = unchecked(LatentCache, latent=k.squeeze(2), rope=rope.squeeze(2), nz=nz)
    return "mla_decode", named | {"cache": cache}
