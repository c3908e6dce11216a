"""Shapes and layouts that tensor cores take; random ones mostly get the general kernels."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from gpus import EMULATED, emulator, needs_emulation
from latenta import LatentCache, Projection, reference
from latenta.models.synthetic import LayerShape, Random
from latenta.ops.project import project_heads
from latenta.weights import quantization
from preprocessing import assert_as_accurate_as_unfused
from support import (
    assert_accurate,
    assert_state_accurate,
    assert_surroundings_intact,
    chunks,
    every_other,
    exactly,
    index_dtypes,
    offsets,
    paged,
    quantised_like,
    scattered,
    seeds,
    sizes,
    through_decode,
    through_varlen,
)

pytestmark = pytest.mark.usefixtures("gpu")

halves = st.sampled_from([torch.bfloat16, torch.float16])
# Multiprocessors, and KiB of shared memory for a block.
cards = st.tuples(st.sampled_from([1, 4, 132]), st.sampled_from([99, 163, 227]))
fewer = settings(max_examples=settings().max_examples // 2)


@contextmanager
def on_tensor_cores(card=(4, 227), used=True):
    """Under emulation, takes the card's limits, and proves that `mma` ran."""
    if not EMULATED:
        yield
        return
    device = emulator.runtime.device
    device.multiprocessors, device.shared_per_block = card[0], card[1] << 10
    device.major = 9 if card[1] == 227 else 8
    device.shared_per_multiprocessor = (card[1] + 1) << 10
    before = emulator.settings.statistics.mma
    yield
    assert emulator.settings.statistics.mma > before or not used


@given(
    sequences=st.lists(st.tuples(sizes(3, 1, 5), sizes(70, 129, 300)), min_size=1, max_size=3),
    heads=st.sampled_from([1, 5, 16, 17, 40, 70]),
    latent=st.sampled_from([32, 256, 264, 504, 512]),
    rope=chunks(64, 0, 64),
    page_size=st.sampled_from([1, 3, 16, 64]),
    sharpness=st.sampled_from([0.1, 1, 6]),
    flags=st.tuples(st.booleans(), st.booleans()),
    dtype=halves,
    index=index_dtypes,
    card=cards,
    seed=seeds,
)
def test_decode(
    sequences, heads, latent, rope, page_size, sharpness, flags, dtype, index, card, seed
):
    random = Random(dtype, seed)
    counts, lengths = zip(*sequences, strict=True)
    cache, *pages = paged(
        [random.normal(n, latent + rope) for n in lengths], page_size, latent, random
    )
    cache = LatentCache(*(scattered(part, random, 8) for part in (cache.latent, cache.rope)))
    pages = [every_other(each.to(index)) for each in pages]
    q = [scattered(random.normal(sum(counts), heads, w), random, 8) for w in (latent, rope)]
    scale = sharpness / (latent + rope) ** 0.5
    options = {"scale": scale, "cu_seqlens_q": offsets(counts, index), "causal": flags[0]}
    out = scattered(q[0], random, 2)
    with on_tensor_cores(card, used=any(min(each) for each in sequences)):
        state = latenta.mla_decode(*q, cache, *pages, out=out, batch_invariant=flags[1], **options)
    assert_state_accurate(state, reference.mla_decode(*q, cache, *pages, **options))
    assert_surroundings_intact(out)


@given(
    sequences=st.lists(
        st.tuples(sizes(20, 1, 65, 140), sizes(70, 128, 300)), min_size=1, max_size=3
    ),
    heads=st.sampled_from([(1, 1), (2, 1), (2, 3)]),
    key_width=chunks(64, 128, 136, 192),
    value_width=st.sampled_from([32, 64, 72, 128, 200, 256]),
    rope=st.one_of(st.none(), st.tuples(chunks(64, 64), st.booleans())),
    sharpness=st.sampled_from([0.1, 1, 6]),
    flags=st.tuples(st.booleans(), st.booleans()),
    dtype=halves,
    card=cards,
    seed=seeds,
)
def test_varlen(
    sequences, heads, key_width, value_width, rope, sharpness, flags, dtype, card, seed
):
    random, (kv_heads, group) = Random(dtype, seed), heads
    cu_seqlens = [offsets([each[i] for each in sequences]) for i in (0, 1)]
    queries, keys = (int(cu[-1]) for cu in cu_seqlens)

    def normal(*shape):
        return scattered(random.normal(*shape), random, 8)

    q = normal(queries, kv_heads * group, key_width)
    inputs = (
        q,
        normal(keys, kv_heads, key_width),
        normal(keys, kv_heads, value_width),
        *cu_seqlens,
    )
    options = {"causal": flags[0], "scale": sharpness / (key_width + 32) ** 0.5}
    if rope is not None:
        options["q_rope"] = normal(*q.shape[:2], rope[0])
        options["k_rope"] = normal(keys, 1 if rope[1] else kv_heads, rope[0])
    out = normal(*q.shape[:2], value_width)
    with on_tensor_cores(card, used=any(min(each) for each in sequences)):
        state = latenta.varlen_attention(*inputs, out=out, batch_invariant=flags[1], **options)
    assert_state_accurate(state, reference.varlen_attention(*inputs, **options))
    assert_surroundings_intact(out)


