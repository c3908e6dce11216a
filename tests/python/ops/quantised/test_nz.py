"""Caches in Ascend's NZ layout, and the int8 queries that go with them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latenta
from latenta import LatentCache, reference
from latenta.models.synthetic import LayerShape, Random
from support import (
    as_nz,
    assert_same_bits,
    assert_state_accurate,
    dtypes,
    every_other,
    in_strips,
    offsets,
    paged,
    quantised_like,
    scattered,
    seeds,
    sizes,
)

FORMS = [None, ("fp8", 2, "entries"), ("int8", 1, "static"), ("int8", 4, "apart")]


def stored(plain, form, random):
    return plain if form is None else quantised_like(plain, *form, random)


def assert_same_rows(nz, plain):
    assert_same_bits(
        (nz.latent, nz.rope), (in_strips(x).view(x.shape) for x in (plain.latent, plain.rope))
    )


def test_an_element_lies_where_ascend_has_it(backend):
    cache = LatentCache.allocate(2, 16, latent_dim=32, rope_dim=0, nz=True)
    row = torch.zeros(1, 32, dtype=torch.bfloat16)
    row[0, 18] = 1
    latenta.write_cache(row, row[:, :0], cache, torch.tensor([16 + 3]))
    assert cache.latent.flatten().nonzero().tolist() == [[512 + 306]]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(("page_size", "width"), [(5, 96), (1, 64), (16, 640)])
def test_writes_and_reads_match_a_plain_caches(backend, dtype, form, page_size, width):
    random = Random(dtype)
    plain = stored(
        LatentCache.from_packed(random.normal(7, page_size, width + 48), latent_dim=width),
        form,
        random,
    )
    nz, exact = as_nz(plain), as_nz(plain)
    rows, slots = random.normal(4, width + 48).split(width, 1), torch.tensor([6, -1, 0, 3])
    for write, cache in (
        (latenta.write_cache, plain),
        (latenta.write_cache, nz),
        (reference.write_cache, exact),
    ):
        write(*rows, cache, slots)
    assert_same_rows(nz, plain)
    assert_same_rows(exact, plain)
    assert_same_bits(latenta.read_cache(nz, slots), latenta.read_cache(plain, slots))
    assert_same_bits(reference.read_cache(nz, slots), reference.read_cache(plain, slots))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_preprocessing_writes_the_same_rows(backend, dtype, form):
    random = Random(dtype)
    weights = random.weights(LayerShape(40, 24, 2, 96, 32, 16, 8))
    plain = stored(LatentCache.from_packed(random.normal(3, 5, 128), latent_dim=96), form, random)
    nz, places = as_nz(plain), torch.tensor([14, -1, 2, 5])
    inputs = random.normal(4, 40), weights, latenta.rope_table(15, 32), places
    assert_same_bits(*(latenta.mla_preprocess(*inputs, cache, places) for cache in (nz, plain)))
    assert_same_rows(nz, plain)


@given(
    seed=seeds,
    dtype=dtypes,
    form=st.sampled_from(FORMS),
    sequences=st.lists(st.tuples(sizes(2, 5), sizes(40, 150)), min_size=1, max_size=2),
    page_size=st.sampled_from([1, 5, 16, 128]),
    heads=st.sampled_from([1, 4, 7, 16, 40]),
    widths=st.sampled_from([(32, 0), (96, 48), (512, 64)]),
)
def test_decode_of_any_shape(backend, seed, dtype, form, sequences, page_size, heads, widths):
    random, (counts, lengths) = Random(dtype, seed), zip(*sequences, strict=True)
    plain, *pages = paged(
        [random.normal(n, sum(widths)) for n in lengths], page_size, widths[0], random
    )
    plain, q = (
        stored(plain, form, random),
        random.normal(sum(counts), heads, sum(widths)).split(widths, 2),
    )
    options = {
        "scale": 0.1,
        "cu_seqlens_q": offsets(counts),
        "window": 33 if seed % 3 == 0 else None,
    }
    got = latenta.mla_decode(*q, as_nz(plain), *pages, **options)
    assert_state_accurate(got, reference.mla_decode(*q, plain, *pages, **options))


@pytest.mark.parametrize(
    ("quant", "integers"), [(None, False), ("fp8", False), ("int8", False), ("int8", True)]
)
@pytest.mark.parametrize(("heads", "page_size"), [(16, 128), (7, 75)])
def test_the_lossy_paths_give_a_plain_caches_results(backend, quant, integers, heads, page_size):
    random = Random()
    cache, table = random.paged([301], page_size)
    cache = stored(cache, quant and (quant, 4, "entries"), random)
    options = {"scale": 0.05, "round_probabilities": True, "integer_products": integers}
    q, pages = random.normal(1, heads, 576).split(512, 2), (table, torch.tensor([301]))
    nz, plain = (latenta.mla_decode(*q, x, *pages, **options) for x in (as_nz(cache), cache))
    assert (nz.out - plain.out).abs().max() <= plain.out.abs().max() / 64
    torch.testing.assert_close(nz.lse, plain.lse, rtol=1e-4, atol=1e-4)


def test_sparse_attention_and_its_segments(backend):
    random = Random()
    (first, _), (second, _) = random.paged([64], 16), random.paged([64], 8)
    q, indices = random.normal(2, 16, 576).split(512, 2), random.permutation(64).view(2, 32) - 3
    more = [latenta.Segment(second, indices)]
    states = [reference.sparse_mla(*q, x, indices, scale=0.1) for x in (first, second)]
    got = latenta.sparse_mla(*q, as_nz(first), indices, scale=0.1, segments=more)
    assert_state_accurate(got, reference.merge_states(*zip(*states, strict=True)))


@pytest.mark.parametrize("nz", [False, True])
@pytest.mark.parametrize(("heads", "width", "groups"), [(3, 96, 2), (16, 512, 1), (70, 256, 2)])
def test_int8_queries(backend, dtype, nz, heads, width, groups):
    random = Random(dtype)
    plain, *pages = paged([random.normal(n, width + 16) for n in (140, 9)], 16, width)
    cache = quantised_like(plain, "int8", groups, "static", random)
    codes = torch.randint(-128, 128, (3, heads, width), generator=random.generator).to(torch.int8)
    inputs = (
        scattered(codes, random),
        random.normal(3, heads, 16),
        as_nz(cache) if nz else cache,
        *pages,
    )
    options = {"scale": 0.1, "cu_seqlens_q": offsets([2, 1])}
    options["q_scale"] = every_other(random.normal(3, heads).float() / 90)
    got, exact = (each.mla_decode(*inputs, **options) for each in (latenta, reference))
    assert got.out.dtype == dtype
    assert_state_accurate(got, exact)
    # Integer products then round only the probabilities.
    quick = latenta.mla_decode(*inputs, **options, integer_products=True)
    torch.testing.assert_close(quick.lse, got.lse, rtol=1e-4, atol=1e-4)
    assert (quick.out - exact.out).norm() < 0.03 * exact.out.norm()


def test_refusals(backend):
    plain, *pages = paged([torch.zeros(4, 48)], 4, 32)
    codes, q_rope, ones = (
        torch.zeros(1, 2, 32, dtype=torch.int8),
        torch.zeros(1, 2, 16),
        torch.ones(1, 2),
    )
    int8 = quantised_like(plain, "int8", 1, "static", Random())
    for q, cache, q_scale, message in (
        (codes, int8, None, "q_scale must be given with a q_latent of int8"),
        (codes.float(), int8, ones, "q_latent must be int8, got float32"),
        (codes, int8, ones[0], "q_scale must have shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^mla_decode: {message}"):
            latenta.mla_decode(q, q_rope, cache, *pages, scale=1, q_scale=q_scale)


def test_what_cannot_be_nz_is_refused():
    pages = torch.zeros(2, 4, 48, dtype=torch.bfloat16)
    for latent in (pages[..., :32], pages[..., :24].clone()):
        with pytest.raises(
            ValueError, match="latent must have dense pages, and rows of whole 32-byte"
        ):
            LatentCache(latent, pages, nz=True)
