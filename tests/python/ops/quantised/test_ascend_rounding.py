"""mla_preprocess with int8 queries, angles for each channel, and Ascend's roundings."""

import pytest
import torch

import latenta
from latenta import LatentCache, reference
from latenta.models.synthetic import LayerShape, Random
from latenta.weights.quantization import narrow
from preprocessing import assert_as_accurate_as_unfused

pytestmark = pytest.mark.usefixtures("backend")

SHAPE = LayerShape(hidden=96, query_rank=80, heads=3, latent=64, rope=48, nope=32, value=8)


def inputs_of(random, form=None):
    hidden, weights = random.normal(21, 96), random.weights(SHAPE, pairing="halves")
    if form is not None:
        plain = weights.kv_up
        weights = weights.quantize(form, calibration=hidden if form == "int8_static" else None)
        weights = weights.with_parts({"kv_up": plain})
    return hidden, weights, random.normal(21, 96), torch.arange(21)


def results(op, inputs, quant=None, **options):
    widths = {"latent_dim": 64, "rope_dim": 48, "dtype": inputs[0].dtype}
    cache = LatentCache.allocate(3, 7, **widths, quant=quant, static_scale=quant and 0.03)
    return [*op(*inputs, cache, inputs[3], per_channel=True, **options), cache.latent, cache.rope]


def test_angles_for_each_channel(dtype):
    inputs = inputs_of(Random(dtype))
    assert_as_accurate_as_unfused(*inputs, inputs[3], per_channel=True)


def test_repeated_angles_turn_as_single_ones():
    hidden, weights, _, places = inputs_of(Random(torch.float32))
    table = latenta.rope_table(21, 48)
    twice = table.view(21, 2, 1, 24).expand(-1, -1, 2, -1).flatten(1)
    cache = LatentCache.allocate(3, 7, latent_dim=64, rope_dim=48, dtype=torch.float32)
    single = latenta.mla_preprocess(hidden, weights, table, places, cache, places)
    got = results(latenta.mla_preprocess, (hidden, weights, twice, places))
    torch.testing.assert_close((got[1], got[4]), (single.q_rope, cache.rope))


@pytest.mark.parametrize("ascend", [False, True])
def test_int8_queries_are_the_plain_ones_rounded(dtype, ascend):
    inputs, factors = inputs_of(Random(dtype)), torch.tensor([50.0, -31.7, 400.0])
    plain, coded = (
        results(latenta.mla_preprocess, inputs, q_factors=x, ascend_rounding=ascend)
        for x in (None, factors)
    )
    assert torch.equal(coded[0], narrow(plain[0].float() * factors[:, None], torch.int8, ascend))
    assert coded[0].min() == -128
    assert all(map(torch.equal, plain[1:], coded[1:]))


@pytest.mark.parametrize("form", [None, "int8", "int8_static"])
@pytest.mark.parametrize("quant", [None, "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_nearly_every_bit_is_the_references(dtype, form, quant):
    """Only the order of a float32 sum is free, which may tip a rounding, and then its row."""
    inputs = inputs_of(Random(dtype), form)
    options = {"q_factors": torch.full((3,), 40.0) if quant else None}
    exact = results(reference.mla_preprocess, inputs, quant, **options, ascend_rounding=True)

    def shares_that_differ(ascend):
        got = results(latenta.mla_preprocess, inputs, quant, **options, ascend_rounding=ascend)
        return [float((a != b.to(a.dtype)).float().mean()) for a, b in zip(got, exact, strict=True)]

    assert max(shares_that_differ(True)) < 0.06
    assert max(shares_that_differ(False)) > 0.15


def test_refusals():
    hidden, weights, table, places = inputs = inputs_of(Random())
    for arguments, options, message in (
        (
            inputs,
            {"q_factors": torch.ones(3), "absorb": False},
            "q_factors must be left out without absorb",
        ),
        (inputs, {"q_factors": torch.ones(2)}, "q_factors must have shape"),
        (inputs, {"q_factors": torch.ones(3), "q": hidden.new_empty(21, 3, 64)}, "q must be int8"),
        ((hidden, weights, table[:, :48], places), {}, r"cos_sin must have shape \[P, 2R=96\]"),
        (
            (hidden, weights.with_parts({"pairing": "adjacent"}), table, places),
            {},
            "per_channel needs",
        ),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^mla_preprocess: {message}"):
            results(latenta.mla_preprocess, arguments, **options)
