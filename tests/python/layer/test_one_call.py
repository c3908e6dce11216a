"""A layer's step as one operator, and the options that reach it."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import latenta
from latenta import MLAAttention, PageAllocator
from latenta._core.types import Projected
from latenta.backends.choice import chosen
from latenta.backends.flattening import Flat, unflatten
from latenta.layer import stages
from latenta.layer.indexer import Keys
from latenta.layer.options import Options
from latenta.models.synthetic import LayerShape, Random
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")

SHAPE = LayerShape(hidden=48, query_rank=40, heads=3, latent=128, rope=8, nope=16, value=12)
COS_SIN = latenta.rope_table(4096, SHAPE.rope)
STEPS = {"decode": {0: 1, 1: 1}, "mixed": {0: 1, 1: 60, 2: 30}}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "latenta":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def started(kind, step, dtype=torch.float32, quant=None, lengths=(40, 9), **options):
    """A layer, and the arguments of a step that follows a prompt."""
    random = Random(dtype)
    weights = random.weights(SHAPE, bias=True)
    if kind == "sparse":
        weights = random.sparse(weights, 24, heads=16, width=16)
    layer, pages = MLAAttention(weights, **options), PageAllocator(400, 8)
    cache, keys = layer.allocate_caches(400, 8, quant=quant)
    prompt = random.normal(sum(lengths), SHAPE.hidden)
    layer(prompt, COS_SIN, cache, pages.extend(dict(enumerate(lengths))), keys)
    hidden = random.normal(sum(STEPS[step].values()), SHAPE.hidden)
    return layer, (hidden, COS_SIN, cache, pages.extend(STEPS[step]), keys)


def apart(cache):
    """opcheck takes no two views of one tensor."""
    return cache and latenta.LatentCache(cache.latent.clone(), cache.rope.clone())


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("step", STEPS)
class TestEveryKindOfStep:
    def test_it_is_one_call_that_passes_opcheck(self, kind, step):
        layer, (hidden, table, cache, batch, keys) = started(kind, step)
        with Recorder() as recorder:
            layer(hidden, table, apart(cache), batch, apart(keys))
        ((op, args),) = recorder.calls
        assert op is torch.ops.latenta.mla_layer.default
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}

    def test_it_compiles_into_one_graph(self, kind, step, kernels):
        layer, inputs = started(kind, step)
        copies = deepcopy(inputs)
        expected = layer(*copies)
        kernels.clear()
        torch.compiler.reset()
        out = torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs)
        assert kernels["mla_preprocess"] == 1
        assert_same_bits([out, inputs[2].latent], [expected, copies[2].latent])

    @pytest.mark.parametrize("options", [{}, {"fp8_bmm": True, "quant": "fp8"}])
    def test_the_python_form_agrees_with_the_native_one(self, kind, step, options):
        layer, inputs = started(kind, step, context_chunk=4, **options)
        with chosen("pytorch"):
            composed = layer(*deepcopy(inputs))
        # A rounding to fp8 may fall the other way.
        torch.testing.assert_close(composed, layer(*inputs), atol=0.05 if options else 2e-5, rtol=0)

    def test_a_bad_position_is_refused_before_any_write(self, kind, step):
        layer, (hidden, table, cache, batch, keys) = started(kind, step)
        before = [x.latent.clone() for x in (cache, keys) if x]
        with pytest.raises(ValueError, match="positions"):
            layer(hidden, table, cache, replace(batch, positions=batch.positions + 4090), keys)
        assert_same_bits([x.latent for x in (cache, keys) if x], before)


def test_one_compiled_layer_takes_caches_of_other_page_sizes():
    random = Random(torch.float32)
    layer, hidden = MLAAttention(random.weights(SHAPE)), random.normal(1, SHAPE.hidden)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for length, page_size in ((32, 4), (72, 8)):
        cache, table = random.paged([length], page_size, SHAPE.latent, SHAPE.rope)
        inputs = hidden, COS_SIN, cache, latenta.Batch.build(table, [7], page_size)
        assert_same_bits([compiled(*inputs)], [layer(*inputs)])


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_stages_alone_pass_opcheck_and_give_the_layers_bits(kind):
    layer, (hidden, table, cache, batch, keys) = started(kind, "mixed")
    weights, own = layer.weights, keys and Keys(apart(keys), batch.block_table, batch.slots)
    step = apart(cache), batch, own
    with Recorder() as recorder:
        queries = stages.prepare(weights, hidden, table, *step)
        stages.rotate_and_cache(weights, Projected(*queries[:2]), table, *step)
        values = stages.attend(weights, queries, *step, Options())
    assert len(recorder.calls) == 3
    expected = layer(hidden, table, cache, batch, keys)
    assert_same_bits([stages.project_out(weights.out, values)], [expected])
    for call in recorder.calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def projections_of(weights, hidden):
    """Returns what an engine's own modules would give."""

    def normed(x, norm):
        return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps) + norm.bias

    inner = normed(latenta.project(hidden, weights.q_down), weights.q_norm)
    q = latenta.project(inner, weights.q_up).unflatten(1, (3, -1)).split([16, 8], 2)
    latent, rope = latenta.project(hidden, weights.kv_down).split([128, 8], 1)
    places = torch.arange(len(hidden), device=hidden.device)
    index_q, _ = weights.indexer.queries(hidden, inner, None, places)
    index_k = weights.indexer.keys(hidden, None, places)
    return Projected(*q, normed(latent, weights.kv_norm), rope, index_q, index_k)


