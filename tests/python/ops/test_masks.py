"""Bands and full masks, in each dense attention operator."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import Segment, reference
from latenta.models.synthetic import Random
from support import (
    INF,
    assert_state_accurate,
    dtypes,
    exactly,
    offsets,
    paged,
    scattered,
    seeds,
    sizes,
    through_decode,
    through_varlen,
)

pytestmark = pytest.mark.usefixtures("backend")


def through_pages(q, keys, counts, **options):
    cache, *pages = paged(keys, 16, q.shape[2])
    rows = cache.latent[:, :, None]
    return latenta.paged_attention(q, rows, rows, *pages, cu_seqlens_q=offsets(counts), **options)


OPERATORS = [through_decode, through_varlen, through_pages]


@given(
    op=st.sampled_from(OPERATORS),
    seed=seeds,
    dtype=dtypes,
    sequences=st.lists(st.tuples(sizes(3, 35), sizes(40, 150)), min_size=1, max_size=2),
    heads=st.sampled_from([1, 2, 5, 16]),
    scale=st.sampled_from([0.4, -0.4, 0.0]),
    causal=st.booleans(),
    window=st.sampled_from([None, None, 30]),
    masks=st.sets(st.sampled_from(["first_visible", "visible", "hide"]), min_size=1),
)
def test_any_mask(op, seed, dtype, sequences, heads, scale, causal, window, masks):
    random, (counts, lengths) = Random(dtype, seed), zip(*sequences, strict=True)
    q, keys = random.normal(sum(counts), heads, 32), [random.normal(n, 32) for n in lengths]
    bounds = torch.randint(-5, max(lengths) + 5, (2, len(q)), generator=random.generator)
    shape = len(counts) if seed % 2 else 1, max(counts) + 1, max(lengths) + 3
    hide = (random.normal(*shape) > 0).to([torch.bool, torch.int8, torch.uint8][seed % 3])
    hide = hide if hide.dtype == torch.bool else scattered(hide * (1 << seed % 8), random)
    every = {"first_visible": bounds[0] // 2, "visible": bounds[1], "hide": hide}
    options = {"scale": scale, "causal": causal, "window": window} | {x: every[x] for x in masks}
    assert_state_accurate(op(q, keys, counts, **options), exactly(q, keys, counts, **options))


@pytest.mark.parametrize("op", OPERATORS)
def test_a_band_is_the_mask_that_spells_it_out(op):
    random, i, j = Random(), torch.arange(70), torch.arange(90)
    q, keys = random.normal(70, 2, 64), [random.normal(90, 64)]
    outside = (j < i[:, None] + 5) | (j > i[:, None] + 30)
    scores = (0.3 * q.double() @ keys[0].double().T).masked_fill(outside[:, None], -INF)
    exact = latenta.AttentionState(scores.softmax(2) @ keys[0].double(), scores.logsumexp(2))
    for mask in ({"first_visible": i + 5, "visible": i + 31}, {"hide": outside[None]}):
        assert_state_accurate(op(q, keys, [70], scale=0.3, causal=False, **mask), exact)


@pytest.mark.parametrize("op", OPERATORS)
def test_whole_splits_and_whole_rows_may_be_hidden(op):
    random, hide = Random(), torch.zeros(1, 3, 1300, dtype=torch.bool)
    q, keys = random.normal(3, 4, 32), [random.normal(1300, 32)]
    hide[0, 0], hide[0, 1, :1200] = True, True
    options = {"scale": 0.3, "hide": hide, "first_visible": torch.tensor([0, 0, 1100])}
    got = op(q, keys, [3], **options)
    assert_state_accurate(got, exactly(q, keys, [3], **options))
    assert not got.out[0].any()
    assert (got.lse[0] == -INF).all()


def test_further_segments_are_not_masked():
    random = Random()
    own, other = (paged([random.normal(20, 32)], 8, 32) for _ in range(2))
    q = random.normal(1, 4, 32).split([32, 0], 2)
    masks = {"hide": torch.ones(1, 1, 20, dtype=torch.bool), "first_visible": torch.tensor([20])}
    more = [Segment(other[0], block_table=other[1], seq_lens=other[2])]
    got = latenta.mla_decode(*q, *own, scale=0.3, segments=more, **masks)
    assert_state_accurate(got, reference.mla_decode(*q, *other, scale=0.3))


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize(
    ("hide", "message"),
    [
        (torch.zeros(1, 2, 8, dtype=torch.bool), "hide must cover the 2 queries and 9 keys"),
        (torch.zeros(1, 1, 9, dtype=torch.bool), "hide must cover the 2 queries and 9 keys"),
        (
            torch.zeros(2, 2, 9, dtype=torch.bool),
            "hide must have one mask, or one for each of the 1",
        ),
        (torch.zeros(2, 9, dtype=torch.bool), "hide must have shape"),
        (torch.zeros(1, 2, 9), "hide must be bool, got float32"),
    ],
)
def test_refusals(checked_at_once, op, hide, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op(torch.zeros(2, 1, 16), [torch.zeros(9, 16)], [2], scale=1, hide=hide)
