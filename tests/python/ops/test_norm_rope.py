"""mrope with tables of axes, norms and a cache."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from latenta import HeadNorm, reference
from latenta.models.synthetic import Random
from support import (
    NAN,
    assert_accurate,
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    scattered,
    seeds,
)


@settings(max_examples=40)
@given(
    tokens=st.integers(0, 5),
    widths=st.sampled_from([(128, 128, 0), (256, 64, 0), (72, 40, 32), (50, 6, 7), (33, 0, 0)]),
    rows=st.integers(1, 5),
    flags=st.fixed_dictionaries(
        dict.fromkeys(("per_channel", "inverse", "norm_after"), st.booleans())
    ),
    pairing=st.sampled_from(["halves", "adjacent"]),
    norms=st.sampled_from([(None, None), (0.0, 1.0), (1.0, None)]),
    dtype=dtypes,
    seed=seeds,
)
def test_any_form_agrees_with_the_reference(
    backend, tokens, widths, rows, flags, pairing, norms, dtype, seed
):
    random, (width, turned, first) = Random(dtype, seed), widths
    columns = turned if flags["per_channel"] else turned // 2
    q, k, v = (
        scattered(random.normal(tokens, *x), random) for x in ((3, width), (2, width), (2, 9))
    )
    q_norm, k_norm = (None if x is None else HeadNorm(random.normal(width), 1e-3, x) for x in norms)
    angles = (
        random.permutation(rows * tokens).view(rows, tokens),
        random.normal(30, 2 * columns).float(),
    )
    options = flags | {"axes": random.permutation(columns) % rows, "first_channel": first}
    options |= {"pairing": pairing, "q_norm": q_norm, "k_norm": k_norm}
    exact = q.double(), k.double()
    reference.mrope(*exact, *angles, **options)

    caches = [torch.full((2, 2, 3, x), NAN, dtype=dtype).transpose(1, 2) for x in (width, 9)]
    slots = random.permutation(7)[:tokens] - 1
    latenta.mrope(q, k, *angles, k_cache=caches[0], v_cache=caches[1], v=v, slots=slots, **options)
    for got, wanted in zip((q, k), exact, strict=True):
        assert_accurate(got, wanted)
        assert_surroundings_intact(got)
    for cache, given_rows in zip(caches, (k, v), strict=True):
        expected = torch.full_like(cache, NAN).flatten(0, 1)
        expected[slots[slots >= 0]] = given_rows[slots >= 0]
        torch.testing.assert_close(cache.flatten(0, 1), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("heads", [1, 4, 7])
@pytest.mark.parametrize(("width", "turned"), [(128, 128), (256, 64), (96, 32)])
def test_qwens_heads(backend, dtype, heads, width, turned):
    random = Random(dtype, 0)
    q = scattered(random.normal(3, heads, width) * torch.arange(1, heads + 1)[:, None], random)
    norm, exact = random.head_norm(width), q.double()
    angles = torch.tensor([4, 0, 9]), latenta.rope_table(10, turned)
    reference.mrope(exact, None, *angles, q_norm=norm)
    latenta.mrope(q, None, *angles, q_norm=norm)
    assert_accurate(q, exact)
    assert_surroundings_intact(q)


@pytest.mark.parametrize("special", [1 + 2**-8, 1 + 3 * 2**-8, 2**-130, 3.4e38, NAN])
@pytest.mark.parametrize("channel", [64, 95, 127])
def test_ties_subnormal_numbers_and_nan_round_as_in_pytorch(backend, special, channel):
    q, weight = torch.ones(1, 1, 128, dtype=torch.bfloat16), torch.ones(128)
    weight[channel] = special
    latenta.mrope(q, None, torch.tensor([0]), latenta.rope_table(1, 64), q_norm=HeadNorm(weight, 0))
    torch.testing.assert_close(q.flatten(), weight.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_each_channel_takes_its_own_axis_and_the_norm_may_follow(backend):
    q, norm = torch.tensor([[[3.0, 4]]]), HeadNorm(torch.tensor([1.0, 0]), 0, 1)
    table = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])  # No turn, and a quarter
    options = {
        "axes": torch.tensor([0, 1]),
        "per_channel": True,
        "q_norm": norm,
        "norm_after": True,
    }
    latenta.mrope(q, None, torch.tensor([[0], [1]]), table, **options)
    torch.testing.assert_close(q.flatten(), torch.tensor([2.0, 1]))


def test_the_position_of_a_token_that_is_not_cached_may_hold_anything(backend):
    q, k, cache = torch.ones(2, 1, 2), torch.ones(2, 1, 2), torch.zeros(1, 1, 1, 2)
    angles = torch.tensor([1, 2**40]), latenta.rope_table(2, 2)
    latenta.mrope(q, k, *angles, k_cache=cache, slots=torch.tensor([0, -1]))
    turned = [math.cos(1) - math.sin(1), math.cos(1) + math.sin(1)]
    torch.testing.assert_close(k[:, 0], torch.tensor([turned, [1, 1]]))
    assert_same_bits([cache[0]], [k[:1]])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (r"axes\[1\] must be in \[0, 1\]", {"axes": torch.tensor([0, 2])}),
        ("axes must have shape", {"axes": torch.tensor([0])}),
        ("sections must be left out", {"sections": (1, 1, 0)}),
        ("cos_sin must have an even width of at most 2", {"first_channel": 4}),
        ("first_channel", {"first_channel": -1}),
        ("q_norm.weight must have shape", {"q_norm": HeadNorm(torch.ones(5))}),
        ("k_norm must be a HeadNorm", {"k_norm": torch.ones(6)}),
        ("k_cache and slots", {"k_cache": torch.zeros(1, 2, 1, 6)}),
        (r"slots\[0\]", {"k_cache": torch.zeros(1, 2, 1, 6), "slots": torch.tensor([2])}),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(checked_at_once, text, options):
    q, k = torch.ones(1, 2, 6), torch.ones(1, 1, 6)
    options = {"axes": torch.tensor([0, 1])} | options
    with pytest.raises((ValueError, TypeError), match=f"mrope: .*{text}"):
        latenta.mrope(q, k, torch.tensor([[1], [2]]), latenta.rope_table(3, 4), **options)
    assert (q == 1).all()
