import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpus
import latenta
from latenta import LatentCache, reference
from latenta.bench.measure import peak_memory
from latenta.models.synthetic import Random
from support import (
    assert_same_bits,
    assert_state_accurate,
    assert_surroundings_intact,
    dtypes,
    every_other,
    index_dtypes,
    offsets,
    paged,
    scattered,
    seeds,
    sizes,
)

pytestmark = pytest.mark.usefixtures("backend")


@given(
    sequences=st.lists(
        st.tuples(sizes(5, 1, 19), sizes(40, 127, 129, 513, 1100)), min_size=1, max_size=4
    ),
    heads=sizes(9, 16, 17, 70),
    latent=sizes(40, 64, 129, 512),
    rope=sizes(9, 0, 64),
    page_size=st.sampled_from([1, 3, 16, 64, 200]),
    sharpness=st.sampled_from([0.1, 1, 6]),
    causal=st.booleans(),
    dtype=dtypes,
    index=index_dtypes,
    seed=seeds,
)
def test_any_shape_and_strides(
    sequences, heads, latent, rope, page_size, sharpness, causal, dtype, index, seed
):
    random = Random(dtype, seed)
    counts, lengths = zip(*sequences, strict=True)
    cache, *pages = paged(
        [random.normal(n, latent + rope) for n in lengths], page_size, latent, random
    )
    cache = LatentCache(scattered(cache.latent, random), scattered(cache.rope, random))
    pages = [every_other(each.to(index)) for each in pages]
    q, q_rope = (scattered(random.normal(sum(counts), heads, w), random) for w in (latent, rope))
    options = {
        "scale": sharpness / max(latent + rope, 1) ** 0.5,
        "cu_seqlens_q": every_other(offsets(counts, index)),
        "causal": causal,
    }
    out = scattered(q, random)
    state = latenta.mla_decode(q, q_rope, cache, *pages, out=out, **options)

    # The same scores over absolute values: the latent moves into the rope part.
    both = LatentCache(cache.latent.abs(), torch.cat([cache.latent, cache.rope], dim=2))
    magnitude = reference.mla_decode(0 * q, torch.cat([q, q_rope], 2), both, *pages, **options).out
    assert_state_accurate(
        state, reference.mla_decode(q, q_rope, cache, *pages, **options), magnitude
    )
    assert_surroundings_intact(out)


@pytest.mark.parametrize("heads", [16, 20, 23, 128])
@pytest.mark.parametrize("scale", [0.01, 0.07, 0.3])
def test_deepseek_shapes(dtype, heads, scale):
    random = Random(dtype)
    cache, table = random.paged([2100, 77], 64)
    inputs = (random.normal(2, heads, 512), random.normal(2, heads, 64), cache, table)
    lengths = torch.tensor([2100, 77])
    assert_state_accurate(
        latenta.mla_decode(*inputs, lengths, scale=scale),
        reference.mla_decode(*inputs, lengths, scale=scale),
    )


def test_every_cache_layout_gives_the_same_bits(dtype):
    random = Random(dtype)
    fused, table = random.paged([300], 16)
    layers = torch.zeros(fused.pages, 3, 16, 576, dtype=dtype)
    layers[:, 1] = torch.cat([fused.latent, fused.rope], dim=2)
    q = random.normal(1, 16, 512), random.normal(1, 16, 64)
    split = LatentCache(fused.latent.contiguous(), fused.rope.contiguous())
    states = [
        latenta.mla_decode(*q, cache, table, torch.tensor([300]), scale=0.1)
        for cache in (fused, split, LatentCache.from_packed(layers[:, 1]))
    ]
    assert_same_bits(states[0], states[1])
    assert_same_bits(states[0], states[2])


def test_no_sequences():
    cache = LatentCache.allocate(0, 4, latent_dim=8, rope_dim=2, dtype=torch.float32)
    nothing = torch.zeros(0, 0, dtype=torch.int32), torch.zeros(0, dtype=torch.int32)
    state = latenta.mla_decode(torch.zeros(0, 3, 8), torch.zeros(0, 3, 2), cache, *nothing, scale=1)
    assert (state.out.shape, state.lse.shape) == ((0, 3, 8), (0, 3))


def test_a_page_beyond_two_to_the_32_bytes():
    # Only the pages in use are ever touched, so the rest takes no memory.
    pages = 2**31 // (64 * 576) + 2
    cache = LatentCache.from_packed(torch.empty(pages, 64, 576, dtype=torch.bfloat16))
    random, table = Random(), torch.tensor([[pages - 1]], dtype=torch.int32)
    slots = latenta.slots_of(torch.arange(9), table, 64, cu_seqlens=offsets([9]))
    rows = random.normal(9, 512), random.normal(9, 64)
    latenta.write_cache(*rows, cache, slots.int())
    assert_same_bits(rows, [cache.latent[-1, :9], cache.rope[-1, :9]])
    inputs = (random.normal(1, 4, 512), random.normal(1, 4, 64), cache, table, torch.tensor([9]))
    assert_state_accurate(
        latenta.mla_decode(*inputs, scale=0.1), reference.mla_decode(*inputs, scale=0.1)
    )


def test_scratch_memory_does_not_grow_with_queries_or_keys(backend):
    if backend in gpus.BACKENDS:
        pytest.skip("the profiler does not see a GPU's memory; backends/cuda checks the size")

    def scratch(queries, length):
        random = Random()
        cache, table = random.paged([length], 64, 32, 8)
        q = random.normal(queries, 4, 32), random.normal(queries, 4, 8)
        given = {"out": torch.empty_like(q[0]), "lse": torch.empty(queries, 4), "scale": 1.0}
        lengths, cu = torch.tensor([length]), offsets([queries])
        return peak_memory(
            lambda: latenta.mla_decode(*q, cache, table, lengths, cu_seqlens_q=cu, **given)
        )

    assert 0 < scratch(100, 500) == scratch(500, 5000)


@pytest.mark.parametrize(("sequences", "keys"), [(1, 64), (1, 4096), (8, 64)])
def test_scratch_memory_follows_the_work_and_not_the_threads(set_threads, sequences, keys):
    random = Random()
    cache, table = random.paged([keys] * sequences, 64)
    q = random.normal(sequences, 128, 512), random.normal(sequences, 128, 64)
    spacious, lengths = table.repeat(1, 64), torch.full([sequences], keys)
    slots = torch.arange(keys).repeat(sequences, 64)
    k = random.normal(sequences, 1, 64 * keys, 32)
    set_threads(64)
    for call in (
        lambda: latenta.mla_decode(*q, cache, spacious, lengths, scale=0.1),
        lambda: latenta.sparse_mla(*q, cache, slots, counts=lengths, scale=0.1),
        lambda: latenta.varlen_attention(
            q[0][..., :32], k, k, offsets([1] * sequences), None, k_lens=lengths, scale=0.1
        ),
    ):
        assert peak_memory(call) < 32 << 20


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(("heads", "queries"), [(128, 1), (40, 2), (20, 1), (12, 2)])
def test_threads_that_share_the_heads_change_no_bit(set_threads, quant, rounded, heads, queries):
    random, states = Random(), []
    cache, table = random.paged([700], 16, 128, 16, quant)
    q, places = random.normal(queries, heads, 144).split(128, 2), (table, torch.tensor([700]))
    options = {"scale": 0.2, "cu_seqlens_q": torch.tensor([0, queries])}
    for threads in (1, 3, 24):
        set_threads(threads)
        states.append(
            latenta.mla_decode(*q, cache, *places, round_probabilities=rounded, **options)
        )
    for state in states[1:]:
        assert_same_bits(state, states[0])
