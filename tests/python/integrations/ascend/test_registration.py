"""A model that calls `torch.ops._C_ascend` and `torch.ops.npu`, as it would on Ascend."""

import sys

import pytest
import torch

import latenta
from ascend_calls import COMPRESSED_MASK, C, H, preprocess_call
from latenta.integrations import ascend
from latenta.models.synthetic import Random
from support import assert_same_bits


@pytest.fixture(scope="module", autouse=True)
def registered():
    ascend.register()


def step(custom, npu, given, w_uv):
    q, latent, q_rope, rope, _ = custom.mla_preprocess(**given)
    keys = latent[:, None]
    options = {
        "query_rope": q_rope,
        "key_rope": rope[:, None],
        "num_heads": H,
        "num_key_value_heads": 1,
    }
    options |= {
        "block_table": torch.tensor([[0, 1]]),
        "block_size": 16,
        "input_layout": "TND",
        "scale": 0.1,
    }
    options |= {"actual_seq_lengths": [20], "actual_seq_lengths_kv": [19], "softmax_lse_flag": True}
    first = npu.npu_fused_infer_attention_score(q, keys, keys, **options)
    options |= {"sparse_mode": 3, "atten_mask": COMPRESSED_MASK}
    workspace = npu._npu_fused_infer_attention_score_get_max_workspace(q, keys, keys, **options)
    second = [torch.empty_like(x) for x in first]
    npu.npu_fused_infer_attention_score.out(
        q, keys, keys, **options, workspace=workspace, out=second
    )
    lses, outs = (
        [x[1].flatten() for x in (first, second)],
        [x[0].flatten(0, 1) for x in (first, second)],
    )
    merged, none = npu.npu_attention_update(lses, outs, 0)
    assert none is None
    values = q.new_empty(20, H, 32)
    custom.batch_matmul_transpose(merged.view(20, H, C), w_uv, values, "NZ")
    table = latenta.rope_table(20, 32).bfloat16()
    turned = npu.npu_mrope(
        torch.arange(20), values.flatten(1), values[:, 0], table, 32, rotary_mode="interleave"
    )
    return *turned, latent


OPERATORS, FUNCTIONS = (torch.ops._C_ascend, torch.ops.npu), (ascend, ascend)


@pytest.mark.parametrize(
    ("spaces", "backend"),
    [(OPERATORS, None), (OPERATORS, "aot_eager"), (FUNCTIONS, "aot_eager")],
    ids=["operators", "compiled operators", "compiled functions"],
)
def test_the_operators_are_the_functions(kernels, spaces, backend):
    def results(function, *spaces):
        given, _ = preprocess_call(Random(), "per_tensor_quant_asymm", "nzcache")
        return *function(*spaces, given, Random().normal(H, 2, C, 16)), given["kv_cache_out0"]

    function = step if backend is None else torch.compile(step, fullgraph=True, backend=backend)
    got = results(function, *spaces)
    assert set(kernels) == {
        "mla_preprocess",
        "mla_decode",
        "merge_states",
        "bmm_transpose",
        "mrope",
    }
    assert_same_bits(got, results(step, *FUNCTIONS))


def test_inductor_keeps_the_places_of_views():
    def attend(x, caches):
        q, k, v = (x * 2).split([4, 1, 1], 1)
        lengths = {"actual_seq_lengths": [4, 9], "actual_seq_lengths_kv": [4, 9]}
        options = {"num_heads": 4, "num_key_value_heads": 1, "input_layout": "TND_NTD"}
        out, _ = ascend.npu_fused_infer_attention_score(q, k, v, **options, **lengths)
        pages = torch.tensor([[1, 0]]), torch.tensor([20])
        return out + 1, latenta.paged_attention(q[3:4], *(caches * 2), *pages, scale=0.2).out

    inputs = Random().normal(10, 6, 16), Random().normal(2, 2, 1, 1, 16, 16)
    assert_same_bits(torch.compile(attend, fullgraph=True)(*inputs), attend(*inputs))


def test_the_schemas_have_the_makers_names_and_order():
    def names(op):
        return " ".join(argument.name for argument in op.default._schema.arguments)

    assert names(torch.ops._C_ascend.mla_preprocess) == (
        "hiddenState wdqkv descale0 gamma1 beta1 wuq descale1 gamma2 cos sin wuk kv_cache "
        "kv_cache_rope slotmapping quant_scale0 quant_offset0 bias0 quant_scale1 quant_offset1 "
        "bias1 ctkv_scale q_nope_scale cache_mode quant_mode enable_inner_out q_out0 "
        "kv_cache_out0 q_out1 kv_cache_out1 inner_out"
    )
    assert (
        names(torch.ops._C_ascend.batch_matmul_transpose)
        == "tensor_a tensor_b tensor_c format_mode quant_mode"
    )
    assert (
        names(torch.ops.npu.npu_mrope)
        == "positions query key cos_sin_cache head_size mrope_section rotary_mode cache_mode"
    )
    assert names(torch.ops.npu.npu_attention_update) == "lse local_out update_type"
    assert ascend.register() == []


def test_it_is_opt_in_and_leaves_a_real_operator_alone(run):
    script = """
import torch
from latenta.integrations import ascend
assert not hasattr(torch.ops.npu, "npu_attention_update")
real = torch.library.Library("npu", "DEF")
real.define("npu_mrope() -> int")
real.impl("npu_mrope", lambda: 7, "CompositeImplicitAutograd")
print(len(ascend.register()), torch.ops.npu.npu_mrope())
"""
    assert run(sys.executable, "-c", script).split()[-2:] == ["5", "7"]
