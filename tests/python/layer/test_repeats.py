"""A layer's step that is repeated, interrupted or left out is right, or refused."""

import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch

import latenta
from interruptions import interrupt, lines_of
from latenta import CompressedAllocator, CompressedAttention
from latenta.models.synthetic import CompressedShape, LayerShape, Random

TINY = CompressedShape(48, 24, 4, 32, 8, 2, 16, window=6, index_heads=16, index_head=16)
KINDS = {"sliding": (0, None), "heavy": (8, None), "sparse": (4, 3)}
COS_SIN = latenta.rope_table(400, TINY.rope, theta=100)
STEPS = [{"a": 50, "b": 3}, {"a": 100, "b": 2}, {"b": 31, "a": 1}, {"a": 9, "b": 9}]


class Engine:
    def __init__(self, kind="sparse", **formats):
        self.layer = CompressedAttention(Random(torch.float32).compressed(TINY, *KINDS[kind]))
        self.allocator = CompressedAllocator(40, 16, sequences=2, window=6, draft=5)
        self.caches = self.layer.allocate_caches(self.allocator, **formats)

    def run(self, batch, caches=None, layer=None):
        hidden = Random(torch.float32, batch.longest).normal(int(batch.cu_seqlens_q[-1]), 48)
        return (self.layer if layer is None else layer)(
            hidden, COS_SIN, caches or self.caches, batch
        )

    def outputs(self, steps=STEPS):
        return [self.run(self.allocator.extend(step)) for step in steps]


@pytest.mark.parametrize("kind", KINDS)
def test_each_batch_runs_twice(backend, kind, kernels):
    engine = Engine(kind)
    for step, expected in zip(STEPS, Engine(kind).outputs(), strict=True):
        batch = engine.allocator.extend(step)
        assert torch.equal(engine.run(batch), expected)
        assert torch.equal(engine.run(batch), expected)
    assert kernels["sparse_mla"]


