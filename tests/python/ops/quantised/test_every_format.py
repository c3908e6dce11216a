"""Every operator and both layers take every cache format, with 16-bit and float32 activations."""

import math
from functools import partial

import pytest
import torch

import gpus
import latenta
from latenta import BytePlace, LatentCache, RowPart, reference
from latenta.cache.parts import E4M3, FORMATS
from latenta.cache.places import page_of_bytes, stored_bytes
from latenta.models.synthetic import CompressedShape, LayerShape, Random
from latenta.reference.accuracy import row_errors
from latenta.reference.cache import read_sequence
from latenta.reference.compressed import Keys
from support import assert_accurate, assert_same_bits, offsets

PAGE = 4
TABLE = torch.tensor([[3, 0, 5, 1]])
SLOTS = reference.slots_of(torch.arange(14), TABLE, PAGE, cu_seqlens=offsets([14]))
PARTS_656 = (
    RowPart(512, E4M3, BytePlace(0, 656), 4, torch.float32, BytePlace(0, 656, 512)),
    RowPart(64, torch.bfloat16, BytePlace(0, 656, 528), is_rope=True),
)


def of_views(pages, page_size, rope, **options):
    widths = {"latent_dim": 64, "rope_dim": 32 if rope else 0}
    return LatentCache.allocate(pages, page_size, **widths, **options)


def of_parts(size, parts, pages, page_size, rope):
    """With `rope`, a second part is the rope; without, a rope part is left out."""
    parts = [
        part._replace(is_rope=rope and i > 0)
        for i, part in enumerate(parts)
        if rope or not part.is_rope
    ]
    return LatentCache.from_parts(torch.zeros(pages, page_size, size, dtype=torch.uint8), parts)


CACHES = {
    "plain": of_views,
    "fp8": partial(of_views, quant="fp8", groups=2),
    "static": partial(of_views, quant="int8", static_scale=0.04),
    "nz": partial(of_views, nz=True),
    "nz-int8": partial(of_views, quant="int8", nz=True),
    "656-parts": partial(of_parts, 656, PARTS_656),
    **{name: partial(of_parts, int(name[:3]), FORMATS[name]) for name in ("584", "352")},
}


def assert_stored(cache, slots, *exact):
    """Each row errs by the format's rounding, and by at most one 16-bit step more."""
    got = torch.cat(reference.read_cache(cache, slots), 1)
    exact = [*exact, exact[0][:, :0]][:2]
    before = [x.clone() for x in buffers(cache)]
    reference.write_cache(*exact, cache, slots)
    rounded, exact = torch.cat(reference.read_cache(cache, slots), 1), torch.cat(exact, 1)
    for buffer, saved in zip(buffers(cache), before, strict=True):
        buffer.copy_(saved)
    allowed = 1.2 * (rounded - exact).norm(dim=1) + 2**-7 * exact.norm(dim=1)
    assert ((got - exact).norm(dim=1) <= allowed).all()


def buffers(cache):
    return [x for x in (cache.latent, cache.rope, cache.scale) if x is not None]


def assert_layer_accurate(out, exact):
    """A float32 layer rounds nothing but the cached rows, which `exact` was computed from."""
    assert row_errors(out, exact).max() <= (1 if out.dtype == torch.float32 else 3)


def write_and_read(new_cache, random, dtype):
    cache, twin = new_cache(6, PAGE, True), new_cache(6, PAGE, True)
    rows = [Random(dtype).normal(14, width) for width in (cache.latent_dim, cache.rope_dim)]
    latenta.write_cache(*rows, cache, SLOTS)
    reference.write_cache(*rows, twin, SLOTS)
    assert_same_bits(buffers(cache), buffers(twin))
    got = latenta.read_cache(cache, SLOTS, out_dtype=dtype)
    for own, exact in zip(got, reference.read_cache(cache, SLOTS), strict=True):
        assert own.dtype == dtype
        assert_accurate(own, exact)


