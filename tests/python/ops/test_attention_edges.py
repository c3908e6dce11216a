"""Inputs that broke other attention libraries, through both attention operators."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import gpus
from latenta.models.synthetic import Random
from support import (
    INF,
    NAN,
    assert_same_bits,
    assert_state_accurate,
    assert_surroundings_intact,
    every_other,
    exactly,
    scattered,
    through_decode,
    through_varlen,
)

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=[through_decode, through_varlen], ids=["mla_decode", "varlen_attention"])
def attend(request):
    return request.param


def ramp(length, dtype, width=64):
    """Every channel of token j holds j. Under a zero query the state is ((n - 1) / 2, ln n)."""
    return torch.arange(length).to(dtype)[:, None].expand(length, width)


def assert_rows(state, outs, lses):
    for token, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        assert state.out[token].flatten().tolist() == pytest.approx(
            [out] * state.out[token].numel(), rel=1e-6
        )
        assert state.lse[token].tolist() == pytest.approx(
            [lse] * state.lse.shape[1], rel=1e-6, abs=1e-6
        )


def test_an_empty_sequence_overwrites_its_outputs(attend, dtype):
    q = torch.zeros(2, 3, 64, dtype=dtype)
    given = {"out": torch.full_like(q, 7), "lse": torch.full((2, 3), 7.0)}
    state = attend(q, [ramp(0, dtype), ramp(4, dtype)], scale=1.0, **given)
    assert state.out is given["out"]
    assert state.lse is given["lse"]
    assert_rows(state, [0, 1.5], [-INF, math.log(4)])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(1, 64), (5, 36), (16, 128)])
def test_each_query_sees_no_more_than_its_visible_keys(attend, dtype, heads, width, causal):
    random, counts = Random(dtype), [150 // heads, 0, 3]
    keys = [random.normal(length, width) for length in (1300, 5, 70)]
    q = random.normal(sum(counts), heads, width)
    in_any_order = torch.randint(-200, 1400, (len(q),), generator=random.generator)
    in_any_order[-3:] = torch.tensor([2**40, 1, -(2**40)])
    for visible in (in_any_order, every_other((torch.arange(len(q)) // 2).int())):
        options = {"scale": 0.3, "causal": causal, "visible": visible}
        exact = exactly(q, keys, counts, **options)
        assert_state_accurate(attend(q, keys, counts, **options), exact)


def test_a_page_tail_of_nan_is_not_used(dtype):
    state = through_decode(torch.zeros(1, 16, 64, dtype=dtype), [ramp(13, dtype)], scale=1.0)
    assert_rows(state, [6], [2.564949])


def test_padding_rows_of_a_fixed_batch_become_empty(attend, dtype):
    q = torch.zeros(4, 2, 64, dtype=dtype)
    q[1:] = NAN
    given = {"out": torch.full_like(q, NAN), "lse": torch.full((4, 2), NAN)}
    state = attend(q, [ramp(n, dtype) for n in (4, 0, 0, 0)], scale=1.0, **given)
    assert_rows(state, [1.5, 0, 0, 0], [math.log(4), -INF, -INF, -INF])


@pytest.mark.parametrize("heads", [1, 5, 20, 66, 300])
def test_any_head_count_stays_inside_its_output(attend, dtype, heads):
    q = torch.zeros(1, heads, 64, dtype=dtype)
    out, lse = scattered(q, Random(seed=4)), scattered(torch.zeros(1, heads), Random(seed=4))
    assert_rows(attend(q, [ramp(4, dtype)], scale=1.0, out=out, lse=lse), [1.5], [math.log(4)])
    assert_surroundings_intact(out)
    assert_surroundings_intact(lse)


def test_causal_queries_are_the_last_tokens(attend, dtype):
    state = attend(torch.zeros(3, 2, 64, dtype=dtype), [ramp(7, dtype)], [3], scale=1.0)
    assert_rows(state, [2, 2.5, 3], [math.log(5), math.log(6), math.log(7)])


def test_queries_from_before_the_first_key_are_empty(attend, dtype):
    state = attend(torch.zeros(300, 1, 64, dtype=dtype), [ramp(2, dtype)], [300], scale=1.0)
    assert_rows(state, [0] * 299 + [0.5], [-INF] * 298 + [0, math.log(2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2.0**14, 2.0**100, 2.0**127])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_give_the_float64_result(attend, dtype, size, sign):
    # Ties across splits, at a size where ln(count) vanishes beside the score; at the largest size
    # q . k alone overflows, though the scaled score does not.
    keys = Random(dtype).normal(2500, 64)
    keys[:, 0] = 1.5 * 4
    keys[[3, 700, 701, 2400], 0] = (1.75 if sign > 0 else 1.25) * 4
    q = torch.zeros(1, 2, 64, dtype=dtype)
    q[..., 0] = sign * size
    assert_state_accurate(attend(q, [keys], scale=0.25), exactly(q, [keys], scale=0.25))


def test_scores_at_both_ends_of_float32(attend):
    keys = torch.zeros(2, 64)
    keys[:, 0], keys[:, 1] = torch.tensor([-3e38, 3e38]), torch.tensor([1.0, 2.0])
    q = torch.zeros(1, 1, 64)
    q[..., 0] = 1
    assert_state_accurate(attend(q, [keys], scale=1.0), exactly(q, [keys], scale=1.0))


def test_a_million_keys(attend):
    length = 2**20 + 3
    state = attend(torch.zeros(1, 1, 4), [ramp(length, torch.float32, 4)], scale=1.0)
    assert state.out.flatten().tolist() == pytest.approx([(length - 1) / 2] * 4, rel=2e-5)
    assert float(state.lse) == pytest.approx(math.log(length), abs=1e-4)


@pytest.mark.parametrize("scale", [0.0, -0.3, 3.0])
def test_any_finite_scale(attend, dtype, scale):
    random = Random(dtype)
    q, keys = random.normal(5, 3, 64, std=0.2), [random.normal(150, 64)]
    assert_state_accurate(attend(q, keys, [5], scale=scale), exactly(q, keys, [5], scale=scale))


@pytest.mark.parametrize("heads", [2, 40])
def test_a_nan_shows_in_its_own_rows_and_no_others(attend, dtype, heads):
    random = Random(dtype)
    q, keys = random.normal(3, heads, 64), [random.normal(1500, 64) for _ in range(3)]
    q[0, 1, 5] = keys[1][1400, 7] = NAN
    state = attend(q, keys, scale=0.1)
    expected = torch.zeros(3, heads, dtype=torch.bool)
    expected[0, 1] = expected[1] = True
    assert torch.equal(state.lse.isnan(), expected)
    assert torch.equal(state.out.isnan(), expected[..., None].expand_as(q))


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (3, 1), (8, 40)])
def test_a_row_has_the_same_bits_alone_and_in_a_batch(attend, backend, dtype, heads, queries):
    random, attend = Random(dtype), partial(attend, batch_invariant=backend in gpus.BACKENDS)
    counts = [queries, *([1, 0, 3] * 11)][:32]
    keys = [random.normal(n, 96) for n in [2048, *(i * 397 % 3000 for i in range(31))]]
    q = random.normal(sum(counts), heads, 96)
    alone = attend(q[:queries], keys[:1], counts[:1], latent_dim=64, scale=0.3)
    first = attend(q, keys, counts, latent_dim=64, scale=0.3)
    last = attend(
        q.roll(-queries, 0), keys[1:] + keys[:1], counts[1:] + counts[:1], latent_dim=64, scale=0.3
    )
    assert_same_bits(alone, [part[:queries] for part in first])
    assert_same_bits(alone, [part[-queries:] for part in last])


def test_the_thread_count_changes_no_bit(attend, dtype, set_threads):
    random = Random(dtype)
    keys = [ramp(13, dtype), random.normal(11_000, 64), random.normal(2100, 64)]
    q = random.normal(72, 4, 64)
    q[0] = 0
    states = []
    for threads in (1, 3, 17, 33):
        set_threads(threads)
        states.append(attend(q, keys, [1, 1, 70], scale=0.3))
        assert_same_bits(states[0], states[-1])
    assert_state_accurate(states[0], exactly(q, keys, [1, 1, 70], scale=0.3))


def test_calls_from_many_threads_do_not_disturb_each_other(attend):
    random = Random()
    inputs = [(random.normal(1, 16, 64), [random.normal(900 * i, 64)]) for i in range(1, 7)]
    expected = [attend(*each, scale=0.2) for each in inputs]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda each: attend(*each, scale=0.2), inputs * 4))
    for got, want in zip(found, expected * 4, strict=True):
        assert_same_bits(got, want)


def test_a_float32_output_of_16_bit_inputs_has_float32_accuracy(attend, dtype):
    random = Random(dtype)
    q, keys = random.normal(2, 16, 128), [random.normal(700, 128)]
    state = attend(q, keys, [2], scale=0.2, out_dtype=torch.float32)
    assert state.out.dtype == torch.float32
    assert_state_accurate(state, exactly(q, keys, [2], scale=0.2))


def test_values_that_nearly_cancel_keep_their_accuracy(attend, dtype):
    # The output is a hundredth of the values, so probabilities rounded to 16 bits would show.
    keys = torch.ones(2, 72, dtype=dtype)
    keys[1, :64], keys[:, 64:] = -1, 0
    keys[1, 64] = 1
    q = torch.zeros(1, 3, 72, dtype=dtype)
    q[0, :, 64] = torch.tensor([0.021, -0.033, 0.05])
    options = {"latent_dim": 64, "scale": 1.0}
    assert_state_accurate(attend(q, [keys], **options), exactly(q, [keys], **options))


@pytest.mark.parametrize(("queries", "heads", "length"), [(1, 16, 1501), (150, 2, 333), (1, 3, 1)])
@pytest.mark.parametrize("width", [150, 152])
def test_rounded_probabilities_err_no_more_than_stated(
    attend, backend, queries, heads, length, width
):
    random = Random(torch.bfloat16)
    inputs = random.normal(queries, heads, width), [random.normal(length, width)], [queries]
    exact = exactly(*inputs, scale=0.2)
    state = attend(*inputs, scale=0.2, round_probabilities=True, out_dtype=torch.float32)
    error = (state.out - exact.out).abs()
    reach = (inputs[1][0].abs().amax(0) + exact.out.abs()).double()  # At least sum(p * |v|) + |out|
    assert (error <= 2**-8 * reach).all()
    assert_state_accurate(state._replace(out=state.out.bfloat16()), exact)
    rounds = backend in ("avx512_bf16", "amx", "neon_bf16", "triton") or (
        backend == "cuda" and width % 8 == 0
    )
    assert (error.max() > 1e-4) == (rounds and length > 1)


@pytest.mark.parametrize("largest", [40, 200, 3000])
@pytest.mark.parametrize("width", [128, 576])
@pytest.mark.parametrize("through", [through_decode, through_varlen])
def test_the_error_grows_with_the_scores_as_documented(backend, through, width, largest):
    """Products of one sign, and scores that are close to each other, err the most."""
    random = Random(torch.float32)
    q = random.normal(1, 16, width).abs()
    keys = random.normal(48, width, std=1.6 * width**0.5 / largest, mean=1)
    keys[:, :64] = random.normal(48, 64)  # The values
    q[..., :64] = 0
    sums = q @ keys.abs().T
    options = {"scale": largest / float(sums.max()), "latent_dim": 64}
    got, exact = through(q, [keys], **options), exactly(q, [keys], **options)
    further = 2.0**-20 * options["scale"] * sums.amax(2)
    errors = (got.out - exact.out).abs().amax(2) / exact.out.abs().amax(2)
    assert (errors <= 2e-5 + further).all()
    assert ((got.lse - exact.lse).abs() <= 1e-4 + 1e-5 * exact.lse.abs() + further).all()
