"""The layer of DeepSeek-V4 and V4.1, against a reference that has no cache."""

import io
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpus
import latenta
from latenta import (
    Candidates,
    CompressedAllocator,
    CompressedAttention,
    CompressedBatch,
    CompressedCaches,
    CompressorWeights,
    LatentCache,
    reference,
)
from latenta.models.synthetic import CompressedShape, Random
from latenta.reference.accuracy import row_errors
from latenta.reference.compressed import Keys
from support import NAN, assert_accurate, assert_same_bits

TINY = CompressedShape(48, 24, 4, 32, 8, 2, 16, window=6, index_heads=16, index_head=16)
KINDS = {"sliding": (0, None), "heavy": (8, None), "sparse": (4, 3)}
COS_SIN = latenta.rope_table(700, TINY.rope, theta=100)


def exactly(hidden, layers, cos_sin=COS_SIN, dtype=torch.float64):
    """Each layer's output for the same input; later ones may share what earlier ones made."""
    outs, shared, choice = [], None, None
    for weights in layers:
        queries, keys = reference.compressed_prepare(hidden, weights, cos_sin, dtype=dtype)
        if weights.rate:
            shared = keys if weights.compressor else shared
            keys = shared._replace(rows=keys.rows)
        values, choice = reference.compressed_attend(queries, keys, weights, choice)
        places = torch.arange(len(hidden))
        outs.append(reference.compressed_project_out(values, weights, cos_sin, places, dtype=dtype))
    return torch.stack(outs, 1)


class Engine:
    def __init__(self, layers, cos_sin=COS_SIN, formats=None, **options):
        window = layers[0].window
        self.allocator = CompressedAllocator(
            100, 16, sequences=3, step_tokens=700, window=window, draft=5
        )
        self.layers, self.cos_sin = [CompressedAttention(x, **options) for x in layers], cos_sin
        self.caches = []
        for layer in self.layers:
            shared = self.caches[0] if self.caches else None
            self.caches.append(
                layer.allocate_caches(self.allocator, shared=shared, **formats or {})
            )
        for each in self.stored():
            if each.is_floating_point() and each.itemsize > 1:
                each.fill_(NAN)

    def stored(self):
        return [getattr(x, "latent", x) for caches in self.caches for x in caches if x is not None]

    def step(self, tokens):
        batch = self.allocator.extend({key: len(x) for key, x in tokens.items()})
        hidden, pairs = torch.cat([*tokens.values()]), zip(self.layers, self.caches, strict=True)
        outs = torch.stack([layer(hidden, self.cos_sin, own, batch) for layer, own in pairs], 1)
        return dict(zip(tokens, outs.split([len(x) for x in tokens.values()]), strict=True))

    def feed(self, sequences, sizes):
        """Sequence b starts at step b, and takes `sizes[b]` tokens at a time."""
        outs, step = [[] for _ in sequences], 0
        while any(self.allocator.length(b) < len(x) for b, x in enumerate(sequences)):
            own = {
                b: x[self.allocator.length(b) :][: sizes[b]]
                for b, x in enumerate(sequences)
                if b <= step
            }
            for b, out in self.step(own).items():
                outs[b].append(out)
            step += 1
        return [torch.cat(x) for x in outs]


def assert_engine_is_right(layers, lengths, sizes, random):
    sequences = [random.normal(n, layers[0].hidden_dim) for n in lengths]
    for hidden, out in zip(sequences, Engine(layers).feed(sequences, sizes), strict=True):
        assert_accurate(out, exactly(hidden, layers))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_mixes_prefill_chunks_and_decode(backend, kernels, kind):
    random = Random(torch.float32)
    assert_engine_is_right(
        [random.compressed(TINY, *KINDS[kind])], [53, 9, 30], [11, 1, 30], random
    )
    assert kernels["sparse_mla"]
    assert bool(kernels["compress"]) == (kind != "sliding")


def test_a_prefill_of_several_chunks_of_queries(kernels):
    random = Random(torch.float32)
    assert_engine_is_right([random.compressed(TINY, 4, 20)], [600, 90], [600, 50], random)
    assert kernels["topk_indices"] == 0, "a long prefill holds no scores"