def move_rows(new_cache, random, dtype):
    """Context parallelism sends rows between ranks like this."""
    cache = new_cache(6, PAGE, True)
    rows = [Random(dtype).normal(14, width) for width in (cache.latent_dim, cache.rope_dim)]
    latenta.write_cache(*rows, cache, SLOTS)
    page = page_of_bytes(cache, stored_bytes(cache, SLOTS))
    assert_same_bits(latenta.read_cache(page, torch.arange(14)), latenta.read_cache(cache, SLOTS))


def mla_shape(cache):
    return LayerShape(32, 32, 2, cache.latent_dim, cache.rope_dim, 16, 16)


def mla_preprocess(new_cache, random, dtype):
    cache = new_cache(6, PAGE, True)
    weights, hidden = random.weights(mla_shape(cache)), Random(dtype).normal(14, 32)
    inputs = hidden, weights, latenta.rope_table(14, cache.rope_dim), torch.arange(14)
    got = latenta.mla_preprocess(*inputs, cache, SLOTS)
    plain = LatentCache.allocate(
        6, PAGE, latent_dim=cache.latent_dim, rope_dim=cache.rope_dim, dtype=torch.float32
    )
    for own, exact in zip(got, reference.mla_preprocess(*inputs, plain, SLOTS), strict=True):
        assert own.dtype == dtype
        assert_layer_accurate(own, exact)
    assert_stored(cache, SLOTS, *reference.read_cache(plain, SLOTS))


def index_scores(new_cache, random, dtype):
    cache = new_cache(6, PAGE, False)
    keys = random.normal(14, cache.latent_dim)
    reference.write_cache(keys, keys[:, :0], cache, SLOTS)
    q = Random(dtype).normal(1, 3, cache.latent_dim)
    inputs = q, random.normal(1, 3).abs(), cache, TABLE, torch.tensor([14])
    assert_accurate(latenta.index_scores(*inputs)[:, :14], reference.index_scores(*inputs)[:, :14])


def compress(new_cache, random, dtype):
    cache, cos_sin = new_cache(6, PAGE, False), latenta.rope_table(28, 16)
    values, gates = Random(dtype).normal(2, 28, cache.latent_dim)
    options = {"rate": 2, "norm": random.head_norm(cache.latent_dim)}
    state = {"state": values.new_zeros(1, 1, 2 * cache.latent_dim), "state_table": TABLE[:, 1:2]}
    unturned, places = torch.empty_like(values), (TABLE, torch.tensor([28]), offsets([28]))
    latenta.compress(values, gates, cos_sin, cache, *places, **options, **state, unturned=unturned)
    assert_stored(cache, SLOTS, reference.compress(values, gates, cos_sin, **options))
    assert_accurate(unturned[1::2], reference.compress(values, gates, cos_sin[:, :0], **options))


