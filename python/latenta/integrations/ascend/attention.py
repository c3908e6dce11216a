"""torch_npu's attention, and its merge of attention states."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.arguments import (
    Renamed,
    allow,
    refuse_given,
    require,
    require_choice,
    require_dtype,
    require_items,
    require_one_device,
    shape_of,
)
from latenta.backends.dispatch import ENTRIES
from latenta.integrations.ascend.attention_operands import Given, operands_of
from latenta.integrations.ascend.layouts import (
    LAYOUTS,
    OP,
    Sizes,
    as_bsnd,
    first_rows,
    sizes_of,
    value_width,
)

# The operators' names for the arguments
_NAMES = {
    **dict.fromkeys(("q", "q_latent"), "query"),
    **dict.fromkeys(("k", "k_cache", "cache.latent", "the cache"), "key"),
    **dict.fromkeys(("v", "v_cache"), "value"),
    **dict.fromkeys(("k_rope", "rope_cache", "cache.rope"), "key_rope"),
    "q_rope": "query_rope",
    "hide": "atten_mask",
}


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
    require(OP, bool, softmax_lse_flag=softmax_lse_flag)
    require(OP, int, inner_precise=inner_precise, antiquant_mode=antiquant_mode)
    require(
        OP, int, key_antiquant_mode=key_antiquant_mode, value_antiquant_mode=value_antiquant_mode
    )
    allow(OP, Tensor, workspace=workspace)
    if out is not None and (not isinstance(out, list | tuple) or len(out) != 2):
        raise TypeError(f"{OP}: out must be a list of two tensors, got {type(out).__name__}")
    tensors: list[Any] = [query, query_rope, key, value, key_rope, block_table, atten_mask]
    options: tuple[Any, ...] = (
        _listed("actual_seq_lengths", actual_seq_lengths),
        _listed("actual_seq_lengths_kv", actual_seq_lengths_kv),
        num_heads,
        num_key_value_heads,
        scale,
        pre_tokens,
        next_tokens,
        input_layout,
        sparse_mode,
        block_size,
        round_probabilities,
    )
    if torch.compiler.is_compiling():
        named = {"num_heads": num_heads, "num_key_value_heads": num_key_value_heads}
        results = out or unwritten_results(
            query,
            key,
            value,
            input_layout=input_layout,
            block_table=block_table,
            softmax_lse_flag=softmax_lse_flag,
            **named,
        )
        _untraced(tensors, results[0], results[1] if softmax_lse_flag else None, *options)
        return results[0], results[1]
    return _attend(Given(*tensors, *options), softmax_lse_flag, out)


def _attend(given: Given, has_lse: bool, out: Sequence[Any] | None) -> tuple[Tensor, Tensor]:
    op, named, sizes, count = operands_of(given)
    (layout, out_layout), (batch, rows, heads, _) = LAYOUTS[given.input_layout], sizes
    results = _results(given.query, sizes, layout, out_layout, has_lse, out)
    whole = as_bsnd("out[0]", results[0], out_layout, heads)
    is_view = min(batch, rows) <= 1 or whole.stride(0) == rows * whole.stride(1)
    values = first_rows(whole if is_view else whole.new_empty(whole.shape), count)
    lse: Any = values.new_empty(count, heads, dtype=torch.float32) if has_lse else None
    named |= {"out": values, "lse": lse}
    with Renamed(OP, _NAMES):
        ENTRIES[op]((values, lse), **named)
    if not is_view:
        whole.copy_(values.view(whole.shape))
    elif count < batch * rows:
        whole[count:] = 0
    if has_lse:
        if is_view and count < batch * rows:
            lse = pad(lse, (0, 0, 0, rows - count), value=math.inf)
        lse = lse[..., None] if "T" in layout else lse.view(batch, rows, heads, 1).transpose(1, 2)
        results[1].copy_(lse).nan_to_num_(math.nan, math.inf, math.inf)
    return results


# The operands depend on strides, which a compiler may change, so they are made when the graph runs.
@torch.library.custom_op(
    "latenta_ascend::attend",
    mutates_args=("out", "lse"),
    schema="(Tensor?[] inputs, Tensor(a!) out, Tensor(b!)? lse, SymInt[]? lengths, "
    "SymInt[]? lengths_kv, int heads, int key_heads, float scale, int before, int after, "
    "str layout, int sparse_mode, int page_size, bool rounded) -> ()",
)
def _untraced(inputs: list[Any], out: Tensor, lse: Tensor | None, *options: Any) -> None:
    _attend(Given(*inputs, *options), lse is not None, (out, lse))


def _listed(name: str, lengths: Any) -> Any:
    """An array of any library would do on Ascend too."""
    lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if lengths is not None:
        require_items(OP, name, lengths, int)
    return lengths


npu_fused_infer_attention_score.out = npu_fused_infer_attention_score  # type: ignore[attr-defined]


def _npu_fused_infer_attention_score_get_max_workspace(
    query: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Empty: scratch memory comes from PyTorch's allocator."""
    require(f"_{OP}_get_max_workspace", Tensor, query=query)
    return query.new_empty(0, dtype=torch.uint8)


