"""Caches whose rows are made of parts. FlashMLA's formats are spelled out here, byte by byte."""

import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpus
import latenta
from latenta import BytePlace, LatentCache, RowPart, Segment, reference
from latenta.cache.parts import E2M1, E4M3, E8M0, FORMATS
from latenta.integrations.flash_mla import flash_mla_with_kvcache
from latenta.models.synthetic import Random
from support import (
    assert_accurate,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    offsets,
    seeds,
)

POISON = 0xFF  # NaN as e4m3, e8m0 and bfloat16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def fp8_with_powers(values, size):
    groups = values.float().unflatten(1, (-1, size))
    power = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-4).double().log2().ceil()
    codes = (groups / 2**power).to(E4M3)
    stored = as_bytes(codes).flatten(1), (power[..., 0] + 127).to(torch.uint8)
    return *stored, (codes.double() * 2**power).flatten(1)


def fp4(values):
    groups = values.float().unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2, keepdim=True) / 6).clamp(2**-9, 448).to(E4M3)
    ratios = groups / scales.float()
    evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    index = evens_first[(ratios.abs()[..., None] - FP4[evens_first]).abs().argmin(3)]
    codes = (index + 8 * ratios.signbit()).flatten(1).to(torch.uint8)
    exact = FP4[index].copysign(ratios).double() * scales.double()
    return codes[:, ::2] + 16 * codes[:, 1::2], as_bytes(scales[..., 0]), exact.flatten(1)