def mrope(new_cache, random, dtype):
    """The keys' heads are dense, the values' are not, and the last token is padding."""
    k_cache, v_cache, twin = (new_cache(6, PAGE, False) for _ in range(3))
    q, k, v = Random(dtype).normal(3, 15, 2, k_cache.latent_dim // 2)
    v, positions = v.transpose(0, 1).contiguous().transpose(0, 1), torch.arange(15)
    cos_sin, slots = latenta.rope_table(14, 32), torch.cat([SLOTS, torch.tensor([-1])])
    exact = k[:14].double()
    reference.mrope(exact, None, positions[:14], cos_sin)
    latenta.mrope(q, k, positions, cos_sin, k_cache=k_cache, slots=slots, v=v, v_cache=v_cache)
    assert_accurate(k[:14], exact)
    for heads, cache in ((k, k_cache), (v, v_cache)):
        reference.write_cache(heads.flatten(1), heads[:, 0, :0], twin, slots)
        assert_same_bits(buffers(cache), buffers(twin))


def mla_layer(new_cache, random, dtype):
    """The steps take the fresh, continued, absorbed and sparse paths in turn."""
    cache, keys, steps = new_cache(12, PAGE, True), new_cache(12, PAGE, False), (20, 23, 1, 3)
    weights = random.sparse(random.weights(mla_shape(cache)), 44, heads=2, width=keys.latent_dim)
    hidden, cos_sin = Random(dtype).normal(47, 32), latenta.rope_table(47, cache.rope_dim)
    layer, pages, outs = latenta.MLAAttention(weights), latenta.PageAllocator(12, PAGE), []
    for rows in hidden.split(steps):
        batch = pages.extend({0: len(rows)})
        outs.append(layer(rows, cos_sin, cache, batch, keys))
    places = torch.arange(47)
    slots = reference.slots_of(places, batch.block_table, PAGE, cu_seqlens=offsets([47]))
    plain = LatentCache.allocate(
        1, 47, latent_dim=cache.latent_dim, rope_dim=cache.rope_dim, dtype=torch.float32
    )
    q, q_rope, _ = reference.mla_preprocess(hidden, weights, cos_sin, places, plain, places)
    assert_stored(cache, slots, *reference.read_cache(plain, places))
    assert_stored(keys, slots, weights.indexer.keys(hidden, cos_sin, places).double())

    seen = places <= places[:, None]
    seen[44:] = (batch.selections[44][:, :, None] == slots).any(1)
    assert seen[44:].sum(1).tolist() == [44] * 3
    latent, rope = reference.read_cache(cache, slots)
    logits = (q @ latent.T + q_rope @ rope.T) * weights.scale
    latents = logits.masked_fill(~seen[:, None], -math.inf).softmax(2) @ latent
    values = reference.bmm_transpose(latents, weights.w_uv)
    assert outs[0].dtype == dtype
    assert_layer_accurate(torch.cat(outs), reference.project(values.flatten(1), weights.out))


def compressed_layer(new_cache, random, dtype):
    allocator = latenta.CompressedAllocator(2, 16, sequences=1, step_tokens=20, window=6)
    window = new_cache(allocator.window_pages, allocator.geometry.window_page_size, False)
    width, cos_sin = window.latent_dim, latenta.rope_table(20, 16)
    weights = random.compressed(CompressedShape(32, 32, 2, width, 16, 2, 16, 6, 8, width), 4, 3)
    layer, hidden = latenta.CompressedAttention(weights), Random(dtype).normal(20, 32)
    own = {"window": window, "entries": new_cache(2, 4, False), "keys": new_cache(2, 4, False)}
    caches, batch = layer.allocate_caches(allocator)._replace(**own), allocator.extend({0: 20})
    out = layer(hidden, cos_sin, caches, batch)

    queries, exact = reference.compressed_prepare(hidden, weights, cos_sin)
    stored = []
    for cache, table, rows in zip(
        own.values(), (batch.window_table, *[batch.entry_table] * 2), exact[1:], strict=True
    ):
        places, cu_seqlens = torch.arange(len(rows)), offsets([len(rows)])
        slots = reference.slots_of(places, table, cache.page_size, cu_seqlens=cu_seqlens)
        assert_stored(cache, slots, rows)
        stored.append(read_sequence(cache, table[0], len(rows)).latent)
    values, _ = reference.compressed_attend(queries, Keys(20, *stored), weights)
    assert out.dtype == dtype
    assert_layer_accurate(
        out, reference.compressed_project_out(values, weights, cos_sin, torch.arange(20))
    )


# Each call comes with the kernels that it must launch.
CALLS = {
    write_and_read: ["write_cache", "read_cache"],
    move_rows: ["read_cache"],
    mla_preprocess: ["mla_preprocess"],
    index_scores: ["index_scores"],
    compress: ["compress"],
    mrope: ["mrope"],
    mla_layer: ["varlen_attention", "merge_states", "mla_decode", "sparse_mla"],
    compressed_layer: ["compress", "sparse_mla"],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_call_takes_a_format(backend, kernels, call, name, dtype):
    is_layer = call in (mla_layer, compressed_layer)
    if is_layer and backend not in ("portable", *gpus.BACKENDS):
        pytest.skip("a layer only calls operators, which are tested on each instruction set")
    if is_layer and (gpus.EMULATED or gpus.TRITON) and name not in ("nz-int8", "352"):
        pytest.skip("a layer is slow without a GPU, and its operators are tested on each format")
    call(CACHES[name], Random(torch.bfloat16, seed=1), dtype)
    assert [op for op in CALLS[call] if not kernels[op]] == []


def test_a_format_takes_its_fast_reader_however_it_is_spelled(backend):
    """Only the reader of scaled codes can multiply integers."""
    views, random = LatentCache.allocate(6, PAGE, quant="int8"), Random()
    parts = of_parts(656, (PARTS_656[0]._replace(storage=torch.int8), PARTS_656[1]), 6, PAGE, True)
    rows, q = (random.normal(14, 512), random.normal(14, 64)), random.normal(1, 2, 576)
    states = []
    for cache in (views, parts):
        latenta.write_cache(*rows, cache, SLOTS)
        inputs = q[..., :512], q[..., 512:], cache, TABLE, torch.tensor([14])
        states.append(latenta.mla_decode(*inputs, scale=0.1, integer_products=True))
    assert torch.equal(views.entries.view(torch.uint8), parts.latent)
    if backend != "triton":  # It leaves parts to plain PyTorch.
        assert_same_bits(*states)


def test_parts_are_rounded_as_ascend_does_whichever_reader_they_take(backend):
    fast = PARTS_656[0]._replace(storage=torch.int8)
    random, codes = Random(), []
    weights = random.weights(LayerShape(32, 32, 2, 512, 64, 16, 16))
    inputs = random.normal(14, 32), weights, latenta.rope_table(14, 64), torch.arange(14)
    for latent in (fast, fast._replace(scale_interleave=2)):
        cache = of_parts(656, (latent, PARTS_656[1]), 6, PAGE, True)
        latenta.mla_preprocess(*inputs, cache, SLOTS, ascend_rounding=True)
        codes.append(cache.latent[..., :512])
    assert torch.equal(*codes)


def test_mrope_rounds_float32_heads_into_16_bit_tensors(backend):
    q, k, v = Random(torch.float32).normal(3, 14, 2, 40)
    k_cache = torch.zeros(6, PAGE, 2, 40, dtype=torch.float16)
    v_cache = torch.zeros_like(k_cache, dtype=torch.bfloat16)
    cached = {"k_cache": k_cache, "slots": SLOTS, "v": v, "v_cache": v_cache}
    latenta.mrope(q, k, torch.arange(14), latenta.rope_table(14, 32), **cached)
    assert_same_bits([x.flatten(0, 1)[SLOTS] for x in (k_cache, v_cache)], [k.half(), v.bfloat16()])


def test_a_cache_that_does_not_fit_is_refused_before_any_write(checked_at_once):
    q, k = Random().normal(2, 14, 2, 32)
    cache, before = of_views(6, PAGE, False, quant="fp8"), k.clone()
    rotate = partial(latenta.mrope, q, k, torch.arange(14), latenta.rope_table(14, 32), slots=SLOTS)
    for given, message in (
        ({"k_cache": of_views(6, PAGE, True)}, r"k_cache must have rows of Hkv \* Dk = 64"),
        ({"k_cache": of_views(5, PAGE, False)}, r"slots\[8\] must be below the cache's 20"),
        ({"k_cache": of_views(6, PAGE, False, dtype=torch.float16)}, "k must be float16 like"),
        ({"k_cache": cache, "v": q, "v_cache": of_views(7, PAGE, False)}, "v_cache must have 6"),
        ({"k_cache": cache, "v": before, "v_cache": cache}, "v_cache is written"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^mrope: {message}"):
            rotate(**given)
    assert torch.equal(k, before)
    with pytest.raises(TypeError, match="latent must be bfloat16 like the cache or float32, got"):
        latenta.write_cache(k.flatten(1).half(), k[:, 0, :0].half(), cache, SLOTS)