@pytest.mark.parametrize("forced", [None, "pytorch"])
def test_projections_and_then_rotate_and_cache_are_the_prepare_stage(forced):
    layer, (hidden, table, cache, batch, keys) = started("sparse", "mixed")
    weights, batch = layer.weights, replace(batch, query_scale=1 + batch.positions / 50)
    steps = [(apart(cache), batch, Keys(apart(keys), batch.block_table, batch.slots)) for _ in "ab"]
    expected, projected = (
        stages.prepare(weights, hidden, table, *steps[0]),
        projections_of(weights, hidden),
    )
    before = deepcopy(projected)
    with chosen(forced):
        got = stages.rotate_and_cache(weights, projected, table, *steps[1])
    results = [
        (x.q, x.q_rope, x.index_q, own.latent, own.rope, index.cache.latent)
        for x, (own, _, index) in zip((expected, got), steps, strict=True)
    ]
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)
    assert_same_bits(projected[:6], before[:6])


@pytest.mark.parametrize("name", Projected._fields)
def test_rotate_and_cache_names_a_bad_projection_before_any_write(name):
    layer, (hidden, table, cache, batch, keys) = started("sparse", "mixed")
    projected = projections_of(layer.weights, hidden)
    bad = hidden if name == "index_gates" else getattr(projected, name)[1:]
    before = [x.latent.clone() for x in (cache, keys)]
    step = cache, batch, Keys(keys, batch.block_table, batch.slots)
    with pytest.raises(ValueError, match=rf"\b{name} must"):
        stages.rotate_and_cache(layer.weights, projected._replace(**{name: bad}), table, *step)
    assert_same_bits([cache.latent, keys.latent], before)


@pytest.mark.parametrize("option", Options().switches)
def test_each_switch_reaches_the_operator_under_its_own_name(option):
    layer, inputs = started("dense", "decode", quant="int8", **{option: True})
    with Recorder() as recorder:
        layer(*inputs)
    given = unflatten(Flat(*recorder.calls[0][1]))["layer"]["options"]
    assert [name for name in Options().switches if given.get(name)] == [option]


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_integer_products_change_a_step_by_no_more_than_they_say(kind):
    layer, inputs = started(kind, "decode", torch.bfloat16, "int8", lengths=(900, 9))
    exact = layer(*inputs).float()
    rounded = MLAAttention(layer.weights, integer_products=True)(*inputs).float()
    assert 0 < (rounded - exact).abs().max() < 0.05 * exact.abs().max()


def test_integer_products_need_an_int8_cache():
    with pytest.raises(ValueError, match="integer_products needs an int8 cache, got float32"):
        started("dense", "decode", integer_products=True)
