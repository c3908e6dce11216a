import math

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
    assert_same_bits,
    assert_state_accurate,
    assert_surroundings_intact,
    dtypes,
    every_other,
    exactly,
    scattered,
    seeds,
    sizes,
    through_varlen,
)

pytestmark = pytest.mark.usefixtures("backend")


def merge(dtype, *states):
    """Merges states whose output holds one number, and returns that number and the LSE."""
    outs = [torch.full((1, 1, 40), out, dtype=dtype) for out, _ in states]
    out, lse = latenta.merge_states(outs, [torch.tensor([[float(lse)]]) for _, lse in states])
    assert_same_bits([out[..., 1:]], [out[..., :-1]])
    return float(out[0, 0, 0]), float(lse)


def test_empty_states_stay_empty_and_then_vanish(dtype):
    empty = merge(dtype, (0, -INF), (0, -INF))
    assert empty == (0, -INF)
    assert merge(dtype, empty, (5, 1)) == (5, 1)


@pytest.mark.parametrize("mark", [INF, -INF])
def test_the_output_of_an_empty_state_is_not_read(dtype, mark):
    assert merge(dtype, (NAN, mark), (5, 1)) == (5, 1)
    assert merge(dtype, (5, 1), (NAN, mark)) == (5, 1)
    assert merge(dtype, (NAN, mark)) == (0, -INF)


def test_the_lse_is_a_natural_logarithm(dtype):
    assert merge(dtype, (0, 0), (4, math.log(3))) == pytest.approx((3, 1.386294), rel=1e-6)


def test_lses_at_both_ends_of_float32(dtype):
    assert merge(dtype, (1, -3e38), (2, 3e38), (4, 3e38)) == pytest.approx((3, 3e38))
    assert merge(dtype, (1, -3e38), (2, -3e38)) == pytest.approx((1.5, -3e38))


def test_a_nan_lse_is_not_hidden(dtype):
    assert all(math.isnan(x) for x in merge(dtype, (1, NAN), (2, 0)))
    assert all(math.isnan(x) for x in merge(dtype, (1, NAN), (2, -INF)))


@given(
    shape=st.tuples(sizes(5, 70), sizes(5, 16, 35), sizes(40, 128, 513)),
    in_dtypes=st.lists(dtypes, min_size=1, max_size=20),
    spread=st.sampled_from([0.1, 3, 100]),
    dtype=dtypes,
    seed=seeds,
)
def test_any_shape_strides_and_dtypes(shape, in_dtypes, spread, dtype, seed):
    random = Random(torch.float32, seed)
    outs = [scattered(random.normal(*shape).to(each), random) for each in in_dtypes]
    lses = [every_other(random.normal(*shape[:2], std=spread)) for _ in outs]
    for out, lse in zip(outs, lses, strict=True):
        empty = random.normal(*shape[:2]) > 1
        out[empty], lse[empty] = NAN, -INF
    out = scattered(torch.zeros(shape, dtype=dtype), random)
    assert_state_accurate(
        latenta.merge_states(outs, lses, out=out),
        reference.merge_states(outs, lses),
        reference.merge_states([each.abs() for each in outs], lses).out,
    )
    assert_surroundings_intact(out)


@pytest.mark.parametrize("target", [0, 2])
def test_the_result_may_be_one_of_the_inputs(dtype, target):
    random = Random(dtype)
    outs, lses = random.normal(3, 90, 20, 64), random.normal(3, 90, 20).float()
    expected = latenta.merge_states(outs, lses)
    latenta.merge_states(outs, lses, out=outs[target], lse=lses[target])
    assert_same_bits([outs[target], lses[target]], expected)


def test_merged_parts_are_attention_over_the_whole(dtype):
    random = Random(dtype)
    q, keys = random.normal(1, 8, 64), random.normal(900, 64)
    parts = [
        through_varlen(q, [x], scale=0.4, out_dtype=torch.float32)
        for x in keys.split([1, 0, 500, 399])
    ]
    merged = latenta.merge_states(*zip(*parts, strict=True), out_dtype=dtype)
    assert merged.out.dtype == dtype
    assert_state_accurate(merged, exactly(q, [keys], scale=0.4))
