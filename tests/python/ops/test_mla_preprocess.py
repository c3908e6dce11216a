from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import MLAWeights, Projection, RMSNorm, reference
from latenta.models.synthetic import V2_LITE, LayerShape, Random
from preprocessing import assert_as_accurate_as_unfused, run
from support import (
    NAN,
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    every_other,
    index_dtypes,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")

SMALL = LayerShape(hidden=96, query_rank=48, heads=3, latent=64, rope=64, nope=128, value=8)


@given(
    tokens=sizes(35, 260, 515),
    shape=st.builds(
        LayerShape,
        hidden=st.integers(20, 300),
        query_rank=st.one_of(st.none(), st.integers(20, 140)),
        heads=st.integers(1, 5),
        latent=st.integers(20, 140),
        rope=sizes(9, 32).map(lambda pairs: 2 * pairs),
        nope=sizes(40, 128, 530),
        value=st.integers(0, 9),
    ),
    pairing=st.sampled_from(["halves", "adjacent", "adjacent_to_halves", "none"]),
    flags=st.tuples(*[st.booleans()] * 4),
    dtype=dtypes,
    table_dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_any_shape_and_strides(tokens, shape, pairing, flags, dtype, table_dtype, index, seed):
    bias, absorb, transposed, scaled = flags
    random = Random(dtype, seed)
    weights = random.weights(shape, bias=bias, pairing=pairing).map(
        lambda x: scattered(x.T, random).T if transposed and x.dim() == 2 else scattered(x, random)
    )
    if scaled:
        weights = replace(weights, latent_scale=1.3, position_scaling=(0.1, 8))
    hidden = scattered(random.normal(tokens, shape.hidden), random)
    cos_sin = scattered(latenta.rope_table(50, shape.rope).to(table_dtype), random)
    positions = every_other(torch.randint(50, (tokens,), generator=random.generator).to(index))
    slots = every_other(torch.randperm(tokens, generator=random.generator).to(index) - 1)
    assert_as_accurate_as_unfused(hidden, weights, cos_sin, positions, slots, absorb=absorb)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    "shape", [V2_LITE._replace(heads=4), LayerShape(7168, 1536, 2)], ids=["V2-Lite", "V3"]
)
def test_deepseek_widths(dtype, shape, tokens):
    random, places = Random(dtype), torch.arange(tokens)
    inputs = random.normal(tokens, shape.hidden), random.weights(shape), latenta.rope_table(40, 64)
    assert_as_accurate_as_unfused(*inputs, places, places)


def test_1025_equal_tokens_give_equal_rows(dtype):
    random = Random(dtype)
    hidden = random.normal(1, SMALL.hidden).expand(1025, -1)
    inputs = (hidden, random.weights(SMALL), latenta.rope_table(9, 64), torch.full((1025,), 5))
    *queries, latent, rope = run(latenta.mla_preprocess, *inputs, torch.arange(1025))
    for rows in (*queries, latent.flatten(0, 1)[:1025], rope.flatten(0, 1)[:1025]):
        assert rows.abs().sum() > 0
        assert_same_bits([rows[1:]], [rows[:-1]])


def passing_on(width, pairing, eps=1e-6):
    """A layer of one head whose every projection hands its input on."""
    same = torch.eye(width)
    twice = Projection(torch.cat([same, same]))
    return MLAWeights(
        heads=1,
        scale=1.0,
        q_up=twice,
        kv_down=twice,
        kv_norm=RMSNorm(torch.ones(width), eps=eps),
        kv_up=twice,
        out=Projection(same),
        pairing=pairing,
    )


@pytest.mark.parametrize("op", [latenta.mla_preprocess, reference.mla_preprocess])
@pytest.mark.parametrize(
    ("pairing", "given", "expected"),
    [
        ("halves", [1, 0, 0, 0], [0.5403, 0, 0.8415, 0]),
        ("adjacent", [1, 0, 0, 0], [0.5403, 0.8415, 0, 0]),
        ("adjacent_to_halves", [0, 1, 0, 0], [-0.8415, 0, 0.5403, 0]),
        ("none", [1, 0, 0, 0], [1, 0, 0, 0]),
    ],
)
def test_rotation_by_one_radian(op, pairing, given, expected):
    cos_sin = latenta.rope_table(2, 4, theta=1.0)
    inputs = (torch.tensor([given]).float(), passing_on(4, pairing), cos_sin, torch.tensor([1]))
    _, q_rope, _, rope = run(op, *inputs, torch.tensor([0]))
    assert q_rope[0, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert rope[0, 0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("op", [latenta.mla_preprocess, reference.mla_preprocess])
def test_the_norm_uses_its_own_eps(op):
    inputs = (torch.full((1, 6), 0.001), passing_on(6, "none", eps=1e-5), None, None)
    latent = run(op, *inputs, torch.tensor([0]))[2]
    assert latent[0, 0].tolist() == pytest.approx([0.301511] * 6, abs=1e-6)


def test_results_may_be_slices_of_one_tensor(dtype):
    random, places = Random(dtype), torch.arange(2)
    inputs = (
        random.normal(2, 96),
        random.weights(SMALL),
        latenta.rope_table(2, 64),
        places,
        places,
    )
    expected = run(latenta.mla_preprocess, *inputs, absorb=False)
    fused = scattered(torch.zeros(2, 3, 192, dtype=dtype), random)
    run(latenta.mla_preprocess, *inputs, absorb=False, q=fused[..., :128], q_rope=fused[..., 128:])
    assert_same_bits([fused], [torch.cat(expected[:2], dim=2)])
    assert_surroundings_intact(fused)


@pytest.mark.parametrize("garbage", [-5, 2**40])
def test_a_padding_token_may_hold_anything(dtype, garbage):
    random = Random(dtype)
    hidden, rest = random.normal(2, 96), (random.weights(SMALL), latenta.rope_table(9, 64))
    slots = torch.tensor([3, -1])
    clean = run(latenta.mla_preprocess, hidden, *rest, torch.tensor([4, 0]), slots)
    hidden[1] = NAN
    dirty = run(latenta.mla_preprocess, hidden, *rest, torch.tensor([4, garbage]), slots)
    assert_same_bits([x[0] for x in dirty], [x[0] for x in clean])
    assert dirty[3].any(dim=2).flatten().nonzero().tolist() == [[3]]


def test_the_thread_count_changes_no_bit(dtype, set_threads):
    random, places = Random(dtype), torch.arange(600)
    inputs = (random.normal(600, 96), random.weights(SMALL), latenta.rope_table(600, 64), places)
    results = []
    for threads in (1, 3, 17):
        set_threads(threads)
        results.append(run(latenta.mla_preprocess, *inputs, places % 90))
        assert_same_bits(results[0], results[-1])