def spelled_out(name, rows, page_size):
    """The bytes [pages, page_size * size] that hold `rows`, and the values that they stand for."""
    if name == "584":
        codes, scales, exact = fp8_with_powers(rows[:, :448], 64)
        codes = torch.cat([codes, as_bytes(rows[:, 448:])], 1)
        scales = torch.nn.functional.pad(scales, (0, 1), value=POISON)
        exact = torch.cat([exact, rows[:, 448:]], 1)
    elif name == "352":
        codes, by_block, exact = fp4(rows[:, :512])
        rope, blocks, scales = rows[:, 512:].to(E4M3), torch.arange(32), torch.empty_like(by_block)
        scales[:, 8 * (blocks % 4) + blocks // 4] = by_block
        codes, exact = torch.cat([codes, as_bytes(rope)], 1), torch.cat([exact, rope.double()], 1)
    else:
        codes, scales, exact = fp8_with_powers(rows, 32) if "528" in name else fp4(rows)
    planes = (
        (codes, scales) if name == "584" or "planar" in name else (torch.cat([codes, scales], 1),)
    )
    return torch.cat([x.reshape(len(rows) // page_size, -1) for x in planes], 1), exact


def poisoned(pages, page_size, size):
    """With a gap after each page, as FlashMLA's have."""
    whole = torch.full((pages, math.ceil(page_size * size / 576) * 576), POISON, dtype=torch.uint8)
    return whole[:, : page_size * size].unflatten(1, (page_size, size))


def filled(name, pages, page_size, random):
    rows = random.normal(pages * page_size, 576 if name == "352" else 512)
    stored, exact = spelled_out(name, rows, page_size)
    tensor = poisoned(pages, page_size, int(name[:3]))
    tensor.flatten(1).copy_(stored)
    plain = LatentCache.from_packed(exact.bfloat16().view(pages, page_size, -1))
    return LatentCache.from_parts(tensor, name), plain


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("page_size", [1, 3])
def test_flash_mlas_formats_are_written_and_read_bit_for_bit(backend, name, page_size):
    random, slots = Random(), torch.randperm(12)
    rows = random.normal(12, 576 if name == "352" else 512)
    rows[:, :512] *= torch.logspace(-7, 4, 12)[:, None].bfloat16()
    rows[0], rows[1, :32] = 0, torch.arange(-16, 16) / 4
    rows[1, 0] = rows[1, 16] = 6  # So the quarters between two codes are ties
    stored, exact = spelled_out(name, rows, page_size)
    for module in (latenta, reference):
        cache = LatentCache.from_parts(poisoned(12 // page_size, page_size, int(name[:3])), name)
        module.write_cache(*rows[slots].tensor_split([512], 1), cache, slots)
        assert_same_bits([cache.latent.flatten(1)], [stored])
        assert torch.equal(torch.cat(module.read_cache(cache, slots), 1).double(), exact[slots])


@pytest.mark.parametrize("name", ["584", "528", "288", "352"])
@pytest.mark.parametrize("heads", [1, 20])
def test_attention_reads_them_in_place(backend, kernels, name, heads):
    random = Random()
    cache, plain = filled(name, 6, 25, random)
    q = random.normal(3, heads, cache.latent_dim + cache.rope_dim).tensor_split([512], 2)
    places = torch.tensor([[4, 1, 0, 3], [2, 99, 99, 99]]), torch.tensor([90, 7])
    options = {"scale": 0.3, "cu_seqlens_q": offsets([2, 1]), "sink": torch.randn(heads)}
    got = latenta.mla_decode(*q, cache, *places, **options)
    assert_state_accurate(got, reference.mla_decode(*q, plain, *places, **options))
    if backend not in gpus.BACKENDS:  # bfloat16 holds each value of these formats.
        assert_same_bits(got, latenta.mla_decode(*q, plain, *places, **options))
    indices = torch.randint(-20, 150, (3, 70), generator=random.generator)
    assert_state_accurate(
        latenta.sparse_mla(*q, cache, indices, scale=0.3),
        reference.sparse_mla(*q, plain, indices, scale=0.3),
    )
    assert set(kernels) == {"mla_decode", "sparse_mla"}


@pytest.mark.parametrize(
    ("first", "extra"), [("584", "584"), ("528", "288"), ("528-planar", "288-planar")]
)
def test_the_flash_mla_shim_takes_two_of_them_in_one_softmax(backend, first, extra):
    random = Random()
    (window, plain_window), (entries, plain_entries) = (
        filled(first, 2, 16, random),
        filled(extra, 9, 2, random),
    )
    q, sink = random.normal(2, 1, 4, 512), torch.randn(4)
    indices, more = torch.randint(-2, 32, (2, 1, 20)), torch.randint(-2, 18, (2, 1, 9))
    out, _ = flash_mla_with_kvcache(
        *(q, window.latent[:, :, None].view(E4M3), None, None, 512, None),
        is_fp8_kvcache=True,
        indices=indices,
        attn_sink=sink,
        extra_k_cache=entries.latent[:, :, None],
        extra_indices_in_kvcache=more,
        planar="planar" in first,
    )
    rows = torch.cat([x.latent.flatten(0, 1) for x in (plain_window, plain_entries)])
    both = torch.cat([indices, (more + 32).where(more >= 0, -1)], 2)[:, 0]
    exact = reference.sparse_mla(
        q[:, 0],
        q[:, 0, :, :0],
        LatentCache.from_packed(rows[None]),
        both,
        scale=512**-0.5,
        sink=sink,
    )
    assert_accurate(out[:, 0], exact.out)


def test_ascends_nz_layout_is_a_format_too(backend):
    """Each page holds strips of 32 bytes, one whole strip after the other."""
    rows, strip = Random().normal(8, 48 + 32), BytePlace(pitch=32)
    latent, rope = torch.zeros(2, 4, 48).bfloat16(), torch.zeros(2, 4, 32).bfloat16()
    parts = [RowPart(48, torch.bfloat16, strip), RowPart(32, torch.bfloat16, strip, is_rope=True)]
    cache = LatentCache.from_parts(latent, parts, rope=rope)
    latenta.write_cache(rows[:, :48], rows[:, 48:], cache, torch.arange(8))
    for stored, values in ((latent, rows[:, :48]), (rope, rows[:, 48:])):
        assert torch.equal(stored.flatten(), values.reshape(2, 4, -1, 16).transpose(1, 2).flatten())
    q, places = (
        rows[:2, None].split([48, 32], 2),
        (torch.tensor([[1, 0], [0, 1]]), torch.tensor([7, 3])),
    )
    plain = LatentCache.from_packed(rows.view(2, 4, -1), latent_dim=48)
    assert_state_accurate(
        latenta.mla_decode(*q, cache, *places, scale=0.2),
        reference.mla_decode(*q, plain, *places, scale=0.2),
    )


@st.composite
def formats(draw):
    """Parts, each in planes of its own, and the bytes of a row."""
    parts, size, count = [], 0, draw(st.integers(1, 4))
    of_latent = draw(st.integers(1, count))

    def place(length, strips):
        nonlocal size
        offset = draw(st.sampled_from([0, 4]))
        pitch = draw(st.sampled_from([offset + -(-length // 4) * 4, *[12] * strips]))
        plane, size = size, size + -(-(offset + length) // pitch) * pitch
        return BytePlace(plane, pitch, offset)

    for i in range(count):
        storage = draw(st.one_of(st.sampled_from([E4M3, E2M1, torch.int8]), dtypes))
        groups = draw(st.sampled_from([0, 1, 2, 6])) * (storage.itemsize == 1)
        groups = max(groups, int(storage == E2M1))
        each = draw(st.sampled_from([1, 7, 16, 33, 90])) * (1 + (storage == E2M1))
        width, scale = max(groups, 1) * each, draw(st.sampled_from([torch.float32, E8M0, E4M3]))
        codes = place(width // 2 if storage == E2M1 else width * storage.itemsize, True)
        scales = place(groups * scale.itemsize, False) if groups else BytePlace()
        order = draw(st.sampled_from([n for n in (1, 2, 3) if groups % n == 0]))
        parts.append(RowPart(width, storage, codes, groups, scale, scales, order, i >= of_latent))
    return parts, size


@settings(max_examples=25)
@given(formats(), dtypes, st.sampled_from([1, 5]), st.sampled_from([2, 18]), seeds)
def test_any_format_agrees_with_the_reference(backend, format, dtype, page_size, heads, seed):
    (parts, size), random, pages = format, Random(dtype, seed), 15 // page_size
    cache, expected = (
        LatentCache.from_parts(poisoned(pages, page_size, size), parts, dtype=dtype) for _ in "ab"
    )
    widths, slots = [cache.latent_dim, cache.rope_dim], torch.tensor([*range(11, -1, -1), -1])
    rows = random.normal(13, sum(widths)).split(widths, 1)
    latenta.write_cache(*rows, cache, slots)
    reference.write_cache(*rows, expected, slots)
    assert_same_bits([cache.latent], [expected.latent])
    exact = [x.to(dtype) for x in reference.read_cache(expected, slots)]
    assert_same_bits(latenta.read_cache(cache, slots), exact)

    q, scale = random.normal(1, heads, sum(widths)).split(widths, 2), sum(widths) ** -0.5
    places = torch.arange(pages)[None], torch.tensor([12])
    assert_state_accurate(
        latenta.mla_decode(*q, cache, *places, scale=scale),
        reference.mla_decode(*q, cache, *places, scale=scale),
        magnitude=torch.cat(exact, 1).abs().max().double().expand(1, heads, widths[0]),
    )


@pytest.mark.parametrize("name", ["584", "288"])
def test_a_nan_is_not_lost_in_a_format_that_cannot_hold_it(backend, name):
    cache = LatentCache.from_parts(torch.zeros(1, 2, int(name), dtype=torch.uint8), name)
    rows, slots = Random().normal(2, 512), torch.arange(2)
    rows[0, 70] = math.nan
    latenta.write_cache(rows, rows[:, :0], cache, slots)
    back = latenta.read_cache(cache, slots).latent
    assert back[0, 70].isnan()
    assert back[0, :64].isfinite().all()
    assert back[1].isfinite().all()


def test_a_cache_of_parts_compiles_and_is_saved():
    random = Random()
    (cache, _), (other, _) = filled("528", 2, 4, random), filled("288", 2, 4, random)
    q, rows, slots = random.normal(1, 2, 512), random.normal(3, 512), torch.tensor([[5, 0, 2]])

    def step(cache, other):
        latenta.write_cache(rows, rows[:, :0], cache, slots[0])
        segments = [Segment(other, slots)]
        return latenta.sparse_mla(q, q[..., :0], cache, slots, scale=0.1, segments=segments)

    file = io.BytesIO()
    torch.save(cache, file)
    copy = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(cache, other), step(copy, other))
    assert torch.equal(cache.latent, copy.latent)


GOOD = RowPart(16, E4M3, BytePlace(0, 24), 2, torch.float32, BytePlace(0, 24, 16))


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ("656", "parts must be one of 584"),
        ("584", "tensor must have 584 bytes a token, got 24"),
        (GOOD, "parts must be a format's name or a list"),
        ([GOOD._replace(codes=(0, 24))], r"parts\[0\].codes must be"),
        ([GOOD._replace(storage=torch.int64)], r"parts\[0\].storage must be"),
        ([GOOD._replace(storage=E8M0)], r"parts\[0\].storage must be"),
        ([GOOD._replace(scale=torch.int8)], r"parts\[0\].scale must be"),
        ([GOOD._replace(width=32)], r"parts\[0\].codes must lie within a row's 24 bytes"),
        ([GOOD._replace(codes=BytePlace())], r"parts\[0\].codes must lie within"),
        ([GOOD._replace(groups=3)], r"parts\[0\].groups must split"),
        ([GOOD._replace(storage=E2M1, groups=0)], r"parts\[0\].groups must each have an even"),
        ([GOOD._replace(storage=torch.float16)], r"parts\[0\].groups must be 0"),
        ([GOOD._replace(scale_interleave=0)], r"parts\[0\].scale_interleave must divide"),
        ([GOOD._replace(scales=BytePlace(0, 24, 14))], "scales must lie at multiples of 4"),
        ([GOOD._replace(scales=BytePlace(0, 24, 12))], "scales must not share bytes"),
        ([GOOD._replace(scales=BytePlace(16, 8))], "scales must not share bytes"),
        ([GOOD._replace(is_rope=True), GOOD], "those of the latent before"),
        ([GOOD] * 5, "parts must be at most 4"),
    ],
)
def test_parts_that_do_not_fit_are_refused_by_name(parts, text):
    tensor = torch.zeros(2, 3, 24, dtype=torch.uint8)
    with pytest.raises((TypeError, ValueError), match=text):
        latenta.read_cache(LatentCache.from_parts(tensor, parts), torch.tensor([0]))
