import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpus
import latenta
from latenta import LatentCache, reference
from latenta.models.synthetic import Random
from latenta.reference.accuracy import lse_errors
from support import (
    INF,
    NAN,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    every_other,
    index_dtypes,
    quantised_like,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


@given(
    tokens=st.integers(0, 3),
    heads=st.sampled_from([1, 5, 16, 40, 70]),
    k=sizes(70, 129, 600),
    widths=st.sampled_from([(32, 0), (37, 3), (256, 8), (512, 64)]),
    page_size=st.sampled_from([1, 3, 64]),
    holes=st.sampled_from([0, 0.1, 0.97]),
    sharpness=st.sampled_from([0.1, 1, 6]),
    quant=st.sampled_from([None, None, "fp8", "int8"]),
    flags=st.tuples(*[st.booleans()] * 3),
    dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_random_shapes(
    tokens, heads, k, widths, page_size, holes, sharpness, quant, flags, dtype, index, seed
):
    random, (counted, sunk, invariant) = Random(dtype, seed), flags
    cache, _ = random.paged([192], page_size, *widths)
    cache.latent[0, 0] = NAN  # No index names it; the others repeat.
    cache = quantised_like(cache, quant, 1, "entries", random) if quant else cache
    indices = torch.randint(1, 192, (tokens, k), generator=random.generator, dtype=index)
    absent = torch.rand(tokens, k, generator=random.generator) < holes
    indices[absent] = (-1, torch.iinfo(index).min)[seed % 2]
    options = {"scale": sharpness / sum(widths) ** 0.5}
    if counted:
        options["counts"] = torch.randint(k + 1, (tokens,), generator=random.generator)
        indices[torch.arange(k) >= options["counts"][:, None]] = 2**30
    if sunk:
        options["sink"] = every_other(random.normal(heads).float() * 3)
    inputs = *(random.normal(tokens, heads, w) for w in widths), cache, every_other(indices)
    largest, exact = torch.zeros(tokens, heads), torch.zeros(tokens, heads, dtype=torch.float64)
    state = latenta.sparse_mla(*inputs, max_logits=largest, batch_invariant=invariant, **options)
    assert_state_accurate(state, reference.sparse_mla(*inputs, max_logits=exact, **options))
    assert (lse_errors(largest, exact) <= 1).all()


def ramp(count, dtype):
    rows = torch.arange(count).to(dtype)[:, None, None].repeat(1, 1, 40)
    return LatentCache.from_packed(rows, latent_dim=32)


def test_repeats_count_twice_and_a_row_without_keys_is_empty(dtype):
    q, largest = torch.zeros(2, 3, 40, dtype=dtype).split(32, 2), torch.full((2, 3), 7.0)
    indices = torch.tensor([[6, -1, 6, 0, -5], [-1] * 5])
    out, lse = latenta.sparse_mla(
        *q, ramp(8, dtype), indices, scale=1.0, max_logits=largest, sink=torch.full((3,), -INF)
    )
    assert [row.unique().tolist() for row in out] == [[4], [0]]
    assert lse[:, 0].tolist() == pytest.approx([math.log(3), -INF])
    assert largest[:, 0].tolist() == [0, -INF]


@pytest.mark.parametrize("k", [4, 4096], ids=["whole", "split"])
def test_the_sink_counts_once_however_the_keys_are_split(k, dtype):
    q, sink = (
        torch.zeros(1, 4, 40, dtype=dtype).split(32, 2),
        torch.tensor([math.log(k), math.log(3 * k), -INF, INF]),
    )
    out, lse = latenta.sparse_mla(*q, ramp(9, dtype), torch.full((1, k), 8), scale=1.0, sink=sink)
    assert out[0, :, 0].tolist() == pytest.approx([4, 2, 8, 0], rel=1e-5)
    assert lse[0].tolist() == pytest.approx([math.log(k)] * 4)


@pytest.mark.skipif(gpus.TRITON, reason="PyTorch runs one operator there, and Triton the other")
def test_a_whole_sequence_gives_the_bits_of_dense_decode_whatever_its_batch_mates():
    random = Random()
    cache, table = random.paged([1100], 16, 64, 8)
    slots = latenta.slots_of(torch.arange(1100), table, 16, cu_seqlens=torch.tensor([0, 1100]))
    q, options = random.normal(3, 4, 72), {"scale": 0.2, "batch_invariant": True}
    dense = latenta.mla_decode(*q[:1].split(64, 2), cache, table, torch.tensor([1100]), **options)
    indices = torch.stack([slots, slots.flip(0), slots // 2])
    assert_same_bits(
        [x[:1] for x in latenta.sparse_mla(*q.split(64, 2), cache, indices, **options)], dense
    )
