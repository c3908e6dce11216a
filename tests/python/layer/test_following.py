"""Both layers read their module, and their weights' sources, at each call."""

import io
from copy import deepcopy

import pytest
import torch

import latenta
from latenta import CompressedAttention, CompressedWeights, MLAAttention, MLAWeights
from latenta.context_parallel.grid import _part
from latenta.models.synthetic import Random
from latenta.weights.quantization import quantize
from models import attention_layers, build, build_v4

pytestmark = pytest.mark.usefixtures("no_grad")

TABLE = latenta.rope_table(32, 8)


def module_of(kind, seed=0, dtype=torch.float32):
    if kind == "MLA":
        return attention_layers(build("hy_v4", dtype, seed))[0]
    model = build_v4(["compressed_sparse"], dtype)
    Random(dtype, seed).fill(model)
    return model.model.layers[0].self_attn


def layer_of(module, **options):
    if hasattr(module, "kv_b_proj"):
        return MLAAttention(MLAWeights.from_module(module), **options)
    return CompressedAttention(CompressedWeights.from_module(module), **options)


def output(layer, run=None):
    weights = layer.weights
    hidden = Random(weights.dtype, 1).normal(20, weights.hidden_dim)
    if isinstance(layer, MLAAttention):
        cache, keys = layer.allocate_caches(1, 32)
        step = cache, latenta.PageAllocator(1, 32).extend({0: 20}), keys
    else:
        allocator = latenta.CompressedAllocator(1, window=6, step_tokens=20)
        step = layer.allocate_caches(allocator), allocator.extend({0: 20})
    return (layer if run is None else run)(hidden, TABLE, *step)


def assigned(module):
    kind = "MLA" if hasattr(module, "kv_b_proj") else "V4"
    other = module_of(kind, 1, module.q_a_proj.weight.dtype)
    module.load_state_dict(other.state_dict(), assign=True)


def converted_and_loaded(module):
    dtype, values = module.q_a_proj.weight.dtype, deepcopy(module.state_dict())
    module.double().to(dtype).load_state_dict({name: -x for name, x in values.items()})


def rescaled(module):
    module.scaling *= 2


def one_sink(module):
    next(x for name, x in module.named_parameters() if "sink" in name).data[1] += 5


@pytest.mark.parametrize("kind", ["MLA", "V4"])
@pytest.mark.parametrize("how", ["as it is", "prepared", "converted"])
def test_a_layer_follows_its_module(kind, how, kernels):
    def made():
        layer = layer_of(module, prepare=how == "prepared")
        return layer.half() if how == "converted" else layer

    module = module_of(kind, dtype=torch.bfloat16).bfloat16()
    layer = made()
    for change in (assigned, converted_and_loaded, rescaled, one_sink):
        before = output(layer)
        change(module)
        saved = io.BytesIO()
        torch.save(layer, saved)
        expected = output(made())
        assert torch.equal(output(layer), expected), change.__name__
        assert not torch.equal(expected, before)
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        assert torch.equal(output(loaded), expected)
    assert kernels["sparse_mla"]


@pytest.mark.parametrize("kind", ["MLA", "V4"])
def test_a_layer_keeps_no_copy_of_a_module_that_was_converted_without_it(kind):
    module = module_of(kind)
    layer = layer_of(module)
    module.bfloat16()
    before = output(layer)
    module.q_b_proj.weight.data[3, 5] += 4
    assert torch.equal(output(layer), output(layer_of(module).float()))
    assert not torch.equal(output(layer), before)


@pytest.mark.parametrize("kind", ["MLA", "V4"])
def test_a_compiled_layer_follows_its_module(kind):
    torch.compiler.reset()
    module = module_of(kind, dtype=torch.bfloat16).bfloat16()
    layer = layer_of(module)
    graph = torch.compile(layer, fullgraph=True, backend="aot_eager")
    output(layer, graph)
    for change in (assigned, one_sink):
        change(module)
        assert torch.equal(output(layer, graph), output(layer_of(module))), change.__name__


@pytest.mark.parametrize("kind", ["MLA", "V4"])
def test_a_hook_that_is_added_later_is_refused(kind):
    module = module_of(kind)
    layer = layer_of(module)
    module.q_b_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(latenta.UnsupportedError, match="q_b_proj has a hook"):
        output(layer)


@pytest.mark.parametrize("kind", ["MLA", "V4"])
def test_a_module_that_is_unchanged_is_not_assembled_again(kind):
    module = module_of(kind, dtype=torch.bfloat16).bfloat16()
    layer = layer_of(module)
    weights, before = layer.weights, output(layer)
    one_sink(module)
    assert not torch.equal(output(layer), before)
    assert layer.weights is weights
    module.q_b_proj.weight.data = -module.q_b_proj.weight
    assert torch.equal(output(layer), output(layer_of(module)))


@pytest.mark.parametrize("kind", ["MLA", "V4"])
def test_a_released_layer_no_longer_follows(kind):
    module = module_of(kind)
    layer = layer_of(module, prepare=True)
    before = output(layer)
    layer.release_weights()
    module.q_b_proj.weight.neg_()
    assert torch.equal(output(layer), before)


def static_int8():
    """Its scales are converted as they are read, and its zero point is folded into a bias."""
    attention, tensors = attention_layers(build("youtu", hidden_size=200))[0], {}
    for name, tensor in attention.state_dict().items():
        tensors[name], start = tensor, name.removesuffix("weight")
        if tensor.dim() == 2:
            tensors[name], scale = quantize(tensor, torch.int8, (1,))
            tensors[f"{start}weight_scale"] = scale.half()
            tensors[f"{start}input_scale"] = torch.tensor([0.05])
            tensors[f"{start}input_zero_point"] = torch.tensor([9])
    return tensors, lambda: MLAAttention(MLAWeights.from_tensors(tensors, attention.config))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_value_of_a_converted_scale_or_a_folded_weight_is_followed(compiled):
    torch.compiler.reset()
    tensors, made = static_int8()
    layer = made()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    output(layer, run)
    for row in (1, 2, 101, 198):
        tensors["o_proj.weight_scale"].data[row] *= 2
        tensors["o_proj.weight"].data[row - 1, 7] ^= 64
        assert torch.equal(output(layer, run), output(made()))
    assert torch.equal(output(MLAAttention(layer.weights.map(torch.clone))), output(made()))


def test_a_write_to_a_converted_scale_itself_is_kept():
    layer = static_int8()[1]()
    before = output(layer)
    layer.weights.out.scale.mul_(2)
    assert torch.equal(output(layer), 2 * before)


def test_a_share_of_the_heads_follows_its_scales_and_folded_weights():
    tensors, made = static_int8()
    share = _part("q_up", made().weights.q_up, 0, 1, 2)
    tensors["q_b_proj.weight_scale"].data[-1] *= 2
    tensors["q_b_proj.weight"].data[-2, 7] ^= 64
    x = Random(torch.float32).normal(3, share.weight.shape[1])
    expected = latenta.project(x, made().weights.q_up).chunk(2, 1)[1]
    assert torch.equal(latenta.project(x, share), expected)
