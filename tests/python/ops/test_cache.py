import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpus
import latenta
from latenta import LatentCache, reference
from latenta.models.synthetic import Random
from support import (
    assert_same_bits,
    assert_surroundings_intact,
    dtypes,
    every_other,
    index_dtypes,
    offsets,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


def test_a_negative_slot_is_not_written(dtype):
    cache = LatentCache.allocate(2, 4, latent_dim=8, rope_dim=2, dtype=dtype)
    rows = torch.ones(2, 8, dtype=dtype), torch.ones(2, 2, dtype=dtype)
    latenta.write_cache(*rows, cache, torch.tensor([3, -1]))
    assert cache.latent.sum(2).flatten().tolist() == [0, 0, 0, 8, 0, 0, 0, 0]
    assert cache.rope.sum(2).flatten().tolist() == [0, 0, 0, 2, 0, 0, 0, 0]


@given(
    tokens=sizes(9, 400),
    pages=st.integers(1, 9),
    page_size=st.sampled_from([1, 3, 64]),
    widths=st.tuples(sizes(20, 512), sizes(5, 64)),
    dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_writing_and_reading_any_slots(
    backend, tokens, pages, page_size, widths, dtype, index, seed
):
    random = Random(dtype, seed)
    cache = LatentCache(*(scattered(random.normal(pages, page_size, w), random) for w in widths))
    expected = LatentCache(cache.latent.clone(), cache.rope.clone())
    rows = [scattered(random.normal(tokens, w), random) for w in widths]
    # Negative and repeated slots are among them.
    slots = every_other(
        torch.randint(-3, pages * page_size, (tokens,), generator=random.generator).to(index)
    )
    if backend in gpus.BACKENDS:  # There a repeated slot may get a mixture of its tokens.
        slots[(slots[:, None] == slots).tril(-1).any(1)] = -1
    latenta.write_cache(*rows, cache, slots)
    reference.write_cache(*rows, expected, slots)
    assert_same_bits([cache.latent, cache.rope], [expected.latent, expected.rope])
    assert_surroundings_intact(cache.latent)

    read = latenta.read_cache(cache, slots, latent=rows[0])
    assert read.latent is rows[0]
    assert_same_bits(read, [x.to(dtype) for x in reference.read_cache(expected, slots)])
    assert_surroundings_intact(read.latent)


@given(
    counts=st.lists(st.integers(0, 5), max_size=5),
    page_size=st.sampled_from([1, 3, 64]),
    index=index_dtypes,
    seed=seeds,
)
def test_slots_of_any_packed_batch(counts, page_size, index, seed):
    generator = Random(seed=seed).generator
    table = every_other(torch.randint(2**31 - 1, (len(counts), 4), generator=generator).to(index))
    positions = torch.randint(-2, 4 * page_size, (sum(counts),), generator=generator).to(index)
    inputs, cu = (every_other(positions), table, page_size), offsets(counts, index)
    assert_same_bits(
        [latenta.slots_of(*inputs, cu_seqlens=cu)], [reference.slots_of(*inputs, cu_seqlens=cu)]
    )


def test_slots_of_one_token_a_sequence():
    table = torch.tensor([[7, 2], [5, -1], [-1, -1]])
    assert latenta.slots_of(torch.tensor([5, 3, -1]), table, 4).tolist() == [9, 23, -1]


def test_a_packed_cache_is_the_buffer_itself():
    packed = torch.zeros(2, 3, 10)
    cache = LatentCache.from_packed(packed, latent_dim=8)
    latenta.write_cache(torch.ones(1, 8), torch.full((1, 2), 2.0), cache, torch.tensor([4]))
    assert packed[1, 1].tolist() == [1] * 8 + [2] * 2
