import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import reference
from latenta.models.synthetic import Random
from support import (
    INF,
    NAN,
    assert_accurate,
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


@given(
    tokens=sizes(35, 64, 65, 257),
    heads=st.integers(0, 3),
    depth=sizes(70, 128, 257, 512, 1100),
    width=sizes(70, 64, 128, 191, 530),
    dense_along_k=st.booleans(),
    bias_dtype=st.one_of(st.none(), dtypes),
    dtype=dtypes,
    out_dtype=dtypes,
    seed=seeds,
)
def test_any_shape_and_strides(
    tokens, heads, depth, width, dense_along_k, bias_dtype, dtype, out_dtype, seed
):
    random = Random(dtype, seed)
    a = scattered(random.normal(tokens, heads, depth), random)
    b = random.normal(heads, depth, width)
    b = scattered(b.mT, random).mT if dense_along_k else scattered(b, random)
    bias = bias_dtype and scattered(random.normal(heads, width).to(bias_dtype), random)
    out = scattered(torch.zeros(tokens, heads, width, dtype=out_dtype), random)
    assert latenta.bmm_transpose(a, b, bias=bias, out=out) is out
    magnitude = reference.bmm_transpose(a.abs(), b.abs(), bias=bias_dtype and bias.abs())
    assert_accurate(out, reference.bmm_transpose(a, b, bias=bias), magnitude)
    assert_surroundings_intact(out)


@pytest.mark.usefixtures("may_pack")
@given(
    tokens=sizes(20, 65, 257),
    heads=st.integers(0, 3),
    depth=sizes(70, 128, 512, 1100),
    width=st.sampled_from([0, 50, 64, 128, 320]),
    has_bias=st.booleans(),
    dtype=dtypes,
    seed=seeds,
)
def test_prepared_weights(tokens, heads, depth, width, has_bias, dtype, seed):
    random = Random(dtype, seed)
    a, b = random.normal(tokens, heads, depth), random.normal(heads, depth, width)
    bias = random.normal(heads, width) if has_bias else None
    copy = latenta.prepare_bmm(b)
    if b.is_cpu and b.numel() and width % 64 == 0 and depth % 2 == 0:
        assert copy.dim() == 5
    assert torch.equal(copy.flatten(3).flatten(1, 2).mT if copy.dim() == 5 else copy, b)
    assert not b.numel() or copy.data_ptr() != b.data_ptr()
    magnitude = reference.bmm_transpose(a.abs(), b.abs(), bias=bias.abs() if has_bias else None)
    out = latenta.bmm_transpose(a, copy, bias=bias)
    assert_accurate(out, reference.bmm_transpose(a, b, bias=bias), magnitude)


@pytest.mark.usefixtures("may_pack")
def test_five_axes_that_are_not_a_packed_copy_are_refused():
    a = torch.zeros(1, 2, 8, dtype=torch.bfloat16, device="cpu")
    packed = latenta.prepare_bmm(a.new_zeros(4, 8, 64))
    with pytest.raises(ValueError, match="b must have 3 axes, or the 5 and the strides"):
        latenta.bmm_transpose(a, packed[:2].contiguous())
    with pytest.raises(ValueError, match="b must be dense to be packed"):
        latenta.bmm_transpose(a, packed[::2])


@pytest.mark.parametrize("tokens", [1, 2, 3, 7, 16, 21, 40])
def test_a_very_long_sum(dtype, tokens):
    random = Random(dtype)
    a, b = random.normal(tokens, 1, 33_001), random.normal(1, 50, 33_001, std=0.1).mT
    assert_accurate(latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b))


@pytest.mark.parametrize("dense_along_k", [False, True])
def test_1025_equal_tokens_give_equal_rows(dtype, dense_along_k):
    random = Random(dtype)
    a = random.normal(1, 2, 512).expand(1025, -1, -1)
    b = random.normal(2, 128, 512).mT if dense_along_k else random.normal(2, 512, 128)
    out = latenta.bmm_transpose(a, b)
    assert_same_bits([out[1:]], [out[:-1]])
    assert_accurate(out[:1], reference.bmm_transpose(a[:1], b))


@pytest.mark.parametrize("tokens", [3, 100])
def test_the_thread_count_changes_no_bit(dtype, tokens, set_threads):
    random = Random(dtype)
    a, b = random.normal(tokens, 2, 300), random.normal(2, 700, 300).mT
    outs = []
    for threads in (1, 3, 17):
        set_threads(threads)
        outs.append(latenta.bmm_transpose(a, b))
    assert_same_bits(outs[1:], outs[:-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_match_pytorch_on_every_code_and_tie(dtype):
    def through_bias(values, out_dtype):
        a, b = torch.zeros(1, 1, 0), torch.zeros(1, 0, len(values))
        return latenta.bmm_transpose(a, b, bias=values[None], out_dtype=out_dtype)[0, 0]

    codes = torch.arange(-(2**15), 2**15).short().view(dtype)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(through_bias(codes, torch.float32), codes.float(), **exact)
    ties = ((codes[1:].double() + codes[:-1].double()) / 2).float()
    near = [ties.nextafter(torch.tensor(end)) for end in (-INF, INF)]
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    values = torch.cat(
        [nans, codes.float(), ties, *near, torch.tensor([65519.0, 65520, 1e5, 3.4e38, NAN])]
    )
    torch.testing.assert_close(through_bias(values, dtype), values.to(dtype), **exact)