@pytest.mark.parametrize("rate", [1, 2])
def test_the_settings_of_v4_1(backend, rate):
    """A source of entries, keys and candidates; a layer that only reads; and two later indexers."""
    random = Random(torch.float32)

    def layer(has_indexer, candidates=None):
        weights = random.compressed(TINY, rate, 4)
        indexer = weights.indexer._replace(compressor=None) if has_indexer else None
        return replace(
            weights, head_eps=None, compressor=None, indexer=indexer, candidates=candidates
        )

    source, matrix = layer(True, Candidates(3, 2, picks=True)), lambda: random.matrix(32, 48)
    source = replace(
        source,
        compressor=CompressorWeights(
            matrix(), matrix() if rate > 1 else None, None, random.head_norm(32)
        ),
        indexer=source.indexer._replace(k=random.matrix(16, 32), k_norm=random.head_norm(16)),
    )
    layers = [source, layer(False), layer(True, Candidates(3, 2)), layer(False), layer(True)]
    assert_engine_is_right(layers, [40, 7], [19, 3], random)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rejected_draft_leaves_no_trace(kind):
    random = Random(torch.float32)
    weights, hidden = random.compressed(TINY, *KINDS[kind]), random.normal(90, 48)
    engine, outs = Engine([weights]), []
    for first in range(0, 90, 3):
        outs.append(
            engine.step({0: torch.cat([hidden[first : first + 3], random.normal(5, 48)])})[0][:3]
        )
        engine.allocator.truncate(0, first + 3)
    assert_accurate(torch.cat(outs), exactly(hidden, [weights]))
    with pytest.raises(ValueError, match=r"length must be 0, or in \[90, 90\] with draft=5"):
        engine.allocator.truncate(0, 89)


def test_a_window_gives_its_pages_back_and_a_full_allocator_changes_nothing():
    allocator = CompressedAllocator(40, 256, sequences=2, step_tokens=100)
    for _ in range(100):
        batch = allocator.extend({"long": 100})
    assert allocator.window_pages < 15
    assert batch.window_table.shape[1] < 8
    for request, text in (
        ({"a": 5000}, "step_tokens"),
        ({"a": 1, "b": 1}, "sequences"),
        ({"a": 1}, "more pages"),
    ):
        with pytest.raises(latenta.OutOfPagesError, match=text):
            allocator.extend(request)
    assert (allocator.length("a"), allocator.length("long")) == (0, 10_000)
    allocator.free("long")
    assert allocator.free_pages == 40


@pytest.mark.parametrize("form", [None, "fp8", "int8"])
@pytest.mark.parametrize("prepare", [False, True])
def test_16_bits_and_8_bit_weights_err_no_more_than_twice_the_unfused_steps(backend, form, prepare):
    random = Random()
    weights = random.compressed(CompressedShape(128, 128, 4, 64, 8, 2, 192, 6, 4, 32), 4, 100)
    weights, hidden = weights.quantize(form) if form else weights, random.normal(28, 128)
    engine = Engine([weights], prepare=prepare)
    (out,), exact = engine.feed([hidden], [25]), exactly(hidden, [weights])
    unfused = exactly(hidden, [weights], dtype=torch.bfloat16)
    assert row_errors(out, exact).max() <= 2 * row_errors(unfused, exact).max()
    if prepare:
        assert (engine.layers[0].prepared.current().out_down.weight.dim() == 4) == (form != "int8")


@pytest.mark.parametrize(
    ("window", "entries", "keys"),
    [
        ("584", None, "fp8"),
        ("528", "288", None),
        ("528-planar", "288-planar", None),
        ("int8", "fp8", "int8"),
    ],
)
def test_each_stage_on_caches_of_bytes(backend, window, entries, keys):
    random, places = Random(), torch.arange(30)
    weights, hidden = (
        random.compressed(TINY._replace(head=512, index_head=32), 4, 3),
        random.normal(30, 48),
    )
    engine = Engine(
        [weights], formats={"format": window, "entry_format": entries, "key_format": keys}
    )
    caches, batch = engine.caches[0], engine.allocator.extend({0: 30})
    queries = latenta.compressed_prepare(hidden, weights, COS_SIN, caches, batch)
    stored = [
        reference.read_cache(x, places[:n]).latent
        for x, n in zip(caches[:3], (30, 7, 7), strict=True)
    ]
    for got, exact in zip(
        stored, reference.compressed_prepare(hidden, weights, COS_SIN)[1][1:], strict=True
    ):
        assert (got - exact).norm() < 0.15 * exact.norm()
    values = latenta.compressed_attend(queries, weights, COS_SIN, caches, batch)
    assert_accurate(values, reference.compressed_attend(queries, Keys(30, *stored), weights)[0])
    before = values.clone()
    out = latenta.compressed_project_out(values, weights, COS_SIN, places)
    assert (
        row_errors(out, reference.compressed_project_out(values, weights, COS_SIN, places)).max()
        < 3
    )
    assert_same_bits([values], [before])


