"""ggml's q8_0 and q4_0 as caches. Their rules are spelled out here, value by value."""

import math

import numpy as np
import pytest
import torch

import gpus
import latenta
from latenta import BytePlace, LatentCache, RowPart, reference
from latenta.models.synthetic import Random
from support import assert_same_bits, assert_state_accurate, offsets

BYTES = {"q8_0": 34, "q4_0": 18}
POISON = 0xFF  # NaN as a scale
each_format = pytest.mark.parametrize("name", BYTES)


def coded(name, block):
    """Returns the bytes of 32 float32 values, and the values that those stand for."""
    extreme = max([np.float32(0), *block], key=abs)
    scale = abs(extreme) / np.float32(127) if name == "q8_0" else extreme / np.float32(-8)
    ratios = block * (1 / scale if scale else scale)
    if name == "q8_0":
        codes = np.array([math.copysign(math.floor(abs(x) + 0.5), x) for x in ratios.tolist()])
        stored = codes.astype(np.int8)
    else:
        nibbles = np.minimum(ratios + np.float32(8.5), 15).astype(np.uint8)
        codes, stored = nibbles - 8.0, nibbles[:16] + 16 * nibbles[16:]
    return np.float16(scale).tobytes() + stored.tobytes(), codes * float(np.float16(scale))


def filled(name, rows, rope_dim=0, spare=0, page_size=5, **options):
    """Returns a cache of `rows`, whose stride has `spare` bytes more than a row."""
    size, pages = rows.shape[1] // 32 * BYTES[name], len(rows) // page_size + 1
    tensor = torch.full((pages, page_size, size + spare), POISON, dtype=torch.uint8)
    cache = LatentCache.from_parts(tensor[..., :size], name, rope_dim=rope_dim, **options)
    split = rows.split([cache.latent_dim, rope_dim], 1)
    latenta.write_cache(*split, cache, torch.arange(len(rows)))
    return cache, tensor.flatten(0, 1)


@each_format
@pytest.mark.parametrize(("width", "rope_dim", "spare"), [(32, 0, 0), (608, 64, 0), (96, 32, 6)])
def test_rows_are_written_and_read_as_ggml_does(backend, name, width, rope_dim, spare):
    rows = Random(torch.float32).normal(7, width)
    rows[0, :32] = 0
    rows[1, :32] = torch.arange(32) - 15.5  # Ties in q8_0
    rows[1, 5] = 127
    rows[2, :32] = torch.arange(32) / 2 - 8  # Ties in q4_0, where the first of two extremes counts
    rows[2, 31] = 8
    rows[3] *= 1e-4  # Subnormal scales
    blocks = [coded(name, block) for block in rows.view(-1, 32).numpy()]
    expected = torch.tensor([list(stored) for stored, _ in blocks], dtype=torch.uint8).view(7, -1)
    values = torch.tensor(np.stack([exact for _, exact in blocks])).view(7, -1)

    cache, tensor = filled(name, rows, rope_dim, spare, dtype=torch.float32)
    assert torch.equal(tensor[:7, : expected.shape[1]], expected)
    assert (tensor[:7, expected.shape[1] :] == POISON).all()
    assert (tensor[7:] == POISON).all()
    for library in (latenta, reference):
        back = torch.cat(tuple(library.read_cache(cache, torch.arange(7))), 1)
        assert torch.equal(back.double(), values)
    before = tensor.clone()
    tensor.fill_(POISON)
    reference.write_cache(*rows.split([width - rope_dim, rope_dim], 1), cache, torch.arange(7))
    assert torch.equal(tensor, before)


@pytest.mark.parametrize(
    ("name", "golden"),
    [
        ("q8_0", "8928a4d607386ab9eb1c4e7fcf003163b2e4154778c8f92a5cabdd0e4071c0f22355"),
        ("q4_0", "80b87e4b08c4815c29d6a3704b18c5926d3a"),
    ],
)
def test_a_block_has_the_bytes_that_ggml_gave(backend, name, golden):
    _, tensor = filled(name, (torch.arange(32.0)[None] * 7 % 32 - 13) / 4)
    assert bytes(tensor[0].tolist()).hex() == golden


@each_format
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_block_alone(backend, name, value):
    rows = Random().normal(1, 64)
    rows[0, 40] = value
    back = latenta.read_cache(filled(name, rows)[0], torch.arange(1)).latent
    assert back[0, :32].isfinite().all()
    assert back[0, 32:].isnan().all()


@pytest.mark.parametrize("storage", [torch.int8, torch.int4])
def test_dense_codes_and_scales_hold_the_same_values(backend, storage):
    name = "q8_0" if storage == torch.int8 else "q4_0"
    size, rows, slots = 2 * BYTES[name] - 4, Random().normal(3, 64), torch.arange(3)
    part = RowPart(64, storage, BytePlace(0, size), 2, torch.float16, BytePlace(size, 4))
    cache = LatentCache.from_parts(torch.zeros(1, 3, size + 4, dtype=torch.uint8), [part])
    latenta.write_cache(rows, rows[:, :0], cache, slots)
    assert_same_bits(*(latenta.read_cache(x, slots) for x in (cache, filled(name, rows)[0])))


