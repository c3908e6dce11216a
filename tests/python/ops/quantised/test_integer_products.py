"""mla_decode with queries and probabilities rounded to int8."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpus
import latenta
from latenta import reference
from latenta.models.synthetic import Random
from latenta.reference.accuracy import lse_errors
from support import (
    NAN,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    offsets,
    paged,
    quantised_like,
    seeds,
    sizes,
)

fewer = settings(max_examples=settings().max_examples // 3)


@pytest.fixture(autouse=True)
def _on_a_cpu(backend):
    if backend in gpus.BACKENDS:
        pytest.skip("a GPU multiplies floats either way")


def stored(lengths, random, width=256, groups=2, rope=8, layout="entries", quant="int8"):
    keys = [random.normal(n, width + rope) * random.normal(n, 1, std=0.3, mean=1) for n in lengths]
    plain, *pages = paged(keys, 16, width, random)
    return quantised_like(plain, quant, groups, layout, random), *pages


def decode(*inputs, **options):
    return latenta.mla_decode(*inputs, integer_products=True, out_dtype=torch.float32, **options)


@fewer
@given(
    sequences=st.lists(st.tuples(sizes(3, 1), sizes(70, 129, 600)), min_size=1, max_size=2),
    heads=st.sampled_from([1, 5, 16, 35, 70]),
    split=st.sampled_from([(128, 1), (512, 4), (512, 2), (640, 5)]),
    rope=st.sampled_from([0, 3, 64]),
    layout=st.sampled_from(["entries", "apart", "static"]),
    dtype=dtypes,
    seed=seeds,
)
def test_whole_queries_score_exactly_and_outputs_keep_their_bound(
    sequences, heads, split, rope, layout, dtype, seed
):
    random, (counts, lengths) = Random(dtype, seed), zip(*sequences, strict=True)
    pages = stored(lengths, random, *split, rope, layout)
    q = (30 * random.normal(sum(counts), heads, split[0])).round().clamp(-127, 127)
    q[..., ::128] = 127
    inputs = q, 30 * random.normal(sum(counts), heads, rope), *pages
    options = {"scale": 0.03 / split[0] ** 0.5, "cu_seqlens_q": offsets(counts)}
    got, exact = decode(*inputs, **options), reference.mla_decode(*inputs, **options)
    assert (lse_errors(got.lse, exact.lse) <= 1).all()
    assert ((got.out - exact.out).norm(dim=2) <= 0.05 * exact.out.norm(dim=2)).all()


@pytest.mark.parametrize("scale", [0.04, -0.04])
def test_equal_probabilities_round_to_themselves(scale, dtype):
    random = Random(dtype)
    cache, *pages = stored([200, 3], random, layout="static")
    cache.scale.fill_(scale)
    inputs = *torch.zeros(2, 19, 264, dtype=dtype).split(256, 2), cache, *pages
    assert_state_accurate(decode(*inputs, scale=1.0), reference.mla_decode(*inputs, scale=1.0))


@pytest.mark.parametrize(("sharpness", "error"), [(1, 0.016), (4, 0.03)])
def test_the_error_on_gaussian_inputs(sharpness, error):
    """Its floor shows that the products really were of integers."""
    random = Random()
    inputs = *random.normal(1, 16, 576).split(512, 2), *stored([2048], random, 512, 4, 64)
    exact = reference.mla_decode(*inputs, scale=sharpness / 24).out
    got = decode(*inputs, scale=sharpness / 24).out
    assert error / 4 < (got - exact).norm() / exact.norm() < error


def test_other_groups_are_multiplied_as_floats():
    random = Random()
    inputs = *random.normal(1, 4, 200).split(192, 2), *stored([70], random, 192, 2)
    assert_state_accurate(decode(*inputs, scale=0.1), reference.mla_decode(*inputs, scale=0.1))


def test_nan_reaches_the_rows_that_use_it_and_no_others():
    random = Random()
    cache, table, lengths = stored([70, 70], random)
    q = random.normal(2, 3, 264)
    q[0, 1, 130] = cache.scale[table[1, 1], 5, 0] = NAN
    out, lse = decode(*q.split(256, 2), cache, table, lengths, scale=0.1)
    spoilt = [[False, True, False], [True] * 3]
    assert out.isnan().all(2).tolist() == out.isnan().any(2).tolist() == spoilt
    assert lse.isnan().tolist() == spoilt


def test_a_row_has_the_same_bits_among_others_and_on_any_threads(set_threads):
    random = Random()
    (cache, table, lengths), q = stored([1100, 30, 700], random), random.normal(3, 20, 264)

    def first_row(count, threads):
        set_threads(threads)
        inputs = *q[:count].split(256, 2), cache, table[:count], lengths[:count]
        return [x[0] for x in decode(*inputs, scale=0.1)]

    assert_same_bits(first_row(1, 1), first_row(3, 5))


def test_an_fp8_cache_is_refused():
    random = Random()
    inputs = *random.normal(1, 4, 264).split(256, 2), *stored([7], random, quant="fp8")
    with pytest.raises(ValueError, match="integer_products needs an int8 cache, got float8"):
        decode(*inputs, scale=0.1)
