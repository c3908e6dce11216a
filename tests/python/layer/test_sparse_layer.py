from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import layer_norm

import latenta
from latenta import Batch, LatentCache, MLAAttention, PageAllocator, Projection, reference
from latenta.backends.interface import watching
from latenta.bench.measure import peak_memory
from latenta.layer import heads, indexer
from latenta.models.synthetic import LayerShape, Random
from support import INF, assert_same_bits

SHAPE = LayerShape(hidden=48, query_rank=40, heads=3, latent=64, rope=8, nope=16, value=12)
TOP_K, WIDTH = 24, 16
COS_SIN = latenta.rope_table(8192, SHAPE.rope)


def sparse_weights(random):
    return random.sparse(random.weights(SHAPE, bias=True), TOP_K, heads=16, width=WIDTH)


def caches(pages, page_size, dtype=torch.float32):
    options = {"latent_dim": SHAPE.latent, "rope_dim": SHAPE.rope, "dtype": dtype}
    return LatentCache.allocate(pages, page_size, **options), torch.zeros(
        pages, page_size, WIDTH, dtype=dtype
    )


def textbook(weights, hidden, mask=None):
    """One whole sequence in float64, under a dense mask, which is returned too."""
    places, (cache, _) = torch.arange(len(hidden)), caches(1, len(hidden))
    q, q_rope, q_inner = reference.mla_preprocess(hidden, weights, COS_SIN, places, cache, places)
    if own := weights.indexer:
        index_q = reference.project(q_inner, own.q).unflatten(1, (own.heads, -1))
        key = layer_norm(
            reference.project(hidden, own.k), (WIDTH,), *(x.double() for x in own.k_norm[:2]), 1e-6
        )
        reference.mrope(index_q, key[:, None], places, COS_SIN, pairing=own.pairing)
        scores = (reference.project(hidden, own.head_weights)[:, None] @ (index_q @ key.T).relu())[
            :, 0
        ]
        causal = places <= places[:, None]
        best = scores.masked_fill(~causal, -INF).argsort(descending=True, stable=True)[:, :TOP_K]
        mask = torch.zeros_like(causal).scatter(1, best, True) & causal
    latent, rope = reference.read_cache(cache, places)
    logits = (q @ latent.T + q_rope @ rope.T) * weights.scale
    values = reference.bmm_transpose(
        logits.masked_fill(~mask[:, None], -INF).softmax(2) @ latent, weights.w_uv
    )
    return reference.project(values.flatten(1), weights.out), mask


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_a_mixed_batch_through_a_layer_and_one_that_shares_its_indices(
    backend, pairing, monkeypatch
):
    monkeypatch.setattr(indexer, "CHUNK_SCORES", 1500)
    monkeypatch.setattr(heads, "SPARSE_CHUNK", 32)
    random, steps = Random(torch.float32), [(70, 0, 23, 30, 5), (1, 20, 3, 45, 1), (1, 1, 0, 1, 1)]
    first = sparse_weights(random)
    first = replace(first, indexer=replace(first.indexer, pairing=pairing))
    second = replace(random.weights(SHAPE), top_k=TOP_K)
    hidden = [random.normal(sum(counts), SHAPE.hidden) for counts in zip(*steps, strict=True)]
    expected = [
        (out, textbook(second, x, mask)[0]) for x in hidden for out, mask in [textbook(first, x)]
    ]
    pages, (cache, keys), (other, _) = PageAllocator(20, 16), caches(20, 16), caches(20, 16)
    for counts in steps:
        spans = [slice(pages.length(b), pages.length(b) + n) for b, n in enumerate(counts)]
        rows = torch.cat([x[span] for x, span in zip(hidden, spans, strict=True)])
        batch = pages.extend(dict(enumerate(counts)))
        outs = (
            MLAAttention(first)(rows, COS_SIN, cache, batch, keys),
            MLAAttention(second)(rows, COS_SIN, other, batch),
        )
        for i, out in enumerate(outs):
            exact = torch.cat([x[i][span] for x, span in zip(expected, spans, strict=True)])
            torch.testing.assert_close(out.double(), exact, atol=3e-5, rtol=0)


def test_a_sequence_no_longer_than_top_k_is_not_scored(kernels):
    random, pages = Random(torch.float32), PageAllocator(4, 16)
    layer, (cache, keys) = MLAAttention(sparse_weights(random)), caches(4, 16)
    for new, scored in [(TOP_K - 1, 0), (1, 0), (1, 1)]:
        layer(random.normal(new, SHAPE.hidden), COS_SIN, cache, pages.extend({0: new}), keys)
        assert kernels["index_scores"] == kernels["sparse_mla"] == scored


