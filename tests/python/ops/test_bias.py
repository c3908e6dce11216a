"""A bias and a soft cap, in each attention function."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import LatentCache, Segment, reference
from latenta.models.synthetic import Random
from support import (
    INF,
    NAN,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    every_other,
    offsets,
    paged,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")

DENSE = ["mla_decode", "paged_attention", "varlen_attention"]


def attend(ops, function, q, keys, counts, **options):
    """`keys` has the rows [length, D] of each sequence. They are also the values."""
    cache, *pages = paged(keys, 16, q.shape[2])
    if function == "varlen_attention":
        rows, ends = torch.cat(keys)[:, None], offsets([len(x) for x in keys])
        return ops.varlen_attention(q, rows, rows, offsets(counts), ends, **options)
    options["cu_seqlens_q"] = offsets(counts)
    if function == "mla_decode":
        return ops.mla_decode(q, q[..., :0], cache, *pages, **options)
    rows = cache.latent[:, :, None]
    return ops.paged_attention(q, rows, rows, *pages, **options)


def check(function, q, keys, counts, **options):
    got = attend(latenta, function, q, keys, counts, **options)
    exact = attend(reference, function, q, keys, counts, **options)
    magnitude = torch.cat([*keys, q.new_zeros(1, q.shape[2])]).abs().max().expand_as(exact.out)
    assert_state_accurate(got, exact, magnitude)
    return got


def bias_of(kind, random, *shape):
    """A mask is zero, with runs of -inf that cover whole tiles for some queries."""
    bias = 2 * random.normal(*shape)
    if kind == "finite":
        return bias
    if kind == "holes":
        return bias.masked_fill(bias < -1, -INF)
    runs = random.normal(*shape[:2], shape[2] // 8 + 1, shape[3] // 90 + 1) > 0
    hidden = runs.repeat_interleave(8, 2).repeat_interleave(90, 3)[:, :, : shape[2], : shape[3]]
    return torch.zeros_like(bias).masked_fill(hidden, -INF)


kinds = st.sampled_from(["finite", "holes", "mask"])


def test_the_reference_is_the_formula():
    q, k, v, bias = Random(torch.float64).normal(4, 2, 6, 6)
    slopes, bias = torch.tensor([0.5, 3]), bias.masked_fill(bias < -1, -INF)
    scores = 1.5 * (0.7 * q @ k.mT / 1.5).tanh() + slopes[:, None, None] * bias
    out, lse = reference.varlen_attention(
        *(x.transpose(0, 1) for x in (q, k, v)),
        *[offsets([6])] * 2,
        scale=0.7,
        causal=False,
        softcap=1.5,
        bias=bias[None],
        bias_slopes=slopes,
    )
    torch.testing.assert_close(out.transpose(0, 1), scores.softmax(2) @ v)
    torch.testing.assert_close(lse.T, scores.logsumexp(2))


@given(
    function=st.sampled_from(DENSE),
    seed=seeds,
    types=st.tuples(dtypes, dtypes),
    sequences=st.lists(st.tuples(sizes(3, 35), sizes(40, 150, 281)), min_size=1, max_size=2),
    heads=st.sampled_from([1, 2, 5, 16]),
    scale=st.sampled_from([0.4, -0.4]),
    kind=kinds,
    shared=st.tuples(st.booleans(), st.booleans()),
    more=st.sets(st.sampled_from(["causal", "window", "hide", "softcap", "bias_slopes", "sink"])),
)
def test_any_bias_with_any_mask(function, seed, types, sequences, heads, scale, kind, shared, more):
    random, (counts, lengths) = Random(types[0], seed), zip(*sequences, strict=True)
    shape = 1 if shared[0] else len(counts), 1 if shared[1] else heads, max(counts), max(lengths)
    bias = bias_of(kind, Random(types[1], seed), *shape[:3], shape[3] + seed % 2)
    every = {
        "causal": True,
        "window": 100,
        "hide": random.normal(1, *shape[2:]) > 1,
        "softcap": 1.3,
        "bias_slopes": every_other(torch.linspace(0.1, 2, heads)),
        "sink": torch.linspace(-1, 2, heads),
    }
    options = {"causal": False} | {name: every[name] for name in more}
    q, keys = random.normal(sum(counts), heads, 32), [random.normal(n, 32) for n in lengths]
    check(function, q, keys, counts, scale=scale, bias=scattered(bias, random), **options)


@given(
    seed=seeds,
    dtype=dtypes,
    heads=st.sampled_from([1, 3, 16]),
    places=sizes(20, 200),
    kind=kinds,
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_a_list_has_a_bias_for_each_place(seed, dtype, heads, places, kind, flags):
    random, (has_gaps, by_head, starts_late, has_second) = Random(dtype, seed), flags
    cache = LatentCache.from_packed(random.normal(4, 16, 32), latent_dim=32)
    indices = torch.randint(-9 * has_gaps, 64, (3, places), generator=random.generator)
    bias = bias_of(kind, random, 3, heads if by_head else 1, 1, places)
    options = {"scale": 0.3, "bias": bias, "softcap": 2, "bias_slopes": torch.ones(heads) / 2}
    if starts_late:
        options["first_visible"] = torch.tensor([0, 3, 70])
    if has_second:
        options["segments"] = [Segment(cache, indices.flip(1), bias=bias[:1])]
    q = random.normal(3, heads, 32)
    got, exact = (
        x.sparse_mla(q, q[..., :0], cache, indices, **options) for x in (latenta, reference)
    )
    assert_state_accurate(got, exact, cache.latent.abs().max().expand_as(exact.out))


@pytest.mark.parametrize("function", DENSE)
def test_rows_that_see_nothing_or_only_late_keys(function, kernels):
    """Each band of rows skips other tiles. A slope of zero leaves -inf as it is."""
    random, bias = Random(), torch.full((1, 1, 12, 1300), -INF, dtype=torch.float16)
    bias[..., :4, 1200:], bias[..., 4:6, :70], bias[..., 5, 600] = 0, 0, 3
    q, keys = random.normal(12, 16, 32), [random.normal(1300, 32)]
    out, lse = check(function, q, keys, [12], scale=0.3, bias=bias, bias_slopes=torch.zeros(16))
    assert (out[6:] == 0).all()
    assert (lse[6:] == -INF).all()
    assert kernels == {function: 1}


@pytest.mark.parametrize("heads", [1, 3, 16])
def test_the_thread_count_changes_no_bit(heads, set_threads):
    """More threads make smaller blocks, which skip other tiles."""
    random = Random()
    q, keys = random.normal(16, heads, 64), [random.normal(500, 64)]
    options = {"scale": 0.3, "bias": bias_of("mask", random, 1, 1, 16, 500), "softcap": 4}
    options["bias"][0, 0, 3] += random.normal(500)
    states = []
    for threads in (1, 7):
        set_threads(threads)
        states.append(attend(latenta, "mla_decode", q, keys, [16], **options))
    assert_same_bits(*states)


def test_a_hidden_key_may_be_nan():
    (q, k, v), bias = Random().normal(3, 5, 2, 32), torch.zeros(1, 1, 5, 5)
    bias[..., 1] = -INF
    inputs, options = (q, k, v, *[offsets([5])] * 2), {"scale": 0.3, "bias": bias, "softcap": 3}
    clean = latenta.varlen_attention(*inputs, **options)
    k[1] = NAN
    assert_same_bits(latenta.varlen_attention(*inputs, **options), clean)


def test_a_nan_in_the_bias_spoils_only_its_row():
    random, bias = Random(), torch.full((1, 1, 2, 200), -INF)
    bias[0, 0, 0, 150], bias[0, 0, 1, 0] = NAN, 0
    q, keys = random.normal(2, 2, 32), [random.normal(200, 32)]
    out, _ = attend(latenta, "mla_decode", q, keys, [2], scale=0.3, bias=bias)
    assert out[0].isnan().all()
    assert torch.equal(out[1], keys[0][0].expand(2, -1))


@pytest.mark.parametrize("softcap", [1e-3, 1, 50, 1e20])
def test_the_cap_is_accurate_for_scores_of_any_size(softcap):
    """With one key, the LSE is the score."""
    ratios = torch.cat([torch.logspace(-20, 15, 71), torch.linspace(0, 10, 200)])
    scores = torch.cat([ratios, -ratios]) * softcap
    key = torch.ones(1, 1, 1)
    _, lse = latenta.varlen_attention(
        scores.view(1, -1, 1), key, key, *[offsets([1])] * 2, scale=1, softcap=softcap
    )
    exact = softcap * (scores.double() / softcap).tanh()
    torch.testing.assert_close(lse[0].double(), exact, rtol=2**-21, atol=0)


@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_an_8_bit_cache(quant):
    random, cache = Random(), LatentCache.allocate(10, 16, quant=quant)
    reference.write_cache(*random.normal(160, 576).split([512, 64], 1), cache, torch.arange(160))
    inputs = *random.normal(9, 8, 576).split([512, 64], 2), cache, torch.arange(10)[None]
    options = {"scale": 0.1, "cu_seqlens_q": offsets([9]), "softcap": 2.0}
    options |= {"seq_lens": torch.tensor([160]), "bias": bias_of("holes", random, 1, 8, 9, 160)}
    options["bias"][:, :, :8, :128] = -INF
    exact = reference.mla_decode(*inputs, **options)
    assert_state_accurate(latenta.mla_decode(*inputs, **options), exact)
    quicker = {"int8": "integer_products", "fp8": "round_probabilities"}[quant]
    errors = latenta.mla_decode(*inputs, **options, **{quicker: True}).out - exact.out
    assert (errors.abs().amax(2) <= 0.06 * exact.out.abs().amax(2)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": 0}, "softcap must be positive"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"softcap": INF}, "softcap must be finite"),
        ({"bias": torch.zeros(1, 1, 2, 8)}, "bias must cover the 2 queries and 9 keys"),
        ({"bias": torch.zeros(1, 1, 1, 9)}, "bias must cover the 2 queries and 9 keys"),
        ({"bias": torch.zeros(2, 1, 2, 9)}, "bias must have 1 or 1 sequences"),
        ({"bias": torch.zeros(1, 2, 2, 9)}, "bias must have 1 or 4 heads"),
        ({"bias": torch.zeros(1, 2, 9)}, "bias must have shape"),
        ({"bias": torch.zeros(1, 1, 2, 9, dtype=torch.bool)}, "bias must be .*got bool"),
        ({"bias_slopes": torch.ones(4)}, "bias_slopes must be absent without a bias"),
        ({"bias": torch.zeros(1, 1, 2, 9), "bias_slopes": torch.ones(3)}, "bias_slopes must have"),
    ],
)
@pytest.mark.parametrize("function", DENSE)
def test_refusals(checked_at_once, function, options, message):
    q, keys = torch.zeros(2, 4, 16), [torch.zeros(9, 16)]
    with pytest.raises((TypeError, ValueError), match=f"^{function}: {message}"):
        attend(latenta, function, q, keys, [2], scale=1, **options)
