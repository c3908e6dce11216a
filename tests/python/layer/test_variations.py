"""The settings of the layer in mixtures that no family has. test_wider_families.py has theirs."""

import io
from dataclasses import replace

import pytest
import torch

import latenta
from latenta import HeadScaling, KeyPooling, MLAAttention, PageAllocator, RMSNorm, reference
from latenta.models.synthetic import LayerShape, Random
from support import assert_same_bits

random = Random(torch.float32)
PLAIN = random.weights(LayerShape(48, 24, 3, 64, 8, 8, 4))
SPARSE = random.sparse(PLAIN, 11, 4, 16)
POOLING = KeyPooling(random.matrix(16, 48), random.normal(4, 16))
POOLED = replace(SPARSE, indexer=replace(SPARSE.indexer, pooling=POOLING))
GATED = replace(PLAIN, gated_queries=True, q_up=random.matrix(3 * 20, 48))
SINK, NORM = random.normal(3, mean=2), RMSNorm(random.normal(8))
HIDDEN, COS_SIN = random.normal(60, 48), latenta.rope_table(60, 8)


def in_steps(layer, counts, page_size=4):
    pages, (cache, keys) = PageAllocator(30, page_size), layer.allocate_caches(30, page_size)
    steps = HIDDEN[: sum(counts)].split(counts)
    return torch.cat([layer(x, COS_SIN, cache, pages.extend({0: len(x)}), keys) for x in steps])


@pytest.mark.parametrize("window", [None, 1, 7])
def test_a_sink_a_window_and_gates_on_each_path(backend, window, kernels):
    weights = replace(PLAIN, sink=SINK, window=window, gate=random.matrix(12, 48))
    out = in_steps(MLAAttention(weights, context_chunk=6), [20, 1, 2, 36, 1])
    assert kernels["mla_decode"]
    assert kernels["varlen_attention"] >= 2

    cache, _ = MLAAttention(PLAIN).allocate_caches(1, 60)
    batch = PageAllocator(1, 60).extend({0: 60})
    q = reference.mla_preprocess(HIDDEN, PLAIN, COS_SIN, batch.positions, cache, batch.slots)
    options = {"scale": PLAIN.scale, "cu_seqlens_q": batch.cu_seqlens_q, "sink": SINK}
    pages = cache, batch.block_table, batch.seq_lens
    latent = reference.mla_decode(*q[:2], *pages, window=window, **options).out
    values = reference.bmm_transpose(latent, PLAIN.w_uv).flatten(1)
    exact = reference.project(values * reference.project(HIDDEN, weights.gate).sigmoid(), PLAIN.out)
    torch.testing.assert_close(out.double(), exact, atol=2e-5, rtol=0)


def test_a_draft_is_taken_back_across_pooled_groups(backend):
    layer, pages = MLAAttention(POOLED), PageAllocator(30, 8)
    cache, keys = layer.allocate_caches(30, 8)
    drafted = torch.cat([HIDDEN[:22], -HIDDEN[22:35]])
    layer(drafted, COS_SIN, cache, pages.extend({0: 35}), keys)
    pages.truncate(0, 22)
    out = layer(HIDDEN[22:], COS_SIN, cache, pages.extend({0: 38}), keys)
    torch.testing.assert_close(out, in_steps(layer, [60])[22:], atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "weights", [POOLED, replace(GATED, sink=SINK, rope_norm=NORM)], ids=["pooled", "gated"]
)
def test_it_compiles_whole_and_is_converted_and_saved(weights):
    layer, file = MLAAttention(weights), io.BytesIO()
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits([in_steps(x, [30]) for x in (loaded, compiled)], [in_steps(layer, [30])] * 2)
    narrow = weights.map(torch.Tensor.bfloat16)
    assert narrow.sink is None or torch.equal(narrow.sink, SINK)


def test_gated_queries_are_calibrated_on_both_of_their_inputs():
    exact = in_steps(MLAAttention(GATED), [60])
    out = in_steps(MLAAttention(GATED.quantize("int8_static", calibration=HIDDEN)), [60])
    assert 0 < (out - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(
    ("weights", "change", "text"),
    [
        (PLAIN, {"gate": random.matrix(4, 48)}, "gate must have shape"),
        (GATED, {"gate": random.matrix(3, 48)}, "gated_queries must come with q_down, and without"),
        (PLAIN, {"sink": SINK.bfloat16()}, "sink must be float32"),
        (PLAIN, {"window": 0}, "window must be"),
        (SPARSE, {"window": 4}, "window must be None"),
        (PLAIN, {"rope_norm": RMSNorm(SINK)}, "rope_norm must have R=8"),
        (PLAIN, {"head_scaling": HeadScaling(SINK, SINK[:2])}, "head_scaling must have shape"),
        (POOLED, {"top_k": 12}, r"top_k must be k \* 4 \+ 3"),
        (SPARSE.indexer, {"pooling": POOLING._replace(position_bias=SINK)}, "pooling must have"),
    ],
)
def test_a_bad_setting_is_named(weights, change, text):
    with pytest.raises(ValueError, match=text):
        replace(weights, **change)


def test_what_lacks_a_setting_refuses_it(checked_at_once):
    layer, batch = MLAAttention(POOLED), PageAllocator(1, 8).extend({0: 8})
    cache, keys = layer.allocate_caches(1, 8)
    with pytest.raises(latenta.UnsupportedError, match=r"weights\.gated_queries is not supported"):
        latenta.mla_preprocess(HIDDEN[:8], GATED, COS_SIN, batch.positions, cache, batch.slots)
    with pytest.raises(TypeError, match="key_cache must be a PooledKeys"):
        layer(HIDDEN[:8], COS_SIN, cache, batch, keys.keys)
    with pytest.raises(ValueError, match="page_size must be a multiple of the 4 tokens"):
        layer.allocate_caches(1, 6)
    with pytest.raises(ValueError, match=r"positions\[4\] must be a row of cos_sin"):
        MLAAttention(GATED)(HIDDEN[:8], COS_SIN[:4], cache, batch)
    assert not cache.latent.any()
