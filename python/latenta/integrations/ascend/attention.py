"""torch_npu's attention, and its merge of attention states."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta.backends.dispatch import ENTRIES
from latenta.integrations.arguments import refuse_given, require_choice, require_dtype, shape_of
from latenta.integrations.ascend import masks
from latenta.integrations.ascend.attention_plan import Plan, plan_for
from latenta.integrations.ascend.layouts import LAYOUTS, OP, Sizes, as_bsnd, value_width
from latenta.integrations.ascend.plans import by_signature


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
    if out is not None and (not isinstance(out, list | tuple) or len(out) != 2):
        raise TypeError(f"{OP}: out must be a list of two tensors, got {type(out).__name__}")
    tensors = [query, query_rope, key, value, key_rope, block_table, atten_mask, out and out[0]]
    options = (
        _listed(actual_seq_lengths),
        _listed(actual_seq_lengths_kv),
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
        _untraced(tensors[:-1], results[0], results[1] if softmax_lse_flag else None, *options)
        return results[0], results[1]
    return _attend(tensors, options, softmax_lse_flag, out)


def _attend(
    tensors: list[Any], options: Sequence[Any], has_lse: bool, out: Sequence[Any] | None
) -> tuple[Tensor, Tensor]:
    """The first two are the fields of `Given`."""
    query, query_rope, key, value, _, _, mask, _ = tensors
    plan = plan_for(*tensors, query_rope is not None and _is_same(key, value), *options)
    if plan.compressed_mode is not None:
        masks.check_values(plan.compressed_mode, mask)
    results = _results(query, plan.out_shape, plan.sizes, plan.layout, has_lse, out)
    tensors[-1] = results[0]
    _run(plan, tensors, results[1] if has_lse else None)
    return results


# A plan holds strides, which a compiler may change, so it is made when the graph runs.
@torch.library.custom_op(
    "latenta_ascend::attend",
    mutates_args=("out", "lse"),
    schema="(Tensor?[] inputs, Tensor(a!) out, Tensor(b!)? lse, SymInt[]? lengths, "
    "SymInt[]? lengths_kv, int heads, int key_heads, float scale, int before, int after, "
    "str layout, int sparse_mode, int page_size, bool rounded) -> ()",
)
def _untraced(inputs: list[Tensor | None], out: Tensor, lse: Tensor | None, *options: Any) -> None:
    _attend([*inputs, out], options, lse is not None, (out, lse))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_set_to(b))


def _listed(lengths: Any) -> Any:
    """An array of any library would do on Ascend too."""
    return lengths.tolist() if hasattr(lengths, "tolist") else lengths


def _run(plan: Plan, tensors: list[Any], lse_out: Tensor | None) -> None:
    arguments, (batch, rows, heads, _) = plan.arguments.copy(), plan.sizes
    for place, (source, shape, strides, joins) in plan.views:
        view = tensors[source].as_strided(shape, strides)
        arguments[place] = view = view.flatten(0, 1) if joins else view
    lse = arguments[plan.lse_place] = view.new_empty(plan.rows, heads, dtype=torch.float32)
    ENTRIES[plan.op](*arguments)
    if joins or plan.rows < batch * rows:  # Those of the output, which is the last view
        whole = tensors[source].as_strided(plan.out.shape, plan.out.strides)
        if joins:
            whole.copy_(view.view(whole.shape))
        else:
            whole[0, plan.rows :] = 0
            lse = pad(lse, (0, 0, 0, rows - plan.rows), value=math.inf)
    if lse_out is not None:
        lse = (
            lse[..., None]
            if lse_out.dim() == 3
            else lse.view(batch, rows, heads, 1).transpose(1, 2)
        )
        lse_out.copy_(lse).nan_to_num_(math.nan, math.inf, math.inf)


npu_fused_infer_attention_score.out = npu_fused_infer_attention_score  # type: ignore[attr-defined]


def _npu_fused_infer_attention_score_get_max_workspace(
    query: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Empty: scratch memory comes from PyTorch's allocator."""
    return query.new_empty(0, dtype=torch.uint8)


def _results(
    query: Tensor,
    shape: list[int],
    sizes: Sizes,
    layout: str,
    has_lse: bool,
    given: Sequence[Tensor] | None,
) -> tuple[Tensor, Tensor]:
    axes = "TN" if "T" in layout else "BNS"
    lse_shape = [*sizes.of(axes), 1] if has_lse else [0]
    if given is None:
        return query.new_empty(shape), query.new_empty(lse_shape, dtype=torch.float32)
    if has_lse:
        shape_of(OP, "out[1]", given[1], ", ".join(f"{axes}1"), *lse_shape)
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
    batch, rows = as_bsnd("query", query, layout, heads).shape[:2]
    sizes = Sizes(batch, rows, heads, width)
    return _results(
        query, sizes.of(out_layout), sizes, layout, given.get("softmax_lse_flag", False), None
    )


def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Merges attention states; an infinite LSE marks an empty one, and the LSE of none is -inf.

    Args:
        lse, local_out: float32 [rows], and [rows, D], for each state.
        update_type: 1 to get the merged LSE too, or 0 to get None.
    """
    if not len(lse) == len(local_out) > 0:
        raise ValueError(
            "npu_attention_update: lse and local_out must hold the same number of states, and at "
            f"least one, got {len(lse)} and {len(local_out)}"
        )
    shape = _shape_of_states(*local_out, *lse, update_type)
    outs, lses = [x.view(*shape) for x in local_out], [x.view(*shape[:2]) for x in lse]
    out, merged = local_out[0].new_empty(local_out[0].shape), lse[0].new_empty(lse[0].shape)
    ENTRIES["merge_states"](outs, lses, out.view(*shape), merged.view(*shape[:2]))
    return out, merged if update_type else None


@by_signature
def _shape_of_states(*given: Any) -> tuple[int, int, int]:
    """As tokens, heads and width. It is given the outputs, the LSEs and the type."""
    op, count = "npu_attention_update", len(given) // 2
    require_choice(op, "update_type", given[-1], (0, 1))
    rows, width = shape_of(op, "local_out[0]", given[0], "rows, D")
    for i in range(count):
        shape_of(op, f"local_out[{i}]", given[i], "rows, D", rows, width)
        shape_of(op, f"lse[{i}]", given[count + i], "rows", rows)
    heads = math.gcd(int(rows), 128)  # Rows that go together cost less.
    return rows // heads, heads, width
