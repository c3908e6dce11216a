"""`sink`, `window` and `segments`, in each attention operator."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from latenta import Segment, reference
from latenta.models.synthetic import Random
from support import (
    INF,
    NAN,
    assert_accurate,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    every_other,
    exactly,
    offsets,
    paged,
    seeds,
    through_decode,
    through_varlen,
)

either = pytest.mark.parametrize("attend", [through_decode, through_varlen])


def test_the_reference_is_a_softmax_over_the_window_and_one_more_score():
    q, keys, sink = (
        Random(torch.float32).normal(3, 1, 8),
        Random(torch.float32, 1).normal(9, 8),
        0.7,
    )
    got = exactly(q, [keys], [3], scale=0.5, window=4, sink=torch.tensor([sink]))
    for t, seen in enumerate([keys[3:7], keys[4:8], keys[5:9]]):
        scores = 0.5 * seen.double() @ q[t, 0].double()
        shares = torch.cat([scores, torch.tensor([sink])]).softmax(0)[:4]
        torch.testing.assert_close(got.out[t, 0], shares @ seen.double())
        torch.testing.assert_close(got.lse[t, 0], scores.logsumexp(0))


@either
@settings(max_examples=max(settings().max_examples // 2, 15))
@given(
    data=st.data(),
    dtype=dtypes,
    heads=st.sampled_from([1, 3, 16]),
    window=st.sampled_from([None, 1, 2, 17, 64, 65, 300, 2**40]),
    causal=st.booleans(),
    has_sink=st.booleans(),
    has_visible=st.booleans(),
    seed=seeds,
)
def test_any_window_and_sink(
    backend, attend, data, dtype, heads, window, causal, has_sink, has_visible, seed
):
    random = Random(dtype, seed)
    lengths = data.draw(st.lists(st.sampled_from([0, 1, 63, 130, 700]), min_size=1, max_size=3))
    counts = [data.draw(st.sampled_from([0, 1, 5, 40])) for _ in lengths]
    q, keys = random.normal(sum(counts), heads, 80), [random.normal(x, 80) for x in lengths]
    options = {"scale": 0.4, "causal": causal, "window": window, "latent_dim": 64}
    if has_sink:
        options["sink"] = every_other(random.normal(heads, mean=6, std=2).float().clamp(max=9))
    if has_visible:
        options["visible"] = torch.randint(-1, 800, (len(q),), generator=random.generator)
    got = attend(q, keys, counts, out_dtype=torch.float32, **options)
    assert_state_accurate(got._replace(out=got.out.to(dtype)), exactly(q, keys, counts, **options))


@either
def test_a_window_over_a_context_that_is_split(backend, attend, dtype):
    random = Random(dtype)
    q, keys = random.normal(1, 16, 64), [random.normal(5000, 64)]
    options = {"scale": 0.3, "window": 2500, "sink": torch.linspace(4, 12, 16)}
    assert_state_accurate(attend(q, keys, **options), exactly(q, keys, **options))


def test_pages_before_the_window_may_be_gone(backend, dtype):
    random = Random(dtype)
    q, keys = random.normal(3, 4, 64), random.normal(600, 64)
    expected = exactly(q, [keys], [3], scale=0.3, window=100)
    keys[: 600 - 102] = NAN
    cache, table, lengths = paged([keys], 16, 64)
    table[0, : (600 - 102) // 16] = -1
    options = {"scale": 0.3, "window": 100, "cu_seqlens_q": offsets([3])}
    got = latenta.mla_decode(q, q[..., :0], cache, table, lengths, **options)
    assert_state_accurate(got, expected)


@either
def test_sinks_of_infinity_and_rows_without_keys(backend, attend):
    random = Random(torch.float32)
    q, keys = random.normal(2, 2, 32), [random.normal(9, 32), random.normal(0, 32)]
    plain = attend(q, keys, scale=0.3)
    got = attend(q, keys, scale=0.3, sink=torch.tensor([-INF, INF]))
    assert_accurate(got.out[:, 0], plain.out[:, 0])
    assert not got.out[:, 1].any()
    assert_same_bits([got.lse], [plain.lse])


def test_a_merge_applies_the_sink_once(backend, dtype):
    random = Random(dtype)
    outs, lses = random.normal(3, 5, 4, 64), random.normal(3, 5, 4).float()
    lses[:, 0] = -INF
    sink = torch.linspace(-2, 3, 4)
    got, exact = (each.merge_states(outs, lses, sink=sink) for each in (latenta, reference))
    assert_state_accurate(got, exact)


@either
@pytest.mark.parametrize(
    ("error", "text", "options"),
    [
        (ValueError, "window must be at least 1, got 0", {"window": 0}),
        (TypeError, "window must be an int", {"window": 1.5}),
        (ValueError, r"sink must have shape \[H=2\]", {"sink": torch.zeros(3)}),
        (TypeError, "sink must be float32", {"sink": torch.zeros(2).half()}),
    ],
)
def test_a_bad_option_is_named(backend, attend, error, text, options):
    with pytest.raises(error, match=text):
        attend(torch.ones(1, 2, 8), [torch.ones(3, 8)], scale=1.0, **options)


def three_segments(dtype):
    """Queries; then pages, a window of an fp8 cache, and indices into an int8 one."""
    random, lengths = Random(dtype), torch.tensor([90, 0])
    q = random.normal(2, 4, 144).split(128, 2)
    (plain, table), (fp8, window_table), (int8, _) = (
        random.paged([90, 0], 16, 128, 16, quant) for quant in (None, "fp8", "int8")
    )
    segments = [
        Segment(plain, block_table=table, seq_lens=lengths),
        Segment(fp8, block_table=window_table, seq_lens=lengths, window=20),
        Segment(int8, random.permutation(80).view(2, 40) - 5, torch.tensor([33, 40])),
    ]
    return q, segments


def attend_to(ops, q, first, **options):
    if first.indices is not None:
        return ops.sparse_mla(*q, *first[:2], counts=first.counts, scale=0.2, **options)
    pages = first.cache, first.block_table, first.seq_lens
    return ops.mla_decode(*q, *pages, window=first.window, scale=0.2, **options)


@pytest.mark.parametrize("first", range(3))
def test_one_softmax_runs_over_all_segments_and_the_sink(backend, dtype, first):
    (q, segments), sink = three_segments(dtype), torch.linspace(3, 9, 4)
    states = [attend_to(reference, q, each) for each in segments]
    own = segments.pop(first)
    got = attend_to(latenta, q, own, segments=segments, sink=sink)
    assert_state_accurate(got, reference.merge_states(*zip(*states, strict=True), sink=sink))


def test_a_bad_segment_is_named_before_anything_is_written(backend):
    q, (first, second, third) = three_segments(torch.float32)
    out = torch.full_like(q[0], 7)
    for error, text, bad in [
        (ValueError, r"segments\[1\] must have either", third._replace(block_table=q[0])),
        (ValueError, r"in segments\[1\].* indices must", third._replace(indices=third.counts)),
        (TypeError, r"segments\[1\].cache must be a LatentCache", third._replace(cache=out)),
    ]:
        with pytest.raises(error, match=text):
            attend_to(latenta, q, first, segments=[second, bad], out=out)
    assert (out == 7).all()