def _results(
    query: Tensor,
    sizes: Sizes,
    layout: str,
    out_layout: str,
    has_lse: bool,
    given: Sequence[Tensor] | None,
) -> tuple[Tensor, Tensor]:
    axes, shape = "TN" if "T" in layout else "BNS", sizes.of(out_layout)
    lse_shape = [*sizes.of(axes), 1] if has_lse else [0]
    if given is None:
        return query.new_empty(shape), query.new_empty(lse_shape, dtype=torch.float32)
    shape_of(OP, "out[0]", given[0], ", ".join(out_layout), *shape)
    written = {"out[0]": given[0]}
    if has_lse:
        shape_of(OP, "out[1]", given[1], ", ".join(f"{axes}1"), *lse_shape)
        require_dtype(OP, torch.float32, **{"out[1]": given[1]})
        written["out[1]"] = given[1]
    require_one_device(OP, query=query, **written)
    for name, x in written.items():  # PyTorch writes these, after the operator has run.
        if any(size > 1 and step == 0 for size, step in zip(x.shape, x.stride(), strict=True)):
            raise ValueError(f"{OP}: {name} must not be an expanded view, got strides {x.stride()}")
    return given[0], given[1]


def unwritten_results(
    query: Tensor, key: Tensor, value: Tensor, **given: Any
) -> tuple[Tensor, Tensor]:
    """Those of a call with these arguments, for tracing."""
    layout, out_layout = LAYOUTS[given.get("input_layout", "BSH")]
    heads = given.get("num_heads", 1)
    key_heads = given.get("num_key_value_heads") or heads
    width = value_width(value, layout, key_heads, given.get("block_table") is not None)
    batch, rows = sizes_of(as_bsnd("query", query, layout, heads))[:2]
    sizes = Sizes(batch, rows, heads, width)
    return _results(query, sizes, layout, out_layout, given.get("softmax_lse_flag", False), None)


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
    for name, states in (("lse", lse), ("local_out", local_out)):
        require_items(
            op,
            name,
            states.unbind() if isinstance(states, Tensor) and states.dim() else states,
            Tensor,
        )
    if not len(lse) == len(local_out) > 0:
        raise ValueError(
            f"{op}: lse and local_out must hold the same number of states, and at least one, got "
            f"{len(lse)} and {len(local_out)}"
        )
    rows, width = shape_of(op, "local_out[0]", local_out[0], "rows, D")
    for i in range(len(lse)):
        shape_of(op, f"local_out[{i}]", local_out[i], "rows, D", rows, width)
        shape_of(op, f"lse[{i}]", lse[i], "rows", rows)
    heads = math.gcd(int(rows), 128)  # Rows that go together cost less.
    shape = rows // heads, heads, width
    outs, lses = [x.view(*shape) for x in local_out], [x.view(*shape[:2]) for x in lse]
    out, merged = local_out[0].new_empty(rows, width), lse[0].new_empty(rows)
    state = out.view(*shape), merged.view(*shape[:2])
    with Renamed(op, {"outs": "local_out", "out": "local_out[0]", "lses": "lse"}):
        ENTRIES["merge_states"](state, outs=outs, lses=lses, out=state[0], lse=state[1])
    return out, merged if update_type else None
