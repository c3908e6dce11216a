import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import LatentCache, reference
from latenta.models.synthetic import Random
from support import (
    INF,
    NAN,
    assert_accurate,
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    every_other,
    index_dtypes,
    offsets,
    paged,
    quantised_like,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


@given(
    sequences=st.lists(st.tuples(sizes(3, 1), sizes(60, 129, 1100)), min_size=1, max_size=3),
    heads=sizes(5, 32, 64, 70),
    width=sizes(9, 48, 128, 128, 300),
    page_size=st.sampled_from([1, 3, 64]),
    quant=st.sampled_from([None, None, "fp8", "int8"]),
    causal=st.booleans(),
    dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_random_shapes(sequences, heads, width, page_size, quant, causal, dtype, index, seed):
    random = Random(dtype, seed)
    counts, lengths = zip(*sequences, strict=True)
    cache, *pages = paged([random.normal(n, width) for n in lengths], page_size, width, random)
    cache = quantised_like(cache, quant, 1, "apart", random) if quant else cache
    pages = [every_other(x.to(index)) for x in pages]
    q, weights = (
        scattered(random.normal(sum(counts), heads, width), random, 8),
        random.normal(sum(counts), heads),
    )
    options = {"cu_seqlens_q": offsets(counts, index), "causal": causal}
    out = scattered(torch.zeros(sum(counts), max(lengths) + 1), random)
    latenta.index_scores(q, weights, cache, *pages, out=out, **options)
    exact = reference.index_scores(q, weights, cache, *pages, **options)[:, : out.shape[1]]
    unseen = exact == -INF
    assert torch.equal(out == -INF, unseen)
    # Signed weights cancel, so each score is a narrow row, judged by the size of its terms.
    size = reference.index_scores(q, weights.abs(), cache, *pages, **options)[:, : out.shape[1]] + 1
    assert_accurate(*(x.masked_fill(unseen, 0)[..., None] for x in (out, exact, size)))
    assert_surroundings_intact(out)


def test_relu_comes_before_the_signed_weights(dtype):
    keys = torch.tensor([[[1.0], [-2], [NAN], [NAN]]], dtype=dtype).repeat(1, 1, 16)
    q = torch.tensor([[[1.0], [-1], [2], [0]]], dtype=dtype).repeat(1, 1, 16)
    weights = torch.tensor([[3.0, -5, 1, 9]])
    scores = latenta.index_scores(q, weights, keys, torch.tensor([[0]]), torch.tensor([3]))
    torch.testing.assert_close(
        scores, torch.tensor([[10, -20, NAN, -INF]]), equal_nan=True, rtol=0, atol=0
    )


def test_vllms_planar_pages_are_written_and_read_in_place():
    """The layout is stored by users: a page's fp8 codes, then its float32 scales."""
    random, buffer = Random(), torch.full((3, 2, 16, 132), 255, dtype=torch.uint8)
    keys, slots = random.normal(13, 128), torch.arange(32, 45)
    cache = LatentCache.from_planar(buffer[:, 1])
    latenta.write_cache(keys, keys[:, :0], cache, slots)
    scales = keys.float().abs().amax(1, keepdim=True) / 448
    codes, expected = (keys / scales).to(torch.float8_e4m3fn), torch.full_like(buffer, 255)
    expected[2, 1].view(-1)[: 13 * 128] = codes.view(torch.uint8).flatten()
    expected[2, 1].view(-1)[16 * 128 :][: 13 * 4] = scales.view(torch.uint8).flatten()
    assert torch.equal(buffer, expected)
    assert_same_bits([cache.latent[2, :13], cache.scale[2, :13]], [codes, scales])

    q, weights = random.normal(1, 64, 128), random.normal(1, 64)
    scores = latenta.index_scores(q, weights, buffer[:, 1], torch.tensor([[2]]), torch.tensor([13]))
    exact = weights.double() @ (q[0].double() @ (codes.double() * scales).T).relu() / 8192**0.5
    assert_accurate(scores[:, :13], exact, torch.ones(1, 13))


def test_threads_change_no_bit(set_threads):
    random = Random()
    keys, table = random.paged([5000], 16, 128, 0)
    inputs = random.normal(1, 8, 128), random.normal(1, 8), keys, table, torch.tensor([5000])
    results = []
    for threads in (1, 3, 17):
        set_threads(threads)
        results.append(latenta.index_scores(*inputs))
    assert_same_bits(results[1:], results[:1] * 2)