@each_format
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (1, 3), (1, 16), (1, 20), (9, 8)])
def test_mla_over_blocks_is_accurate(backend, name, tokens, heads):
    random = Random(torch.float32)
    rows = random.normal(139, 160)
    cache, _ = filled(name, rows, 32, 2)
    q = random.normal(tokens, heads, 160).split([128, 32], 2)
    call = *q, cache, torch.arange(cache.pages)[None], torch.tensor([139])
    options = {"scale": 0.1, "cu_seqlens_q": offsets([tokens])}
    assert_state_accurate(
        latenta.mla_decode(*call, **options),
        reference.mla_decode(*call, **options),
        magnitude=rows.abs().max().double().expand(tokens, heads, 128),
    )


@each_format
@pytest.mark.parametrize(("width", "group"), [(64, 3), (32, 7), (48, 2)])
def test_heads_of_blocks_are_accurate(backend, name, width, group):
    random = Random(torch.float32)
    keys, values = (filled(name, random.normal(77, 2 * width))[0] for _ in "kv")
    call = random.normal(1, 2 * group, width), keys, values
    places = torch.arange(keys.pages)[None], torch.tensor([77])
    assert_state_accurate(
        latenta.paged_attention(*call, *places, scale=0.2),
        reference.paged_attention(*call, *places, scale=0.2),
        magnitude=torch.tensor(4.0).double().expand(1, 2 * group, width),
    )


Q8 = RowPart(
    64, torch.int8, BytePlace(0, 68, 2), 2, torch.float16, BytePlace(0, 68), group_pitch=34
)


@pytest.mark.parametrize(
    ("parts", "rope_dim", "text"),
    [
        ("q4_0", 0, "tensor must have a multiple of 18 bytes a token, got 68"),
        ("q8_0", 16, "rope_dim must be a multiple of 32 below a row's 64, got 16"),
        ("q8_0", 64, "rope_dim must be a multiple of 32 below"),
        ([Q8], 32, "rope_dim must be 0 unless"),
        ([Q8._replace(groups=4)], 0, "scale must be float16 only for groups of 32"),
        ([Q8._replace(storage=torch.int4, scale=torch.float32)], 0, "scale must be float16"),
        ([Q8._replace(scale=torch.float32)], 0, "group_pitch must be 0 without"),
        ([Q8._replace(group_pitch=30)], 0, "group_pitch must be 0, or from a group's 32 bytes"),
        ([Q8._replace(group_pitch=33)], 0, "scales must lie at multiples of 2"),
        ([Q8._replace(group_pitch=36)], 0, "codes must lie within a row's 68 bytes"),
        ([Q8._replace(group_pitch=32)], 0, "scales must not share bytes"),
        ([Q8._replace(scales=BytePlace(0, 68, 32))], 0, "scales must not share bytes"),
        ([Q8._replace(codes=BytePlace(0, 34, 2))], 0, "codes must have a pitch of a row's 68"),
        ([Q8._replace(scale_interleave=2)], 0, "scale_interleave must be 1"),
    ],
)
def test_blocks_that_do_not_fit_are_refused_by_name(parts, rope_dim, text):
    tensor = torch.zeros(2, 3, 70, dtype=torch.uint8)[..., :68]
    with pytest.raises(ValueError, match=text):
        latenta.read_cache(
            LatentCache.from_parts(tensor, parts, rope_dim=rope_dim), torch.arange(1)
        )


@each_format
@pytest.mark.parametrize(("tokens", "heads", "width"), [(1, 16, 512), (1, 5, 576), (9, 9, 64)])
def test_integer_products_round_each_32_values_of_a_query(backend, name, tokens, heads, width):
    if backend in gpus.BACKENDS:
        pytest.skip("only a CPU rounds the queries")
    random = Random(torch.float32)
    rows = random.normal(139, width + 64)
    cache, _ = filled(name, rows, 64)
    q = random.normal(tokens, heads, width + 64)
    groups = q.unflatten(2, (-1, 32))
    step = groups.abs().amax(3, keepdim=True) / 127
    rounded = ((groups / step).round() * step).flatten(2)
    places = cache, torch.arange(cache.pages)[None], torch.tensor([139])
    options = {"scale": 0.05, "cu_seqlens_q": offsets([tokens])}
    assert_state_accurate(
        latenta.mla_decode(*q.split([width, 64], 2), *places, **options, integer_products=True),
        reference.mla_decode(*rounded.split([width, 64], 2), *places, **options),
        magnitude=rows.abs().max().double().expand(tokens, heads, width),
    )
