import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import reference
from latenta.models.synthetic import Random
from support import INF, NAN, dtypes, every_other, index_dtypes, scattered, seeds, sizes

pytestmark = pytest.mark.usefixtures("backend")

SPECIAL = torch.tensor([0.0, -0.0, INF, -INF, NAN, -NAN, 1e-44, -1e-44, 3e38, -3e38])

KINDS = {
    "normal": lambda x: x,
    "negative": lambda x: -x.abs(),
    "ties": lambda x: (2 * x).round(),
    "near ties": lambda x: 1 + (8 * x).round() * 2.0**-23,
    "special": lambda x: SPECIAL[(x * 1000).long() % len(SPECIAL)],
    "rising": lambda x: x.sort().values,
}


@given(
    lengths=st.lists(sizes(70, 513, 2049, 9000), max_size=3),
    k=sizes(40, 512, 2048),
    kind=st.sampled_from(list(KINDS)),
    dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_random_rows(lengths, k, kind, dtype, index, seed):
    random, lengths = Random(torch.float32, seed), torch.tensor(lengths, dtype=index)
    scores = KINDS[kind](random.normal(len(lengths), max([0, *lengths.tolist()]) + 3)).to(dtype)
    scores[torch.arange(scores.shape[1]) >= lengths[:, None]] = NAN
    out = every_other(torch.zeros(len(lengths), k, dtype=torch.int32))
    latenta.topk_indices(scattered(scores, random), every_other(lengths), k, out=out)
    assert torch.equal(out, reference.topk_indices(scores, lengths, k))


@pytest.mark.parametrize("value", [0.0, -3.0, -INF, INF, NAN])
def test_equal_scores_give_the_first_places(value):
    out = latenta.topk_indices(torch.full((1, 5000), value), torch.tensor([5000]), 2048)
    assert out[0].tolist() == list(range(2048))


@pytest.mark.parametrize(
    ("k", "places"),
    [
        (1, [3]),
        (2, [3, 5]),
        (3, [3, 4, 5]),
        (4, [1, 3, 4, 5]),
        (5, [1, 2, 3, 4, 5]),
        (8, [0, 1, 2, 3, 4, 5, -1, -1]),
    ],
)
def test_nan_is_highest_and_zeros_tie(k, places):
    scores = torch.tensor([[-INF, -0.0, 0.0, -NAN, INF, NAN, 9]])
    assert latenta.topk_indices(scores, torch.tensor([6]), k)[0].tolist() == places


def test_a_row_that_misleads_the_sample():
    """Every sampled place holds a high score, so too few others reach the floor that they set."""
    length, k = 40_000, 3000
    for lanes in (4, 8, 16):
        scores = Random(torch.float32).normal(1, length)
        scores[0, torch.arange(2048) * (length - lanes) // 2048] += 100
        inputs = scores, torch.tensor([length]), k
        assert torch.equal(latenta.topk_indices(*inputs), reference.topk_indices(*inputs))


@pytest.mark.parametrize("k", [1, 2048, 50_000])
def test_threads_that_share_a_row_choose_the_same(set_threads, k):
    scores = torch.randn(1, 70_001, generator=torch.Generator().manual_seed(0)).round(decimals=2)
    lengths = torch.tensor([70_001])
    for threads in (1, 2, 7):
        set_threads(threads)
        chosen = latenta.topk_indices(scores, lengths, k)
        assert torch.equal(chosen, reference.topk_indices(scores, lengths, k))
