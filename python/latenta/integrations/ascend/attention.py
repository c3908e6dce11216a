"""torch_npu's attention, and its merge of attention states."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import require, require_count, require_value_dtype
from latenta._core.types import AttentionState
from latenta.cache.paged import LatentCache
from latenta.integrations.arguments import refuse_given, require_choice, require_dtype, shape_of
from latenta.integrations.ascend import masks
from latenta.integrations.ascend.layouts import LAYOUTS, OP, Sizes, as_bsnd, as_pages, value_width
from latenta.integrations.ascend.masks import Lengths
from latenta.ops.attention import merge_states, mla_decode, paged_attention, varlen_attention


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Sequence[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    round_probabilities: bool = True,
    out: Sequence[Tensor] | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE, which is empty without `softmax_lse_flag`.

    The LSE is [T, N, 1] in a packed layout, and else [B, N, S, 1]. A row without a key, or past the
    lengths, is (0, +inf). `pse_shift`, padding sizes, shared prefixes and all scales and offsets of
    quantisation are refused; `inner_precise`, the antiquant modes and `workspace` change no result.

    Args:
        key, value: In the queries' layout. With `block_table` they are [pages, P, N * D],
            [pages, N, P, D], or in NZ [pages, N, strips, P, 32 bytes].
        actual_seq_lengths, actual_seq_lengths_kv: Lists. In a packed layout they are sums without
            a leading 0, but for the keys' beside a `block_table`.
        query_rope, key_rope: Further channels, in the layouts of `query` and `key`.
        sparse_mode: 0 for no mask, or a full one; 1 for a full one; 2 and 3 for causal from the top
            left and the bottom right; 4 for a band of `pre_tokens` and `next_tokens` around that.
        atten_mask: Where it is 1, a key is hidden. Modes 2 to 4 take triu(ones(2048, 2048), 1).
        out: Tensors for the two results. `npu_fused_infer_attention_score.out` is this function.
    """
    refuse_given(
        OP,
        pse_shift=pse_shift,
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        key_antiquant_scale=key_antiquant_scale,
        key_antiquant_offset=key_antiquant_offset,
        value_antiquant_scale=value_antiquant_scale,
        value_antiquant_offset=value_antiquant_offset,
        query_padding_size=query_padding_size,
        kv_padding_size=kv_padding_size,
        key_shared_prefix=key_shared_prefix,
        value_shared_prefix=value_shared_prefix,
        actual_shared_prefix_len=actual_shared_prefix_len,
        key_rope_antiquant_scale=key_rope_antiquant_scale,
    )
    require_choice(OP, "input_layout", input_layout, LAYOUTS)
    require_count(OP, 1, num_heads=num_heads)
    require_count(OP, 0, num_key_value_heads=num_key_value_heads)
    layout, out_layout = LAYOUTS[input_layout]
    key_heads, is_packed = num_key_value_heads or num_heads, "T" in layout
    if (query_rope is None) != (key_rope is None):
        raise ValueError(f"{OP}: query_rope and key_rope must come together, got only one")
    q = as_bsnd("query", query, layout, num_heads)
    require_value_dtype(OP, "query", q.dtype)
    require(OP, Tensor, key=key, value=value)
    require_dtype(OP, q.dtype, key=key, value=value)
    batch, rows = q.shape[:2]
    if is_packed:
        queries = masks.from_sums("actual_seq_lengths", actual_seq_lengths, rows)
    elif actual_seq_lengths is None or (rows == 1 and query_rope is None):
        queries = [rows] * batch
    else:
        queries = masks.for_each("actual_seq_lengths", actual_seq_lengths, batch, rows)
    used = sum(queries) if is_packed else batch * rows

    keys = _Keys(key, value, key_rope, layout, key_heads, block_table, block_size)
    key_lengths = keys.lengths(actual_seq_lengths_kv, len(queries), is_packed)
    lengths = Lengths(queries if is_packed else [rows] * batch, queries, key_lengths)
    if rows == 1 and query_rope is None and not is_packed and sparse_mode in range(5):
        # Ascend decodes these with another kernel, which knows only a full mask.
        atten_mask = atten_mask if sparse_mode <= 1 else None
        sparse_mode = 0 if atten_mask is None else 1
    options = masks.options_for(sparse_mode, atten_mask, pre_tokens, next_tokens, lengths, q.device)

    sizes = Sizes(batch, rows, num_heads, keys.v.shape[3])
    results = _results(query, sizes, out_layout, softmax_lse_flag, out)
    state = as_bsnd("out[0]", results[0], out_layout, num_heads)
    flat = state.flatten(0, 1)  # A copy, if the layout keeps a sequence's rows apart
    lse = q.new_empty(batch * rows, num_heads, dtype=torch.float32)
    inputs = [q.flatten(0, 1), None, flat, lse]
    if query_rope is not None:
        inputs[1] = as_bsnd("query_rope", query_rope, layout, num_heads).flatten(0, 1)
    if used < batch * rows:
        flat[used:], lse[used:] = 0, math.inf
        inputs = [x if x is None else x[:used] for x in inputs]
    options |= {"scale": scale, "round_probabilities": round_probabilities}
    keys.attend(*inputs[:2], lengths, is_packed, options | {"out": inputs[2], "lse": inputs[3]})  # type: ignore[arg-type, call-arg]
    if min(batch, rows) > 1 and state.stride(0) != rows * state.stride(1):
        state.copy_(flat.view(state.shape))
    if softmax_lse_flag:
        found = lse[..., None] if is_packed else lse.view(batch, rows, num_heads, 1).transpose(1, 2)
        results[1].copy_(found).nan_to_num_(math.nan, math.inf, math.inf)
    return results


