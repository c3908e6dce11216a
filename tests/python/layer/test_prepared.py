import io
import weakref
from copy import deepcopy

import pytest
import torch

import latenta
from latenta import MLAAttention, MLAWeights, PageAllocator
from latenta.integrations.transformers.copies import PREPARED
from latenta.models.synthetic import LayerShape, Random
from models import assert_logits_close, attention_layers, build, tokens
from support import assert_accurate, assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")

# Its matrices fill more than a huge page.
SHAPE = LayerShape(hidden=1024, query_rank=200, heads=3, latent=128, rope=8, nope=128, value=128)
MATRICES = ("q_down", "q_up", "kv_down", "kv_up", "out")


def output(layer):
    weights = layer.weights
    hidden = Random(weights.dtype, 1).normal(5, weights.hidden_dim)
    table, (cache, _) = latenta.rope_table(8, weights.rope_dim), layer.allocate_caches(1, 8)
    return layer(hidden, table, cache, PageAllocator(1, 8).extend({0: 5}))


def assert_follows(layer, weights):
    assert_same_bits([output(layer)], [output(MLAAttention(weights, prepare=True))])
    assert_accurate(output(layer), output(MLAAttention(weights)).double())


@pytest.mark.parametrize("form", [None, "fp8", "int8"])
def test_it_runs_on_copies_whose_size_it_states(form):
    weights = Random().weights(SHAPE, bias=True)
    weights = weights.quantize(form) if form else weights
    layer = MLAAttention(weights, prepare=True)
    assert_follows(layer, weights)
    assert layer.weights is weights
    assert layer.prepared.nbytes == sum(getattr(weights, x).weight.nbytes for x in MATRICES)
    assert f"prepared={layer.prepared.nbytes / 2**20:.1f} MiB" in repr(layer)
    layer.prepared.current().out.weight.view(torch.uint8).zero_()
    assert (output(layer) == weights.out.bias).all()


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("write", [lambda x: x[1, 1].fill_(3), lambda x: x.data.neg_()])
def test_it_follows_a_changed_weight(name, write):
    weights = Random().weights(SHAPE)
    layer = MLAAttention(weights, prepare=True)
    before = output(layer)
    write(getattr(weights, name).weight)
    assert not torch.equal(output(layer), before)
    assert_follows(layer, weights)


def test_it_follows_its_module_and_other_weights():
    attention, other = (attention_layers(build("youtu", seed=i))[0] for i in range(2))
    layer = MLAAttention(MLAWeights.from_module(attention), prepare=True)
    attention.load_state_dict(other.state_dict(), assign=True)
    assert_follows(layer, MLAWeights.from_module(other))
    layer.weights = Random().weights(SHAPE)
    assert_follows(layer, layer.weights)


@pytest.mark.parametrize("released", [False, True])
def test_it_is_copied_saved_and_converted(released):
    weights = Random().weights(SHAPE).quantize("int8")
    layer, file = MLAAttention(weights, prepare=True), io.BytesIO()
    if released:
        layer.release_weights()
    torch.save(layer, file)
    for each in (deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (each.prepared.original is None) == released
        assert_follows(each, weights)
    assert_follows(layer.float(), weights.map(torch.Tensor.float))
    assert (layer.prepared.original is None) == released


def test_the_original_can_be_let_go():
    layer = MLAAttention(Random().weights(SHAPE), prepare=True)
    before, original = output(layer), weakref.ref(layer.weights.q_up.weight)
    layer.release_weights()
    assert original() is None
    assert_same_bits([output(layer)], [before])
    with pytest.raises(ValueError, match="needs a layer with prepare=True"):
        MLAAttention(layer.weights).release_weights()


@pytest.mark.parametrize("variant", ["deepseek_v3 yarn bias", "glm_moe_dsa"])
def test_an_enabled_model_prepares_follows_and_lets_go(variant, kernels):
    model, other, ids = build(variant), build(variant, seed=1), tokens(2, 30)
    expected = model(ids).logits
    assert_logits_close(latenta.enable(model, prepare=True)(ids).logits, expected)
    assert all(PREPARED[layer].nbytes > 0 for layer in attention_layers(model))
    model.load_state_dict(other.state_dict())
    assert_logits_close(model(ids).logits, other(ids).logits)
    assert kernels["mla_preprocess"] == 2 * len(attention_layers(model))
    assert not any(layer in PREPARED for layer in attention_layers(latenta.disable(model)))