@pytest.mark.parametrize("first", ["other tokens", "its first stage", "a graph", "a pickle"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_a_batch_runs_again_after(first, format):
    torch.compiler.reset()
    engine, expected = Engine(format=format), Engine(format=format).outputs()
    engine.outputs(STEPS[:1])
    batch, ones = engine.allocator.extend(STEPS[1]), torch.ones(102, 48)
    if first == "its first stage":
        latenta.compressed_prepare(ones, engine.layer.weights, COS_SIN, engine.caches, batch)
    elif first == "a graph" and format is None:
        engine.run(batch, layer=torch.compile(engine.layer, fullgraph=True, backend="aot_eager"))
    else:
        engine.layer(ones, COS_SIN, engine.caches, batch)
    if first == "a pickle":
        engine.layer, engine.caches, engine.allocator, batch = pickle.loads(
            pickle.dumps((engine.layer, engine.caches, engine.allocator, batch))
        )
    for out, right in zip(
        [engine.run(batch), *engine.outputs(STEPS[2:])], expected[1:], strict=True
    ):
        assert torch.equal(out, right)


@pytest.mark.usefixtures("no_grad")
def test_a_batch_runs_again_after_ctrl_c_anywhere():
    engine, expected = Engine(), Engine().outputs()[1]
    engine.outputs(STEPS[:1])
    batch = engine.allocator.extend(STEPS[1])
    engine.run(batch, deepcopy(engine.caches))  # The first run of a batch has more lines.
    lines = lines_of(partial(engine.run, batch, deepcopy(engine.caches)))
    for line in random.Random(0).sample(range(lines - 1), 40):
        caches = deepcopy(engine.caches)
        interrupt(partial(engine.run, batch, caches), line)
        assert torch.equal(engine.run(batch, caches), expected), f"after line {line}"


@pytest.mark.parametrize("kind", KINDS)
def test_an_older_batch_is_refused_unless_all_run_again(kind):
    engine = Engine(kind)
    batches = [engine.allocator.extend(step) for step in STEPS]
    expected = [engine.run(batch) for batch in batches]
    with pytest.raises(ValueError, match="batch must not be older"):
        engine.run(batches[1])
    queries = latenta.CompressedQueries(torch.ones(53, 4, 32))
    with pytest.raises(ValueError, match="batch must not be older"):
        latenta.compressed_attend(queries, engine.layer.weights, COS_SIN, engine.caches, batches[0])
    assert torch.equal(engine.run(batches[0]), expected[0])
    with pytest.raises(ValueError, match="did not finish their step"):
        engine.run(batches[2], deepcopy(engine.caches))
    assert all(
        torch.equal(engine.run(x), y) for x, y in zip(batches[1:], expected[1:], strict=True)
    )


@pytest.mark.parametrize("failing", [0, 1])
def test_a_layer_that_missed_a_step_refuses_the_next(failing):
    engine = Engine()
    later = engine.layer.allocate_caches(engine.allocator)
    for number, step in enumerate(STEPS[: failing + 1]):
        engine.run(batch := engine.allocator.extend(step))
        if number < failing:
            engine.run(batch, later)
    with pytest.raises(ValueError, match="did not finish their step"):
        engine.run(engine.allocator.extend({"a": 1}), later)
    engine.allocator.free("a")
    batch = engine.allocator.extend({"c": 20})
    assert torch.equal(engine.run(batch, later), engine.run(batch))


def test_a_failed_draft_is_taken_back_and_caches_may_be_filled_by_the_caller():
    engine = Engine()
    twin = engine.layer.allocate_caches(engine.allocator)
    engine.outputs(STEPS[:1])
    with pytest.raises(ValueError, match="hidden"):
        engine.layer(torch.ones(4, 5), COS_SIN, engine.caches, engine.allocator.extend({"a": 4}))
    engine.allocator.truncate("a", 50)
    fill(twin, engine.caches)
    batch, expected = engine.allocator.extend(STEPS[1]), Engine().outputs()[1]
    assert torch.equal(engine.run(batch), expected)
    assert torch.equal(engine.run(batch, twin), expected)


def test_a_batch_of_the_callers_own_is_refused_until_its_state_is_back():
    engine, expected = Engine(), Engine().outputs()
    batches = [replace(engine.allocator.extend(x), origin=None, long_steps=None) for x in STEPS]
    engine.run(batches[0])
    states = deepcopy(engine.caches[3:])
    engine.run(batches[1])
    with pytest.raises(ValueError, match="state must hold the tokens before position 50"):
        engine.run(batches[1])
    for state, saved in zip(engine.caches[3:], states, strict=True):
        state.copy_(saved)
    assert all(
        torch.equal(engine.run(x), y) for x, y in zip(batches[1:], expected[1:], strict=True)
    )


def test_a_choice_that_failed_is_not_passed_to_later_layers():
    draw, shape = Random(torch.float32), LayerShape(16, 8, 2, 16, 4, 4, 4)
    weights = draw.sparse(draw.weights(shape), top_k=6, heads=8, width=8)
    first, later = (latenta.MLAAttention(x) for x in (weights, replace(weights, indexer=None)))
    (cache, keys), batch = (
        first.allocate_caches(1, 32),
        latenta.PageAllocator(1, 32).extend({0: 20}),
    )
    with pytest.raises(ValueError, match="positions"):
        first(draw.normal(20, 16), latenta.rope_table(8, 4), cache, batch, keys)
    with pytest.raises(ValueError, match="must first pass a layer whose indexer"):
        later(draw.normal(20, 16), latenta.rope_table(32, 4), cache, batch)


@pytest.mark.parametrize("is_second", [False, True])
def test_a_run_that_is_refused_is_a_missed_step(is_second):
    """A second run has restored the state from before the first by the time that it fails."""
    engine = Engine()
    engine.outputs(STEPS[:1])
    batch, hidden = engine.allocator.extend(STEPS[1]), torch.ones(102, 48 if is_second else 5)
    if is_second:
        engine.run(batch)
    with pytest.raises(ValueError, match=r"hidden|cos_sin"):
        engine.layer(hidden, COS_SIN[:9], engine.caches, batch)
    with pytest.raises(ValueError, match="did not finish their step"):
        engine.run(engine.allocator.extend(STEPS[2]))


def test_compress_refuses_a_step_whose_state_it_has_overwritten():
    values, state = Random(torch.float32).normal(30, 8), torch.zeros(1, 3, 16)
    cache = latenta.LatentCache.allocate(1, 8, latent_dim=8, rope_dim=0, dtype=torch.float32)
    table = torch.zeros(1, 1, dtype=torch.int64)

    def compress(start, end):
        step = cache, table, torch.tensor([end]), torch.tensor([0, end - start])
        more = {"rate": 4, "norm": None, "state": state, "state_table": table}
        latenta.compress(values[start:end], values[start:end], COS_SIN, *step, **more)

    for start, end in [(0, 8), (0, 8), (8, 14), (8, 14), (14, 15), (14, 15), (15, 30)]:
        compress(start, end)
    with pytest.raises(ValueError, match="state must hold the tokens before position 15"):
        compress(15, 30)


@pytest.mark.parametrize("quant", [None, "int8"])
@pytest.mark.parametrize("remedy", ["run it", "truncate", "write the cache"])
def test_an_mla_layer_that_missed_a_step_refuses_those_sequences(quant, remedy):
    draw, table = Random(torch.float32), latenta.rope_table(64, 4)
    layer = latenta.MLAAttention(draw.weights(LayerShape(16, 8, 2, 16, 4, 4, 4)))
    first, later = (layer.allocate_caches(8, 8, quant=quant)[0] for _ in range(2))
    pages, hidden = latenta.PageAllocator(8, 8), draw.normal(20, 16)

    def run(cache, batch):
        return layer(hidden[: len(batch.slots)], table, cache, batch)

    def both(step):
        batch = pages.extend(step)
        assert torch.equal(run(first, batch), run(later, batch))

    both({"a": 9, "b": 3})
    run(first, missed := pages.extend({"a": 5}))
    both({"b": 2})
    with pytest.raises(ValueError, match="must hold the 14 earlier tokens"):
        both({"a": 1})
    pages.truncate("a", 9 if remedy == "truncate" else 14)
    if remedy == "run it":
        run(later, missed)
    elif remedy == "write the cache":
        latenta.mla_preprocess(
            hidden[:5], layer.weights, table, missed.positions, later, missed.slots
        )
    both({"a": 2, "b": 1})


def fill(caches, others):
    for own, other in zip(caches, others, strict=True):
        getattr(own, "latent", own).copy_(getattr(other, "latent", other))


def test_the_batch_of_a_copied_allocator_is_no_repeat():
    engine, other = Engine(), Engine()
    engine.outputs(STEPS[:1])
    other.layer(torch.ones(53, 48), COS_SIN, other.caches, other.allocator.extend(STEPS[0]))
    allocator = deepcopy(engine.allocator)
    engine.outputs(STEPS[1:2])
    fill(engine.caches, other.caches)
    assert torch.equal(engine.run(allocator.extend(STEPS[1])), other.outputs(STEPS[1:2])[0])


def mla_step(cache, batch):
    draw = Random(torch.float32)
    layer = latenta.MLAAttention(draw.weights(LayerShape(16, 8, 2, 16, 4, 4, 4)))
    return layer(draw.normal(len(batch.slots), 16), latenta.rope_table(64, 4), cache, batch)


def mla_caches(quant=None):
    like = {"latent_dim": 16, "rope_dim": 4, "dtype": torch.float32, "quant": quant}
    return [latenta.LatentCache.allocate(8, 8, **like) for _ in range(2)]


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_an_mla_layer_that_missed_the_first_step_refuses_the_second(quant):
    (first, later), pages = mla_caches(quant), latenta.PageAllocator(8, 8)
    mla_step(first, prefill := pages.extend({"a": 9}))
    expected = mla_step(first, batch := pages.extend({"a": 1}))
    with pytest.raises(ValueError, match="must hold the 9 earlier tokens"):
        mla_step(later, batch)
    mla_step(later, prefill)
    assert torch.equal(mla_step(later, batch), expected)


def test_caches_that_are_views_of_one_tensor_refuse_too():
    pool, pages = torch.zeros(2, 8, 8, 20), latenta.PageAllocator(8, 8)
    first, later = (latenta.LatentCache.from_packed(x, latent_dim=16) for x in pool)
    mla_step(first, batch := pages.extend({"a": 3}))
    mla_step(later, batch)
    mla_step(first, pages.extend({"a": 6}))
    expected = mla_step(first, batch := pages.extend({"a": 1}))
    with pytest.raises(ValueError, match="must hold the 9 earlier tokens"):
        mla_step(later, batch)
    pool[1] = pool[0]
    assert torch.equal(mla_step(later, batch), expected)


@pytest.mark.parametrize("quant", [None, "int8"])
def test_the_caller_may_fill_caches_in_inference_mode(quant):
    with torch.inference_mode():
        (first, later), pages = mla_caches(quant), latenta.PageAllocator(8, 8)
        for key in "ab":
            mla_step(first, pages.extend({key: 9}))
            for name in ("entries",) if quant else ("latent", "rope"):
                getattr(later, name).copy_(getattr(first, name))
            batch = pages.extend({key: 1})
            assert torch.equal(mla_step(later, batch), mla_step(first, batch))

        engine = Engine()
        twin = engine.layer.allocate_caches(engine.allocator)
        engine.outputs(STEPS[:1])
        fill(twin, engine.caches)
        batch = engine.allocator.extend(STEPS[1])
        assert torch.equal(engine.run(batch, twin), engine.run(batch))


def test_threads_run_their_own_sequences_on_one_cache():
    draw, table = Random(torch.float32), latenta.rope_table(400, 4)
    layer = latenta.MLAAttention(draw.weights(LayerShape(16, 8, 2, 16, 4, 4, 4)))
    cache, pages = layer.allocate_caches(250, 8)[0], latenta.PageAllocator(250, 8)
    hidden, lock, interval = draw.normal(400, 16), threading.Lock(), sys.getswitchinterval()

    def decode(key):
        for token in hidden.split(1):
            with lock:
                batch = pages.extend({key: 1})
            out = layer(token, table, cache, batch)
        return out

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(decode, range(4)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(outputs, [decode("alone")] * 4)


def test_a_draft_model_shares_its_targets_allocator():
    draw, table = Random(torch.float32), latenta.rope_table(64, 4)
    layer = latenta.MLAAttention(draw.weights(LayerShape(16, 8, 2, 16, 4, 4, 4)))
    draft, target = (layer.allocate_caches(8, 8)[0] for _ in range(2))
    pages, hidden = latenta.PageAllocator(8, 8), draw.normal(30, 16)

    def run(cache, new):
        batch = pages.extend({"a": new})
        return layer(hidden[batch.positions], table, cache, batch)

    for start in (0, 3, 6, 9):
        drafted = torch.cat([run(draft, 1) for _ in range(5)])
        pages.truncate("a", start)
        torch.testing.assert_close(run(target, 5), drafted, atol=1e-4, rtol=0)
        pages.truncate("a", start + 3)
    run(target, 4)
    with pytest.raises(ValueError, match="must hold the 16 earlier tokens"):
        run(draft, 1)