@pytest.mark.parametrize(("rate", "top_k"), [(128, None), (4, 512)])
def test_decode_at_a_million_tokens(rate, top_k):
    if gpus.EMULATED or gpus.TRITON:
        pytest.skip("too slow without a real kernel")
    random, length = Random(torch.float32), 2**20
    weights = random.compressed(TINY._replace(window=128), rate, top_k)
    entries, table = random.paged([length // rate], 64, 32, 0)
    keys = (
        LatentCache.from_packed(random.normal(entries.pages, 64, 16), latent_dim=16)
        if top_k
        else None
    )
    window = random.paged([128], 128, 32, 0)[0]
    widths = (128, 64) if top_k else (64,)
    caches = CompressedCaches(window, entries, keys, *(random.normal(1, 128, x) for x in widths))
    zero = torch.zeros(1, 1, dtype=torch.int64)
    tables = {"window_table": zero, "entry_table": table, "state_table": zero}
    batch = CompressedBatch(
        seq_lens=torch.tensor([length]), cu_seqlens_q=torch.arange(2), longest=length, **tables
    )
    hidden, cos_sin = random.normal(1, 48), latenta.rope_table(length, 8)
    out = CompressedAttention(weights)(hidden, cos_sin, caches, batch)

    queries, own = reference.compressed_prepare(
        hidden, replace(weights, compressor=None), cos_sin[-1:]
    )
    assert_accurate(window.latent[0, -1:], own.rows)
    stored = [x and x.latent[table[0]].flatten(0, 1) for x in (entries, keys)]
    values, _ = reference.compressed_attend(
        queries, Keys(length, window.latent[0], *stored), weights
    )
    assert_accurate(
        out, reference.compressed_project_out(values, weights, cos_sin, batch.seq_lens - 1)
    )


def test_threads_change_no_bit(set_threads):
    random = Random()
    weights, hidden = (
        random.compressed(TINY._replace(heads=32, head=128), 4, 20),
        random.normal(150, 48),
    )
    outs = []
    for threads in (1, 3, 64):
        set_threads(threads)
        outs.append(Engine([weights]).feed([hidden], [149]))
    assert_same_bits(outs[0] * 2, outs[1] + outs[2])


def sparse_step(new=7):
    random = Random(torch.float32)
    engine = Engine([random.compressed(TINY, 4, 3)])
    engine.step({0: random.normal(18, 48)})
    return engine, random.normal(new, 48), engine.allocator.extend({0: new})


BAD_INDICES = {
    r"window_table\[0, ": lambda batch: {"window_table": batch.window_table + 999},
    "window_table must have room": lambda batch: {"window_table": batch.window_table[:, :1]},
    r"entry_table\[0, 0\]": lambda batch: {"entry_table": batch.entry_table - 1},
    r"state_table\[0, 0\]": lambda batch: {"state_table": batch.state_table + 3},
    r"seq_lens\[0\] must be in \[0, 24\]": lambda batch: {"longest": 24},
    "cu_seqlens_q must end at 7": lambda batch: {"cu_seqlens_q": torch.tensor([0, 6])},
    "cos_sin must have row 700": lambda batch: {"positions": torch.full((7,), 700)},
    "entry_positions": lambda batch: {"entry_positions": torch.full((7,), -1)},
    r"window_sizes\[0\]": lambda batch: {"window_sizes": torch.full((7,), 7)},
}


@pytest.mark.parametrize("text", BAD_INDICES)
def test_a_bad_index_is_named_before_anything_is_written(text):
    engine, hidden, batch = sparse_step()
    before = [x.clone() for x in engine.stored()]
    with pytest.raises(ValueError, match=f"compressed_layer: .*{text}"):
        engine.layers[0](
            hidden, COS_SIN, engine.caches[0], replace(batch, **BAD_INDICES[text](batch))
        )
    assert_same_bits(engine.stored(), before)


@pytest.mark.parametrize("text", BAD_INDICES)
def test_a_gpu_reports_a_bad_index_and_stays_in_bounds(gpu, text):
    if gpus.PYTORCH or gpus.TRITON:
        pytest.skip("CPU tensors are checked on the host")
    engine, hidden, batch = sparse_step()
    engine.layers[0](hidden, COS_SIN, engine.caches[0], replace(batch, **BAD_INDICES[text](batch)))
    with pytest.raises(ValueError, match=r" had |did not"):
        latenta.check_indices()


def test_parts_that_do_not_fit_are_refused_by_name():
    engine, hidden, batch = sparse_step()
    weights, caches, before = (
        engine.layers[0].weights,
        engine.caches[0],
        [x.clone() for x in engine.stored()],
    )
    other = engine.layers[0].allocate_caches(CompressedAllocator(9, 16, window=6, draft=1))
    for text, own_weights, own_caches in [
        ("q_up must have shape", replace(weights, heads=2), caches),
        ("out_up must have shape", replace(weights, out_up=weights.q_down), caches),
        ("groups must divide", replace(weights, groups=3), caches),
        ("sink must be float32", replace(weights, sink=weights.sink.half()), caches),
        ("caches.keys must be given", weights, caches._replace(keys=None)),
        ("state must be given", weights, caches._replace(key_state=None)),
        ("must not share memory", weights, caches._replace(key_state=caches.state[..., :64])),
        ("caches must come from allocate_caches", weights, other),
        ("must first pass a layer", replace(weights, indexer=None), caches._replace(keys=None)),
        (
            "candidates must always hold",
            replace(weights, candidates=Candidates(1, 2, True)),
            caches,
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=text):
            CompressedAttention(own_weights)(hidden, COS_SIN, own_caches, replace(batch, chosen={}))
    assert_same_bits(engine.stored(), before)


def in_one_pool(caches, batch, shift=0):
    """The same step as vLLM lays it out: blocks hold a window, or entries and keys, or states."""
    tensors = [getattr(x, "latent", x) for x in caches]
    sizes = [x[0].numel() for x in tensors]
    firsts = [0, *[len(tensors[0])] * 2, *[len(tensors[0]) + len(tensors[1])] * 2]
    pool = torch.full((firsts[3] + len(tensors[3]) + 1, 2 * max(sizes)), NAN)
    views = []
    for i, (x, size, first) in enumerate(zip(tensors, sizes, firsts, strict=True)):
        start, rows = max(sizes) * (i in (2, 4)), slice(shift, None) if i else slice(-shift or None)
        views.append(pool[rows, start : start + size].unflatten(1, x.shape[1:]))
        views[-1][first : first + len(x)] = x
    tables = {"entry_table": batch.entry_table + firsts[1]}
    tables["state_table"] = batch.state_table + firsts[3]
    rows = (LatentCache(x, x[..., :0]) for x in views[:3])
    return CompressedCaches(*rows, *views[3:]), replace(batch, chosen={}, **tables)


def test_caches_in_one_pool_of_blocks(backend):
    engine, hidden, batch = sparse_step()
    (layer,), (caches,) = engine.layers, engine.caches
    pooled = layer(hidden, COS_SIN, *in_one_pool(caches, batch))
    assert_same_bits([pooled], [layer(hidden, COS_SIN, caches, batch)])


def test_a_block_of_a_pool_serves_one_table(checked_at_once):
    engine, hidden, own = sparse_step()
    (layer,), (caches, batch) = engine.layers, in_one_pool(engine.caches[0], own)
    before = caches.window.latent.clone()
    for text, state_table in [
        ("state_table and window_table", batch.window_table.amax(1, keepdim=True)),
        ("state_table and entry_table", batch.entry_table[:, :1]),
    ]:
        with pytest.raises(ValueError, match=f"{text} must not both use page"):
            layer(hidden, COS_SIN, caches, replace(batch, state_table=state_table))
    with pytest.raises(ValueError, match="entry_table and window_table must not both use page"):
        layer(hidden, COS_SIN, caches, replace(batch, entry_table=own.entry_table))
    assert_same_bits([caches.window.latent], [before])
    with pytest.raises(ValueError, match="must not share memory"):
        layer(hidden, COS_SIN, *in_one_pool(engine.caches[0], own, shift=1))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += [(op, args)] * (op.namespace == "latenta")
        return op(*args, **(kwargs or {}))


def test_the_operators_pass_opcheck_and_the_layer_compiles_whole_and_is_saved():
    engine, hidden, batch = sparse_step(new=5)  # Within the draft, so that it can be repeated
    (layer,), (caches,) = engine.layers, engine.caches
    for each in engine.stored():
        each.nan_to_num_()
    caches = CompressedCaches(
        *(LatentCache(x.latent.clone(), x.rope.clone()) for x in caches[:3]), *caches[3:]
    )
    with Recorder() as recorder:
        step = layer.weights, COS_SIN, caches, batch
        values = latenta.compressed_attend(latenta.compressed_prepare(hidden, *step), *step)
        staged = latenta.compressed_project_out(
            values, layer.weights, COS_SIN, torch.arange(18, 23)
        )
        out = layer(hidden, COS_SIN, caches, batch)
    assert len(recorder.calls) == 4
    for call in recorder.calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}
    prepared = CompressedAttention(layer.weights, prepare=True)
    torch.save((prepared, caches), file := io.BytesIO())
    loaded, own = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(
        hidden, COS_SIN, caches, batch
    )
    assert_same_bits(
        [staged, compiled, loaded(hidden, COS_SIN, own, batch)],
        [out, out, prepared(hidden, COS_SIN, caches, batch)],
    )
