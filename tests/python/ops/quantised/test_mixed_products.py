"""Float32 activations over narrower weights. Any rounding to 16 bits would break the bound."""

from dataclasses import replace

import pytest
import torch

import latenta
from latenta import Projection, WeightOnlyInt8Projection, reference
from latenta.models.synthetic import LayerShape, Random
from latenta.ops.project import project_heads
from latenta.weights.prepared import prepared_matrix
from latenta.weights.quantization import dequantize, to_fp8, to_int8
from preprocessing import assert_as_accurate_as_unfused, run
from support import assert_accurate

pytestmark = pytest.mark.usefixtures("backend")

FORMS = {
    "bf16": lambda plain: plain._replace(weight=plain.weight.bfloat16()),
    "fp16": lambda plain: plain._replace(weight=plain.weight.half()),
    "fp8": to_fp8,
    "int8": lambda plain: WeightOnlyInt8Projection(*to_int8(plain)),
}
TOKENS = 1, 3, 6, 13, 41  # Each takes another micro-kernel.


def laid_out(projection, layout, backend):
    if layout == "packed" and backend == "cuda":
        pytest.skip("weights are packed only on a CPU")
    weight = projection.weight
    if layout != "by rows":
        weight = prepared_matrix(weight) if layout == "packed" else weight.T.contiguous().T
    assert weight.dim() == (4 if layout == "packed" else 2)
    return projection._replace(weight=weight)


@pytest.mark.parametrize("layout", ["by rows", "by columns", "packed"])
@pytest.mark.parametrize("form", FORMS)
def test_project(backend, form, layout):
    random = Random(torch.float32)
    projection = FORMS[form](Projection(random.normal(128, 300), random.normal(128)))
    stored = laid_out(projection, layout, backend)
    # Only the new int8 form has not been tested with 16-bit activations elsewhere.
    for dtype in (torch.float32, torch.bfloat16, torch.float16)[: 3 if form == "int8" else 1]:
        for tokens in TOKENS:
            x = random.normal(tokens, 300).to(dtype)
            exact = x.double() @ dequantize(projection, torch.float64).T + projection.bias
            assert_accurate(latenta.project(x, stored, out_dtype=torch.float32), exact)
            assert_accurate(reference.project(x, stored).float(), exact)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_head_takes_its_own_rows(form, transposed):
    random = Random(torch.float32)
    projection = FORMS[form](Projection(random.normal(2 * 90, 144)))
    rows = dequantize(projection, torch.float64).view(2, 90, 144)[:, 10:]
    for tokens in TOKENS:
        x = random.normal(tokens, 2, 80 if transposed else 144)
        exact = reference.bmm_transpose(x, rows if transposed else rows.mT)
        assert_accurate(project_heads(x, projection, range(10, 90), transposed), exact)


@pytest.mark.parametrize("dense_along_k", [False, True])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_bmm_transpose(stored, dense_along_k):
    random = Random(torch.float32)
    b, bias = random.normal(2, 300, 70).to(stored), random.normal(2, 70)
    b = b.mT.contiguous().mT if dense_along_k else b
    for tokens in TOKENS:
        a = random.normal(tokens, 2, 300)
        got = latenta.bmm_transpose(a, b, bias=bias)
        assert got.dtype == torch.float32
        assert_accurate(got, reference.bmm_transpose(a, b, bias=bias))


@pytest.mark.parametrize("dense_along_k", [False, True])
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8])
def test_bmm_transpose_fp8_with_weight_only_does_not_round(dtype, stored, dense_along_k):
    random = Random(dtype)
    b, scale = (25 * random.normal(2, 272, 80)).to(stored), torch.tensor([0.03, 0.07])
    b = b.mT.contiguous().mT if dense_along_k else b
    for tokens in (3, 21):
        a = random.normal(tokens, 2, 272)
        exact = reference.bmm_transpose(a, b) * scale[:, None]
        got = latenta.bmm_transpose_fp8(a, b, scale, weight_only=True, out_dtype=torch.float32)
        assert_accurate(got, exact)
        assert torch.equal(reference.bmm_transpose_fp8(a, b, scale, weight_only=True), exact)


def in_forms(weights, *forms):
    names = "q_down", "q_up", "kv_down", "kv_up", "out"
    pairs = zip(names, forms * len(names), strict=False)
    return replace(weights, **{name: form(getattr(weights, name)) for name, form in pairs})


def preprocess_inputs(dtype, tokens, *forms):
    random, places = Random(dtype), torch.arange(tokens)
    weights = in_forms(random.weights(LayerShape(128, 64, 2, 48, 16, 48, 16)), *forms)
    return random.normal(tokens, 128), weights, latenta.rope_table(tokens, 16), places, places


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("form", FORMS)
def test_mla_preprocess(form, tokens):
    assert_as_accurate_as_unfused(*preprocess_inputs(torch.float32, tokens, FORMS[form]))


def test_two_int8_forms_of_one_input_are_told_apart():
    inputs = preprocess_inputs(torch.bfloat16, 20, FORMS["int8"], FORMS["int8"], to_int8)
    assert_as_accurate_as_unfused(*inputs)


def test_16_bit_activations_need_weights_of_their_own_dtype():
    inputs = preprocess_inputs(torch.bfloat16, 2, FORMS["fp16"])
    with pytest.raises(TypeError, match="q_down must be bfloat16 like hidden, got float16"):
        run(latenta.mla_preprocess, *inputs)