def test_fp8_keys_choose_nearly_the_same_tokens(backend):
    random = Random()
    layer, hidden = MLAAttention(sparse_weights(random)), random.normal(96, SHAPE.hidden)
    cache, plain = caches(6, 16, torch.bfloat16)
    chosen = []
    for keys in (plain, torch.zeros(6, 16, WIDTH + 4, dtype=torch.uint8)):
        batch = PageAllocator(6, 16).extend({0: 96})
        layer(hidden, COS_SIN, cache, batch, keys)
        chosen.append(batch.selections[TOP_K][TOP_K:])
    assert 0.95 < (chosen[0][..., None] == chosen[1][:, None]).any(2).float().mean() < 1


@pytest.mark.parametrize("lengths", [[5, 9], [300, 24], [25, 111]])
def test_a_recorded_decode_step_stays_right_for_other_lengths(lengths):
    """As in a CUDA graph, only tensors change between the recording and the replay."""
    random = Random(torch.float32)
    layer, hidden = MLAAttention(sparse_weights(random)), random.normal(2, SHAPE.hidden)
    cache, table = random.paged([300, 300], 16, SHAPE.latent, SHAPE.rope)
    keys, names = (
        random.normal(cache.pages, 16, WIDTH),
        ("positions", "slots", "seq_lens", "block_table"),
    )
    first, later = Batch.build(table, [30, 7], 16), Batch.build(table.flip(0), lengths, 16)

    def step(*tensors):
        return layer(
            hidden, COS_SIN, cache, replace(first, **dict(zip(names, tensors, strict=True))), keys
        )

    recorded = make_fx(step)(*(getattr(first, name) for name in names))
    out = recorded(*(getattr(later, name) for name in names))
    torch.testing.assert_close(out, layer(hidden, COS_SIN, cache, later, keys), atol=1e-5, rtol=0)


def test_a_prefill_holds_a_bounded_number_of_scores():
    random, length = Random(torch.float32), 8192
    layer, (cache, keys) = MLAAttention(sparse_weights(random)), caches(128, 64)
    inputs = (
        random.normal(length, SHAPE.hidden),
        COS_SIN,
        cache,
        PageAllocator(128, 64).extend({0: length}),
        keys,
    )
    assert peak_memory(lambda: layer(*inputs)) < 4 * length**2 / 4


def test_what_a_sparse_layer_lacks_is_refused_before_it_writes():
    random, (cache, keys) = Random(torch.float32), caches(2, 16)
    weights, batch = sparse_weights(random), PageAllocator(2, 16).extend({0: 30})
    inputs = random.normal(30, SHAPE.hidden), COS_SIN, cache, batch
    for layer, given, pattern in [
        (weights, None, "key_cache must be given exactly when"),
        (weights, keys[:1], "key_cache must have the pages"),
        (weights, keys.half(), "key_cache must have the pages, dtype"),
        (replace(weights, indexer=None), keys, "key_cache must be given exactly when"),
        (
            replace(weights, indexer=None),
            None,
            "batch must first pass a layer whose indexer has top_k=24",
        ),
    ]:
        with pytest.raises(ValueError, match=f"^MLAAttention: {pattern}"):
            MLAAttention(layer)(*inputs, given)
    assert_same_bits([cache.latent], [torch.zeros_like(cache.latent)])
    with pytest.raises(ValueError, match="indexer must come with top_k"):
        replace(weights, top_k=None)
    with pytest.raises(ValueError, match="q must have 16 heads of 16 rows, got 8"):
        replace(weights.indexer, q=Projection(torch.zeros(8, 40)))
    with pytest.raises(ValueError, match=r"indexer\.k must have 48 inputs, got 40"):
        replace(weights, indexer=replace(weights.indexer, k=Projection(torch.zeros(WIDTH, 40))))


def test_a_prefill_chooses_its_keys_without_storing_their_scores(set_threads):
    """With few tokens for each thread, the scores are stored and the threads share each row."""
    random, chosen, counts = Random(torch.float32), [], []
    layer, hidden = MLAAttention(sparse_weights(random)), random.normal(96, SHAPE.hidden)
    for threads in (2, 25):
        set_threads(threads)
        batch, (cache, keys), launched = PageAllocator(6, 16).extend({0: 96}), caches(6, 16), []
        with watching(launched.append):
            layer(hidden, COS_SIN, cache, batch, keys)
        chosen.append(batch.selections[TOP_K])
        counts.append((launched.count("index_scores"), launched.count("topk_indices")))
    assert counts == [(1, 0), (1, 1)]
    assert torch.equal(*chosen)
