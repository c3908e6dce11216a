import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

import latenta
from latenta import Batch, LatentCache, MLAAttention, PageAllocator, reference
from latenta.bench.measure import peak_memory
from latenta.layer.routing import Path, Widths, path_for
from latenta.models.synthetic import LayerShape, Random
from support import NAN, assert_same_bits, offsets, seeds

SHAPE = LayerShape(hidden=48, query_rank=40, heads=3, latent=64, rope=8, nope=16, value=12)
COS_SIN = latenta.rope_table(32_000, SHAPE.rope)


def new_cache(pages, page_size, dtype=torch.float32):
    packed = torch.full((pages, page_size, SHAPE.latent + SHAPE.rope), NAN, dtype=dtype)
    return LatentCache.from_packed(packed, latent_dim=SHAPE.latent)


def textbook(weights, hidden):
    """One whole sequence in float64, with keys and values expanded for each head."""
    places, cache = torch.arange(len(hidden)), new_cache(1, max(len(hidden), 1))
    q, q_rope, _ = reference.mla_preprocess(
        hidden, weights, COS_SIN, places, cache, places, absorb=False
    )
    latent, rope = reference.read_cache(cache, places)
    both = linear(latent, weights.kv_up.weight.double()).unflatten(1, (SHAPE.heads, -1))
    k, v = both.split([SHAPE.nope, SHAPE.value], dim=2)
    cu = offsets([len(hidden)])
    out, _ = reference.varlen_attention(
        q, k, v, cu, cu, scale=weights.scale, q_rope=q_rope, k_rope=rope[:, None]
    )
    return linear(out.flatten(1), *(x.double() for x in weights.out))


def run_steps(layer, hidden, steps, page_size):
    """Feeds each sequence's hidden states in the steps given, and returns its outputs."""
    pages = PageAllocator(sum(len(x) // page_size + 1 for x in hidden), page_size)
    cache = new_cache(pages.free_pages, page_size, hidden[0].dtype)
    outs = [[] for _ in hidden]
    for counts in steps:
        rows = [
            x[pages.length(b) :][:n] for b, (x, n) in enumerate(zip(hidden, counts, strict=True))
        ]
        out = layer(torch.cat(rows), COS_SIN, cache, pages.extend(dict(enumerate(counts))))
        for each, part in zip(outs, out.split(list(counts)), strict=True):
            each.append(part)
    return [torch.cat(each) for each in outs]


def assert_steps_match_textbook(steps, page_size, chunk, dtype, seed=0):
    random = Random(dtype, seed)
    weights = random.weights(SHAPE, bias=True)
    hidden = [random.normal(sum(counts), SHAPE.hidden) for counts in zip(*steps, strict=True)]
    outs = run_steps(MLAAttention(weights, context_chunk=chunk), hidden, steps, page_size)
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 0.05, torch.float16: 0.006}[dtype]
    for out, rows in zip(outs, hidden, strict=True):
        torch.testing.assert_close(out.double(), textbook(weights, rows), atol=tolerance, rtol=0)


def test_one_batch_mixes_prefill_chunked_prefill_and_decode(backend, dtype, kernels):
    steps = [(90, 0, 100, 7, 0), (1, 50, 120, 2, 30)]
    assert_steps_match_textbook(steps, page_size=16, chunk=32, dtype=dtype)
    # The second step: two decodes and two prefills, none of them neighbours; 4 + 1 chunks.
    assert (kernels["mla_preprocess"], kernels["mla_decode"]) == (2, 2)
    assert (kernels["varlen_attention"], kernels["merge_states"]) == (2 + 2 + 5, 4)


@settings(max_examples=40)
@given(
    steps=st.lists(
        st.tuples(*[st.sampled_from([0, 1, 1, 2, 5, 40, 70])] * 3), min_size=1, max_size=4
    ),
    page_size=st.sampled_from([1, 5, 64]),
    chunk=st.sampled_from([7, 64, 2048]),
    seed=seeds,
)
def test_any_schedule_gives_the_same_outputs(steps, page_size, chunk, seed):
    assert_steps_match_textbook(steps, page_size, chunk, torch.float32, seed)


@pytest.mark.parametrize(
    ("new", "length", "path"),
    [
        (1, 100_000, Path.ABSORBED),
        (160, 100_000, Path.ABSORBED),
        (180, 100_000, Path.CONTINUED),
        (2, 2, Path.FRESH),
        (4096, 4096, Path.FRESH),
    ],
)
def test_deepseek_turns_to_expanded_keys_at_about_170_new_tokens(new, length, path):
    assert path_for(new, length, True, Widths(latent=512, nope=128, value=128)) is path


def extra_memory(new, length):
    random = Random(torch.float32)
    layer = MLAAttention(random.weights(SHAPE))
    cache, table = random.paged([length], 64, SHAPE.latent, SHAPE.rope)
    batch, hidden = (
        Batch.build(table, [length], 64, new_tokens=[new]),
        random.normal(new, SHAPE.hidden),
    )
    return peak_memory(lambda: layer(hidden, COS_SIN, cache, batch))


@pytest.mark.parametrize("new", [1, 300])
def test_memory_does_not_grow_with_the_context(new):
    assert 0 < extra_memory(new, 32_000) <= 1.001 * extra_memory(new, 8000)  # The block table


def test_prefill_memory_is_linear():
    assert extra_memory(32_000, 32_000) <= 11 * extra_memory(3200, 3200)


@pytest.fixture
def step():
    random = Random(torch.float32)
    cache, table = random.paged([9, 20], 4, SHAPE.latent, SHAPE.rope)
    layer = MLAAttention(random.weights(SHAPE))
    return layer, random.normal(2, SHAPE.hidden), cache, Batch.build(table, [9, 20], 4)


def test_a_decode_step_compiles_into_one_graph(step, kernels):
    layer, hidden, cache, batch = step
    copy = LatentCache.from_packed(
        torch.cat([cache.latent, cache.rope], 2), latent_dim=SHAPE.latent
    )
    expected = layer(hidden, COS_SIN, copy, batch)
    out = torch.compile(layer, fullgraph=True)(hidden, COS_SIN, cache, batch)
    assert kernels["mla_decode"] == 2
    assert_same_bits([out, cache.latent, cache.rope], [expected, copy.latent, copy.rope])


def test_a_gradient_is_an_error_in_backward(step):
    layer, hidden, cache, batch = step
    out = hidden.requires_grad_() + layer(hidden, COS_SIN, cache, batch)
    with pytest.raises(RuntimeError, match="inference only"):
        out.sum().backward()


def test_the_layer_converts_like_any_module(step):
    layer, hidden, _, batch = step
    cache = LatentCache.allocate(8, 4, latent_dim=SHAPE.latent, rope_dim=SHAPE.rope)
    out = torch.nn.Sequential(layer).bfloat16()[0](hidden.bfloat16(), COS_SIN, cache, batch)
    assert out.dtype == layer.weights.dtype == torch.bfloat16


@pytest.mark.parametrize(("pages", "page_size"), [(7, 4), (8, 8)])
def test_a_batch_for_another_cache_is_refused_before_any_write(step, pages, page_size):
    layer, hidden, _, batch = step
    cache = new_cache(pages, page_size)
    with pytest.raises(ValueError, match="batch must use the cache's"):
        layer(hidden, COS_SIN, cache, batch)
    assert cache.latent.isnan().all()