@pytest.mark.parametrize("attend", [through_decode, through_varlen])
@pytest.mark.parametrize("invariant", [False, True])
def test_more_sequences_than_the_plan_has_threads(attend, invariant):
    random = Random()
    counts = [int(b % 23 == 0) * (b % 3) for b in range(1100)]
    keys = [random.normal(1200 if b == 529 else b % 7, 32) for b in range(1100)]
    inputs = random.normal(sum(counts), 2, 32), keys, counts
    with on_tensor_cores():
        state = attend(*inputs, scale=0.3, batch_invariant=invariant)
    assert_state_accurate(state, exactly(*inputs, scale=0.3))


def test_a_long_sum_is_not_worn_down_by_truncation():
    random = Random(torch.float16)
    inputs = random.normal(1, 1, 32), [random.normal(60_000, 32, std=0.1, mean=1)]
    with on_tensor_cores((1, 227)):
        state = through_varlen(*inputs, scale=0.1, out_dtype=torch.float32)
    assert_state_accurate(state, exactly(*inputs, scale=0.1))


@given(
    tokens=sizes(35, 65, 130),
    heads=st.integers(1, 3),
    depth=chunks(70, 128, 264, 1096),
    width=st.sampled_from([32, 64, 72, 136, 256]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtype=halves,
    card=cards,
    seed=seeds,
)
def test_products(tokens, heads, depth, width, flags, dtype, card, seed):
    dense_along_k, biased, wide = flags
    random = Random(dtype, seed)
    a = scattered(random.normal(tokens, heads, depth), random, 8)
    b = random.normal(heads, depth, width)
    b = scattered(b.mT, random, 8).mT if dense_along_k else scattered(b, random, 8)
    bias = scattered(random.normal(heads, width), random) if biased else None
    out = torch.zeros(tokens, heads, width, dtype=torch.float32 if wide else dtype)
    out = scattered(out, random)
    by_cublas = heads == 1 and tokens >= 64 and not biased
    with on_tensor_cores(card, used=tokens and depth and not by_cublas):
        latenta.bmm_transpose(a, b, bias=bias, out=out)
    assert_accurate(out, reference.bmm_transpose(a, b, bias=bias))
    assert_surroundings_intact(out)


@pytest.mark.parametrize("dense_along_k", [False, True])
@pytest.mark.parametrize("tokens", [3, 65])
def test_a_deep_product_is_not_worn_down_by_truncation(tokens, dense_along_k):
    random = Random(torch.float16)
    a, b = random.normal(tokens, 1, 16384, mean=1), random.normal(1, 16384, 32, mean=1)
    b = b.mT.contiguous().mT if dense_along_k else b
    with on_tensor_cores((1, 227)):
        out = latenta.bmm_transpose(a, b, out_dtype=torch.float32)
    assert_accurate(out, reference.bmm_transpose(a, b))


@pytest.mark.parametrize("shared", [163, 227], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("heads", [1, 2], ids=["cuBLAS", "own"])
@pytest.mark.parametrize("depth", [256, 512, 2048, 4096])
def test_terms_of_one_sign_keep_the_bound_in_float32(depth, heads, shared):
    random = Random(torch.float16)
    a, b = random.normal(65, heads, depth).abs(), random.normal(heads, 32, depth).abs().mT
    # The worst case: after the first term, each is just too small to count on sm_80.
    a[0], b[:, :, 0] = 2**-12, 2**-12 * 0.999
    a[0, :, 0] = b[:, 0, 0] = 1
    b[:, 0, 1:] = 0
    with on_tensor_cores((1, shared), used=heads > 1):
        out = latenta.bmm_transpose(a, b, out_dtype=torch.float32)
    assert_accurate(out, reference.bmm_transpose(a, b))


@pytest.mark.parametrize("depth", [16384, 32768])
def test_terms_of_one_sign_keep_the_bound_in_float16(depth):
    random = Random(torch.float16)
    a, b = random.normal(64, 1, depth).abs(), random.normal(1, 32, depth, std=0.1).abs().mT
    with on_tensor_cores((1, 163), used=False):
        out = latenta.bmm_transpose(a, b)
    assert_accurate(out, reference.bmm_transpose(a, b))


@needs_emulation
@pytest.mark.parametrize("heads", [1, 2], ids=["cuBLAS", "own"])
@pytest.mark.parametrize(("shared", "kept"), [(163, 0), (227, 2**-21)], ids=["sm_80", "sm_90"])
def test_the_emulation_truncates_each_product_as_that_hardware_does(shared, kept, heads):
    """Beside 1, a term of 2^-25 is dropped on Ampere, and kept on Hopper."""
    a, b = torch.zeros(64, heads, 32).half(), torch.full((heads, 32, 8), 2**-13).half()
    a[:, :, 16:], a[:, :, 0], b[:, 0] = 2**-12, 1, 1
    with on_tensor_cores((1, shared), used=heads > 1):
        out = latenta.bmm_transpose(a, b, out_dtype=torch.float32)
    assert out.unique().tolist() == [1 + kept]


@fewer
@given(
    tokens=st.sampled_from([1, 9, 33, 70]),
    shape=st.builds(
        LayerShape,
        hidden=st.sampled_from([40, 264]),
        query_rank=st.sampled_from([None, 48]),
        heads=st.sampled_from([1, 5]),
        latent=st.sampled_from([40, 136]),
        rope=st.sampled_from([0, 8, 80]),
        nope=st.sampled_from([32, 72]),
        value=st.just(8),
    ),
    pairing=st.sampled_from(["halves", "adjacent", "adjacent_to_halves", "none"]),
    flags=st.tuples(*[st.booleans()] * 4),
    dtype=halves,
    card=cards,
    seed=seeds,
)
def test_preprocess(tokens, shape, pairing, flags, dtype, card, seed):
    bias, absorb, transposed, scaled = flags
    random = Random(dtype, seed)
    weights = random.weights(shape, bias=bias, pairing=pairing).map(
        lambda x: x.T.contiguous().T if transposed and x.dim() == 2 else x
    )
    inputs = (random.normal(tokens, shape.hidden), weights, latenta.rope_table(70, shape.rope))
    options = {"query_scale": random.normal(tokens, std=0.1, mean=1).float()} if scaled else {}
    with on_tensor_cores(card, used=tokens < 64):
        assert_as_accurate_as_unfused(
            *inputs,
            random.permutation(tokens),
            random.permutation(tokens) - 1,
            absorb=absorb,
            **options,
        )


def test_preprocess_of_more_tokens_than_one_stage():
    random, places = Random(), torch.arange(2051)
    weights = random.weights(LayerShape(32, 32, 1, 32, 8, 32, 8))
    inputs = (random.normal(2051, 32), weights, latenta.rope_table(2051, 8), places, places.flip(0))
    with on_tensor_cores():
        assert_as_accurate_as_unfused(*inputs, query_scale=1 + places / 4000)


@fewer
@given(
    lengths=st.lists(sizes(70, 129, 200).filter(bool), min_size=1, max_size=2),
    heads=st.sampled_from([5, 16, 24, 70]),
    split=st.sampled_from([(48, 1), (256, 2), (384, 3), (512, 1), (512, 4)]),
    quant=st.sampled_from(["fp8", "int8"]),
    size=st.sampled_from([1e-3, 1, 300]),
    dtype=halves,
    card=cards,
    seed=seeds,
)
def test_decode_from_8_bits(lengths, heads, split, quant, size, dtype, card, seed):
    random, (width, groups) = Random(dtype, seed), split
    keys = [
        random.normal(n, width + 64, std=size) * (1 + torch.arange(width + 64) // 128)
        for n in lengths
    ]
    plain, *pages = paged(keys, 16, width, random)
    cache = quantised_like(plain, quant, groups, "entries", random)
    inputs = (*random.normal(len(lengths), heads, width + 64).split([width, 64], 2), cache, *pages)
    with on_tensor_cores(card):
        state = latenta.mla_decode(*inputs, scale=0.04 / size)
    assert_state_accurate(state, reference.mla_decode(*inputs, scale=0.04 / size))


@pytest.mark.parametrize("card", [(1, 99), (4, 227), (132, 227)])
@pytest.mark.parametrize("form", ["fp8", "int8", "fp8 bmm", "absorption"])
def test_8_bit_products_on_every_tile(form, card):
    random = Random(torch.float16 if card[0] == 4 else torch.bfloat16)
    x = random.normal(70, 400) * (1 + torch.arange(400) // 64)
    plain = Projection(random.normal(144, 400, std=0.01) * (1 + torch.arange(400) // 128))
    projection = (quantization.to_int8 if form == "int8" else quantization.to_fp8)(plain)
    with on_tensor_cores(card):
        if form == "fp8 bmm":
            inputs = x[:, None], projection.weight.T.contiguous()[None], 1e-4
            out, exact = latenta.bmm_transpose_fp8(*inputs), reference.bmm_transpose_fp8(*inputs)
        elif form == "absorption":
            out = project_heads(x[:, None, :144], projection, range(144), True)
            exact = x[:, None, :144].double() @ quantization.dequantize(projection, torch.float64)
        else:
            out = latenta.project(x, projection, out_dtype=torch.float32)
            exact = reference.project(x, projection)
    assert_accurate(out, exact)
