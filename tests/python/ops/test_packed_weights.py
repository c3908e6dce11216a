"""Weights that PreparedWeights has packed give what their matrices give."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from latenta import Fp8Projection, PreparedWeights, Projection, reference
from latenta.models.synthetic import LayerShape, Random
from latenta.weights.projections import matrix_of
from latenta.weights.quantization import to_fp8, to_int8, to_static_int8
from preprocessing import assert_no_worse, run
from support import assert_accurate, assert_same_bits, dtypes, seeds

FORMS = ["plain", "fp8", "fp8 by output", "int8", "static"]


def in_form(form, plain, x):
    if form == "fp8 by output":
        scale = torch.rand(len(plain.weight)) + 0.5
        return Fp8Projection(plain.weight.to(torch.float8_e4m3fn), scale, plain.bias)
    convert = {"fp8": to_fp8, "int8": to_int8, "static": lambda each: to_static_int8(each, x)}
    return convert[form](plain) if form in convert else plain


def packed(projection, dtype):
    outputs, inputs = projection.weight.shape
    weights = Random(dtype).weights(LayerShape(inputs, None, 1, 8, 0, outputs, 0))
    result = PreparedWeights(replace(weights, q_up=projection)).current().q_up
    assert result.weight.dim() == 4
    return result


@settings(max_examples=30)
@given(
    st.sampled_from(FORMS),
    dtypes,
    st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 39, 270]),
    st.sampled_from([4, 124, 256, 1028, 2200]),
    st.sampled_from([64, 192, 320]),
    seeds,
)
def test_project(may_pack, form, dtype, tokens, inputs, outputs, seed):
    random = Random(dtype, seed)
    x, weight = random.normal(tokens, inputs + 3)[:, 3:], random.normal(outputs, inputs)
    weight *= torch.linspace(0.1, 2, inputs).to(dtype)  # So each block has a scale of its own
    projection = in_form(form, Projection(weight, random.normal(outputs)), x)
    prepared = packed(projection, dtype)
    assert_same_bits([matrix_of(prepared)], [projection.weight])
    assert_accurate(latenta.project(x, prepared), reference.project(x, projection))


@pytest.mark.parametrize("tokens", [1, 4, 8, 20])
@pytest.mark.parametrize("layout", ["packed", "by rows", "by columns"])
def test_every_fp8_code_is_exact(may_pack, dtype, tokens, layout):
    """Each output has one code among zeros, at a place of its own."""
    codes, places = torch.arange(256, dtype=torch.uint8), torch.arange(256) * 37 % 128
    weight = torch.zeros(256, 128, dtype=torch.uint8).index_put((torch.arange(256), places), codes)
    weight = weight.view(torch.float8_e4m3fn)
    projection = Fp8Projection(
        weight.T.contiguous().T if layout == "by columns" else weight, torch.ones(2, 1)
    )
    x = torch.arange(1, 129).repeat(tokens, 1).to(dtype)
    got = latenta.project(
        x, packed(projection, dtype) if layout == "packed" else projection, out_dtype=torch.float32
    )
    exact = codes.view(torch.float8_e4m3fn).float() * x[:, places].float()
    torch.testing.assert_close(got, exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", ["plain", "fp8", "int8"])
@pytest.mark.parametrize("tokens", [1, 8, 40])
def test_threads_that_share_a_sum_change_no_bit(set_threads, form, tokens):
    random, results = Random(), []
    x = random.normal(tokens, 5000)
    projection = packed(in_form(form, Projection(random.normal(192, 5000)), x), x.dtype)
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(latenta.project(x, projection, out_dtype=torch.float32))
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize("form", [None, "fp8", "int8"])
@pytest.mark.parametrize(("heads", "nope"), [(2, 112), (4, 64), (8, 120)])
@pytest.mark.parametrize("tokens", [2, 70])
def test_preprocess_with_heads_that_straddle_panels(may_pack, form, heads, nope, tokens):
    random = Random()
    weights = random.weights(LayerShape(200, 128, heads, 48, 16, nope, 16), bias=True)
    weights = weights.quantize(form) if form else weights
    prepared, places = PreparedWeights(weights).current(), torch.arange(tokens)
    assert [x.weight.dim() for x in (prepared.q_down, prepared.q_up, prepared.kv_down)] == [4] * 3
    hidden, rest = random.normal(tokens, 200), (latenta.rope_table(tokens, 16), places, places)
    got = run(latenta.mla_preprocess, hidden, prepared, *rest)
    exact, unfused = (
        run(reference.mla_preprocess, hidden, prepared, *rest, dtype=each)
        for each in (torch.float64, hidden.dtype)
    )
    assert_no_worse(got, unfused, exact, weights)


def test_a_nan_stays_in_its_row(may_pack):
    x, projection = (
        Random().normal(7, 64),
        packed(Projection(Random().normal(64, 64)), torch.bfloat16),
    )
    x[6, 0] = math.nan
    assert latenta.project(x, projection).isnan().any(1).tolist() == [False] * 6 + [True]


def test_four_axes_in_another_order_are_refused():
    weight = packed(Projection(Random().normal(128, 64)), torch.bfloat16).weight
    with pytest.raises(ValueError, match="project: projection must have a weight of 2 axes, or"):
        latenta.project(Random().normal(1, 64), Projection(weight.contiguous()))
