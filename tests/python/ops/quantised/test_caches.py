import io
import math
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from latenta import LatentCache, reference
from latenta.integrations.flash_mla import flash_mla_with_kvcache
from latenta.models.synthetic import Random
from support import (
    INF,
    NAN,
    assert_accurate,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    offsets,
    paged,
    quantised_like,
    scattered,
    seeds,
    sizes,
)

quants = st.sampled_from(["fp8", "int8"])
# The latent's width, and its groups
splits = st.sampled_from(
    [(0, 1), (1, 1), (21, 3), (40, 40), (48, 1), (200, 2), (256, 2), (512, 4), (512, 2), (640, 5)]
)
fewer = settings(max_examples=settings().max_examples // 2)


@fewer
@given(
    split=splits, rope=sizes(9, 64), quant=quants, static=st.booleans(), dtype=dtypes, seed=seeds
)
def test_writes_give_the_reference_bytes_and_reads_their_values(
    backend, split, rope, quant, static, dtype, seed
):
    random, (width, groups) = Random(dtype, seed), split
    scale = (
        {"static_scale": random.normal(groups).float().abs() / 40 + 1e-3}
        if static
        else {"groups": groups}
    )
    ours = LatentCache.allocate(
        3, 5, latent_dim=width, rope_dim=rope, dtype=dtype, quant=quant, **scale
    )
    theirs, slots = deepcopy(ours), random.permutation(15)[:9] - 1
    rows = [
        scattered(random.normal(9, w) * random.normal(9, 1).exp(), random) for w in (width, rope)
    ]
    latenta.write_cache(*rows, ours, slots)
    reference.write_cache(*rows, theirs, slots)
    assert_same_bits(*([x.latent, x.rope, x.scale] for x in (ours, theirs)))
    for got, exact in zip(
        latenta.read_cache(ours, slots), reference.read_cache(ours, slots), strict=True
    ):
        assert_same_bits([got], [exact.float().to(dtype)])


@given(
    sequences=st.lists(st.tuples(sizes(3, 1), sizes(70, 129, 600)), min_size=1, max_size=2),
    heads=st.sampled_from([1, 5, 16, 35]),
    split=splits,
    rope=st.sampled_from([0, 3, 8, 64]),
    page_size=st.sampled_from([1, 3, 64]),
    sharpness=st.sampled_from([0.1, 1, 6]),
    quant=quants,
    layout=st.sampled_from(["entries", "apart", "static"]),
    dtype=dtypes,
    seed=seeds,
)
def test_decode(
    backend, sequences, heads, split, rope, page_size, sharpness, quant, layout, dtype, seed
):
    random, (width, groups) = Random(dtype, seed), split
    counts, lengths = zip(*sequences, strict=True)
    keys = [random.normal(n, width + rope) * random.normal(n, 1, std=0.3, mean=1) for n in lengths]
    plain, *pages = paged(keys, page_size, width, random)
    cache = quantised_like(plain, quant, groups, layout, random)
    q = [random.normal(sum(counts), heads, w) for w in (width, rope)]
    options = {"scale": sharpness / (width + rope + 1) ** 0.5, "cu_seqlens_q": offsets(counts)}
    state = latenta.mla_decode(*q, cache, *pages, **options)
    slots = latenta.slots_of(
        torch.cat([torch.arange(n) for n in lengths]),
        pages[0],
        page_size,
        cu_seqlens=offsets(lengths),
    )
    k = torch.cat(reference.read_cache(cache, slots), 1)[:, None]
    cu_seqlens = offsets(counts), offsets(lengths)
    magnitude = reference.varlen_attention(
        torch.cat(q, 2), k, k[..., :width].abs(), *cu_seqlens, scale=options["scale"]
    )
    assert_state_accurate(state, reference.mla_decode(*q, cache, *pages, **options), magnitude.out)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("scale", [1.5, -1.5, 2.0**-13, 3e4])
def test_one_key_stored_as_2(backend, stored, scale, dtype):
    q = torch.zeros(1, 2, 32, dtype=dtype)
    cache = LatentCache(
        torch.full((1, 1, 32), 2.0).to(stored), q[:, :1, :0], torch.full((1, 1, 1), scale)
    )
    out, lse = latenta.mla_decode(
        q, q[..., :0], cache, torch.tensor([[0]]), torch.tensor([1]), scale=1.0
    )
    assert_same_bits([out, lse], [torch.full_like(q, 2 * scale), torch.zeros(1, 2)])


@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_a_group_of_zeros_reads_as_zeros_and_one_with_nan_as_nan(backend, quant, dtype):
    cache, slot = LatentCache.allocate(1, 4, dtype=dtype, quant=quant), torch.tensor([0])
    row = torch.ones(1, 576, dtype=dtype)
    row[0, :128], row[0, 130], row[0, 300] = 0, NAN, INF
    latenta.write_cache(*row.split(512, 1), cache, slot)
    zeros, with_nan, with_inf, ones = latenta.read_cache(cache, slot).latent[0].split(128)
    assert (zeros == 0).all()
    assert with_nan.isnan().all()
    assert with_inf.isnan().all()
    torch.testing.assert_close(ones, row[0, 384:512])


def test_flashmla_entries_are_written_and_read_in_place(backend):
    """The layout is stored by users: 512 codes, 4 float32 scales, 64 bfloat16 values."""
    random, buffer = Random(), torch.full((3, 2, 16, 656), 255, dtype=torch.uint8)
    cache = LatentCache.from_packed(buffer[:, 1])
    latent, rope = random.normal(13, 512), random.normal(13, 64)
    latenta.write_cache(latent, rope, cache, torch.arange(16, 29))
    groups = latent.float().view(13, 4, 128)
    scales = groups.abs().amax(2, keepdim=True) / 448
    parts = (groups / scales).to(torch.float8_e4m3fn), scales, rope
    expected = torch.full_like(buffer, 255)
    expected[1, 1, :13] = torch.cat([x.flatten(1).view(torch.uint8) for x in parts], 1)
    assert torch.equal(buffer, expected)

    q = torch.zeros(1, 16, 576).bfloat16().split(512, 2)
    out, lse = latenta.mla_decode(*q, cache, torch.tensor([[1]]), torch.tensor([13]), scale=1.0)
    assert_accurate(out, (parts[0].double() * scales).flatten(1).mean(0).expand(1, 16, -1))
    assert lse.unique().tolist() == pytest.approx([math.log(13)])


@pytest.mark.parametrize(
    ("options", "starts", "size"),
    [
        ({}, (512, 528), 656),
        ({"dtype": torch.float32}, (512, 528), 784),
        ({"latent_dim": 256, "rope_dim": 32}, (256, 272), 336),
        ({"latent_dim": 21, "rope_dim": 3, "groups": 3}, (24, 48), 64),
    ],
)
def test_the_layout_of_entries_is_fixed(options, starts, size):
    cache = LatentCache.allocate(2, 3, quant="int8", **options)
    assert cache.entries.shape == (2, 3, size)
    assert (
        tuple(x.data_ptr() - cache.latent.data_ptr() for x in (cache.scale, cache.rope)) == starts
    )
    again = LatentCache.from_packed(cache.entries, format="int8", **options)
    assert again._entries[1] == cache._entries[1]


def test_a_saved_cache_opens_whole():
    random, file = Random(), io.BytesIO()
    cache, slots = LatentCache.allocate(1, 4, quant="fp8"), torch.arange(4)
    latenta.write_cache(random.normal(4, 512), random.normal(4, 64), cache, slots)
    torch.save(cache, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_bits(latenta.read_cache(loaded, slots), latenta.read_cache(cache, slots))


def test_a_row_has_the_same_bits_among_others(backend):
    random = Random()
    keys = [random.normal(n, 264) for n in (1100, 30, 700)]
    plain, table, lengths = paged(keys, 16, 256, random)
    cache, q = quantised_like(plain, "fp8", 2, "entries", random), random.normal(3, 4, 264)

    def first_row(count):
        inputs = *q[:count].split(256, 2), cache, table[:count], lengths[:count]
        return [x[0] for x in latenta.mla_decode(*inputs, scale=0.1, batch_invariant=True)]

    assert_same_bits(first_row(1), first_row(3))


@pytest.mark.parametrize("quant", ["fp8", "int8"])
@pytest.mark.parametrize(("heads", "length"), [(3, 1), (16, 131), (70, 33)])
def test_rounded_probabilities_err_no_more_than_stated(backend, quant, heads, length):
    random = Random()
    cache, table = random.paged([length], 16, 256, 16, quant)
    inputs = *random.normal(1, heads, 272).split(256, 2), cache, table, torch.tensor([length])
    exact = reference.mla_decode(*inputs, scale=0.2)
    state = latenta.mla_decode(
        *inputs, scale=0.2, round_probabilities=True, out_dtype=torch.float32
    )
    slots = (table[0, :, None] * 16 + torch.arange(16)).flatten()[:length]
    reach = reference.read_cache(cache, slots).latent.abs().amax(0) + exact.out.abs()
    assert ((state.out - exact.out).abs() <= 2**-8 * reach).all()
    torch.testing.assert_close(state.lse.double(), exact.lse, atol=1e-4, rtol=1e-5)


LOOKALIKES = [
    {"quant": "int8"},
    {"quant": "fp8", "dtype": torch.float16},
    {"quant": "fp8", "groups": 1},
]


@pytest.mark.parametrize("options", LOOKALIKES, ids=str)
def test_entries_of_flash_mlas_size_are_not_taken_for_its_format(options):
    cache, slots = LatentCache.allocate(2, 4, **options), torch.arange(4)
    rows = Random(cache.dtype).normal(4, 576).split(512, 1)
    latenta.write_cache(*rows, cache, slots)
    expected = latenta.read_cache(cache, slots)
    assert cache.entries.shape[2] == 656
    for view in (cache.entries, cache.entries[:1], cache.entries.view(torch.uint8)):
        assert_same_bits(latenta.read_cache(LatentCache.from_packed(view), slots), expected)
    with pytest.raises(ValueError, match="format must be"):
        LatentCache.from_packed(cache.entries.clone())
    with pytest.raises(ValueError, match="tensor must have the format that it is read in"):
        LatentCache.from_packed(cache.entries, format="fp8", dtype=torch.bfloat16, groups=4)
    q, pages = torch.ones(1, 1, 2, 576).bfloat16(), (slots[None, :1], slots[1:2])
    with pytest.raises(ValueError, match="k_cache must have the format that it is read in"):
        flash_mla_with_kvcache(q, cache.entries[:, :, None], *pages, 512, None)


def test_entries_are_not_read_as_parts_or_planes():
    entries = LatentCache.allocate(2, 4, rope_dim=0, quant="fp8").entries
    for view in (
        lambda: LatentCache.from_parts(entries, "528"),
        lambda: LatentCache.from_planar(entries),
    ):
        with pytest.raises(ValueError, match="tensor must have the format that it is read in"):
            view()
