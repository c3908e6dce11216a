"""bmm_transpose_fp8 with int8 and e4m3fnuz weights, and with a bias."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import reference
from latenta.models.synthetic import Random
from latenta.weights.quantization import LARGEST, narrow
from support import assert_accurate, chunks, dtypes, scattered, seeds, sizes

pytestmark = pytest.mark.usefixtures("backend")

OTHERS = [torch.float8_e4m3fnuz, torch.int8]


@given(
    seed=seeds,
    dtype=dtypes,
    stored=st.sampled_from([*OTHERS, torch.float8_e4m3fn]),
    tokens=sizes(6, 17, 40),
    widths=st.one_of(
        st.tuples(chunks(64, 128, 256), chunks(64, 128)), st.tuples(sizes(70, 129), sizes(70, 65))
    ),
    group_size=st.sampled_from([32, 128]),
    dense_along_k=st.booleans(),
)
def test_any_shape(seed, dtype, stored, tokens, widths, group_size, dense_along_k):
    random = Random(dtype, seed)
    a, bias = random.normal(tokens, 2, widths[0]), scattered(random.normal(2, widths[1]), random)
    b = narrow(random.normal(2, *widths).float() * 60, stored)
    b = b.mT.contiguous().mT if dense_along_k else b
    options = {"group_size": group_size, "bias": bias}
    magnitude = reference.bmm_transpose(a.abs(), b.float().abs() / 64, bias=bias.abs())
    got, exact = (each.bmm_transpose_fp8(a, b, 1 / 64, **options) for each in (latenta, reference))
    assert_accurate(got, exact, magnitude)


@pytest.mark.parametrize("stored", OTHERS, ids=str)
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("dense_along_k", [False, True])
def test_every_weight_is_exact(stored, tokens, dense_along_k):
    codes = torch.arange(256, dtype=torch.uint8)
    b = torch.zeros(1, 128, 256, dtype=torch.uint8)
    b[0, codes.long() % 128, codes.long()] = codes
    b = (b.mT.contiguous().mT if dense_along_k else b).view(stored)
    a = torch.full((tokens, 1, 128), LARGEST[stored], dtype=torch.bfloat16)
    got = latenta.bmm_transpose_fp8(a, b, 1.0, out_dtype=torch.float32)
    expected = (codes.view(stored).float() * LARGEST[stored]).expand_as(got)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stored", OTHERS, ids=str)
@pytest.mark.parametrize("tokens", [2, 20])
def test_inputs_round_to_the_nearest_code_and_ties_to_even(stored, tokens):
    values = torch.arange(128, dtype=torch.uint8).view(stored).float()
    ties = torch.cat([(values[:-1] + values[1:]) / 2, values[-1:]])
    a = torch.stack([-values, ties]).repeat(tokens // 2, 1)[:, None].bfloat16()
    got = latenta.bmm_transpose_fp8(
        a, torch.eye(128)[None].to(stored), 1.0, out_dtype=torch.float32
    )
    assert torch.equal(got, narrow(a.float(), stored).float())


@pytest.mark.parametrize("depth", [128, 3])
def test_the_sum_may_be_rounded_before_the_bias(depth):
    a, b = (
        torch.zeros(20, 1, depth, dtype=torch.bfloat16),
        torch.zeros(1, depth, 64, dtype=torch.int8),
    )
    a[..., 0], b[:, 0] = 127, 127  # 16129, which is 16128 in bfloat16
    options = {"bias": torch.full((1, 64), -16128.0, dtype=torch.bfloat16)}
    for each in (latenta, reference):
        assert (each.bmm_transpose_fp8(a, b, 1.0, **options) == 1).all()
        assert (each.bmm_transpose_fp8(a, b, 1.0, **options, round_to_bias=True) == 0).all()