npu_fused_infer_attention_score.out = npu_fused_infer_attention_score  # type: ignore[attr-defined]


def _npu_fused_infer_attention_score_get_max_workspace(
    query: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Empty: scratch memory comes from PyTorch's allocator."""
    return query.new_empty(0, dtype=torch.uint8)


def _results(
    query: Tensor, sizes: Sizes, layout: str, has_lse: bool, given: Sequence[Tensor] | None
) -> tuple[Tensor, Tensor]:
    shape = sizes.of(layout)
    lse_shape = [*sizes.of("TN" if "T" in layout else "BNS"), 1] if has_lse else [0]
    if given is None:
        return query.new_empty(shape), query.new_empty(lse_shape, dtype=torch.float32)
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise TypeError(f"{OP}: out must be a list of two tensors, got {type(given).__name__}")
    shape_of(OP, "out[0]", given[0], ", ".join(layout), *shape)
    if has_lse:
        shape_of(OP, "out[1]", given[1], "T, N, 1" if "T" in layout else "B, N, S, 1", *lse_shape)
        require_dtype(OP, torch.float32, **{"out[1]": given[1]})
    return given[0], given[1]


def unwritten_results(
    query: Tensor, key: Tensor, value: Tensor, **given: Any
) -> tuple[Tensor, Tensor]:
    """Those of a call with these arguments, for tracing."""
    layout, out_layout = LAYOUTS[given.get("input_layout", "BSH")]
    heads = given.get("num_heads", 1)
    key_heads = given.get("num_key_value_heads") or heads
    width = value_width(value, layout, key_heads, given.get("block_table") is not None)
    sizes = Sizes(*as_bsnd("query", query, layout, heads).shape[:3], width)
    return _results(query, sizes, out_layout, given.get("softmax_lse_flag", False), None)


class _Keys:
    """Keys, values and rope as [B or pages, rows, N, D], and the operator that reads them."""

    def __init__(
        self,
        key: Tensor,
        value: Tensor,
        rope: Tensor | None,
        layout: str,
        heads: int,
        table: Tensor | None,
        page_size: int,
    ) -> None:
        def view(name: str, x: Tensor) -> Tensor:
            if table is None:
                return as_bsnd(name, x, layout, heads)
            if (x.dim() == 5) != (key.dim() == 5):
                raise ValueError(f"{OP}: {name} must be in the NZ layout exactly when key is")
            return as_pages(name, x, heads, page_size)

        self.given, self.table, self.k = (key, value, rope), table, view("key", key)
        self.v = self.k if value is key else view("value", value)
        self.rope = None if rope is None else view("key_rope", rope)

    def lengths(self, given: Sequence[int] | None, count: int, is_packed: bool) -> list[int]:
        name, room = "actual_seq_lengths_kv", self.k.shape[1]
        if self.table is not None:
            tables, columns = shape_of(OP, "block_table", self.table, "B, pages")
            if tables < count:
                raise ValueError(f"{OP}: block_table must have {count} rows, got {tables}")
            self.table = self.table if tables == count else self.table[:count]
            return masks.for_each(name, given, count, columns * room)
        if not is_packed:
            return [room] * count if given is None else masks.for_each(name, given, count, room)
        if len(lengths := masks.from_sums(name, given, room)) != count:
            raise ValueError(f"{OP}: {name} must have {count} entries, got {len(lengths)}")
        return lengths

    def attend(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        lengths: Lengths,
        is_packed: bool,
        options: dict[str, Any],
    ) -> AttentionState:
        k, v, rope, device = self.k, self.v, self.rope, q.device
        if self.table is None:
            offsets, keys = masks.offsets_of(lengths.rows, device), sum(lengths.keys)
            k, v, rope = (
                x if x is None else x[0, :keys] if is_packed else x.transpose(1, 2)  # type: ignore[assignment]
                for x in (k, v, rope)
            )
            options |= {"q_rope": q_rope, "k_rope": rope}
            if is_packed:
                return varlen_attention(
                    q, k, v, offsets, masks.offsets_of(lengths.keys, device), **options
                )
            counts = torch.tensor(lengths.keys, dtype=torch.int64, device=device)
            return varlen_attention(q, k, v, offsets, None, k_lens=counts, **options)

        pages = self.table, torch.tensor(lengths.keys, dtype=torch.int64, device=device)
        if any(count != 1 for count in lengths.rows):
            options["cu_seqlens_q"] = masks.offsets_of(lengths.rows, device)
        nz = self.given[0].dim() == 5
        if q_rope is not None and rope is not None and k.shape[2] == 1 and _is_same(k, v):
            cache = LatentCache(k[:, :, 0], rope[:, :, 0], nz=nz)
            return mla_decode(q, q_rope, cache, *pages, **options)
        if nz:
            k, v, rope = self.given
        return paged_attention(q, k, v, *pages, q_rope=q_rope, rope_cache=rope, **options)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (not torch.compiler.is_compiling() and a.is_set_to(b))


def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Merges attention states; an infinite LSE marks an empty one, and the LSE of none is -inf.

    Args:
        lse, local_out: float32 [rows], and [rows, D], for each state.
        update_type: 1 to get the merged LSE too, or 0 to get None.
    """
    op = "npu_attention_update"
    require_choice(op, "update_type", update_type, (0, 1))
    if not len(lse) == len(local_out) > 0:
        raise ValueError(
            f"{op}: lse and local_out must hold the same number of states, and at least one, got "
            f"{len(lse)} and {len(local_out)}"
        )
    shape = shape_of(op, "local_out[0]", local_out[0], "rows, D")
    for i, (own, out) in enumerate(zip(lse, local_out, strict=True)):
        shape_of(op, f"lse[{i}]", own, "rows", shape[0])
        shape_of(op, f"local_out[{i}]", out, "rows, D", *shape)
    merged = merge_states([x[None] for x in local_out], [x[None] for x in lse])
    return merged.out[0], merged.lse[0] if update_type else None
