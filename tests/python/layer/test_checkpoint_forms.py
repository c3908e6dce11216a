"""A checkpoint computes what it stands for, also after an update, or is refused by its name."""

import copy
import gc
import io
import weakref

import pytest
import torch

import latenta
from latenta import MLAAttention, MLAWeights, PageAllocator, UnsupportedError
from latenta.models.synthetic import Random
from latenta.weights.quantization import folded_zero_point, quantize
from models import attention_layers, build

pytestmark = pytest.mark.usefixtures("no_grad")

FP8 = torch.float8_e4m3fn
MODEL = build("deepseek_v3", hidden_size=144, kv_lora_rank=136)
CONFIG, PLAIN = MODEL.config.to_dict(), attention_layers(MODEL)[0].state_dict()


def output(layer):
    """Of a prompt, which expands its keys, and of a decode step, which absorbs its query."""
    layer = layer if isinstance(layer, MLAAttention) else MLAAttention(layer)
    weights, pages = layer.weights, PageAllocator(1, 64)
    hidden = Random(torch.float32).normal(41, weights.hidden_dim).to(weights.dtype)
    cache, table = layer.allocate_caches(1, 64)[0], latenta.rope_table(64, 8)
    return torch.cat([layer(x, table, cache, pages.extend({0: len(x)})) for x in hidden.split(40)])


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def load(tensors, **changes):
    return MLAWeights.from_tensors(tensors, CONFIG | changes)


def quantised(dtype, axes, beside):
    """A checkpoint whose `beside(scale)` are the other tensors of a projection, and its values."""
    tensors, values = dict(PLAIN), dict(PLAIN)
    for name, weight in PLAIN.items():
        if weight.dim() == 2:
            tensors[name], scale = quantize(weight, dtype, axes)
            scale = scale.bfloat16().float()
            values[name] = tensors[name].float() * scale
            tensors |= {name.replace("weight", x): y for x, y in beside(scale).items()}
    return tensors, values


FP8_STYLES = {
    "[N, 1]": ((1,), lambda scale: {"weight_scale": scale}),
    "[N]": ((1,), lambda scale: {"weight_scale": scale[:, 0].bfloat16(), "input_scale": scale[0]}),
    "[1, 1]": ((0, 1), lambda scale: {"weight_scale_inv": scale}),
    "zero point": (
        (0, 1),
        lambda scale: {"weight_scale": scale[0], "weight_zero_point": (scale * 0).to(FP8)},
    ),
}


@pytest.mark.parametrize("style", FP8_STYLES)
def test_fp8_with_a_scale_for_each_output_or_for_all(backend, style):
    tensors, values = quantised(FP8, *FP8_STYLES[style])
    weights = load(tensors)
    assert weights.q_up.weight.data_ptr() == tensors["q_b_proj.weight"].data_ptr()
    torch.testing.assert_close(output(weights), output(load(values)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "names",
    [
        ["k_scale", "v_scale", "q_scale", "prob_scale"],
        ["k_proj.k_scale", "v_proj.v_scale", "k_proj.k_zero_point"],
        ["kv_scale"],
        [f"fa_{x}.{field}" for x in "qkv" for field in ("scale", "offset")],
    ],
)
def test_scales_for_a_cache_change_nothing(names):
    tensors = PLAIN | {name: torch.tensor(3.0) for name in names}
    assert torch.equal(output(load(tensors)), output(load(PLAIN)))


def test_a_float_bias_beside_the_quant_bias_that_holds_it_counts_once():
    codes, scale = quantize(PLAIN["o_proj.weight"], torch.int8, (1,))
    step, bias = torch.tensor([0.03]), Random(torch.float32).normal(144)
    folded = {
        "o_proj.weight": codes,
        "o_proj.deq_scale": scale[:, 0] * step,
        "o_proj.input_scale": step,
        "o_proj.input_offset": torch.zeros(1),
        "o_proj.quant_bias": (bias / (scale[:, 0] * step)).round().int(),
    }
    out = output(load(PLAIN | folded | {"o_proj.bias": bias}))
    torch.testing.assert_close(out, output(load(PLAIN)) + bias, atol=0.2, rtol=0)


W8A8 = quantised(torch.int8, (1,), lambda scale: {"weight_scale": scale})[0]
INT8 = {"type": "int", "num_bits": 8}


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": {"config_groups": {"a": {"weights": INT8, "input_activations": x}}}}
        for x in (None, {})
    ]
    + [{"quantization_config": {"input_activations": None}}, {"quantize": "w8a16"}],
)
def test_w8a16_is_refused_only_where_attention_has_int8_weights(changes):
    with pytest.raises(UnsupportedError, match="W8A16"):
        load(W8A8, **changes)
    assert not load(PLAIN, **changes).is_quantized
    w8a8 = {"config_groups": {"a": {"weights": INT8, "input_activations": INT8}}}
    assert load(W8A8, quantization_config=w8a8).is_quantized


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (["qweight", "qzeros", "scales"], "AWQ or GPTQ"),
        (["weight_packed", "weight_scale"], "compressed-tensors"),
        (["weight", "SCB"], "bitsandbytes"),
    ],
)
def test_another_quantisers_form_is_named(fields, pattern):
    names = [name.removesuffix("weight") for name, x in PLAIN.items() if x.dim() == 2]
    tensors = {
        name + field: torch.zeros(2, 2, dtype=torch.int8) for name in names for field in fields
    }
    with pytest.raises(UnsupportedError, match=pattern):
        load(tensors)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.uint8])
def test_another_8_bit_dtype_is_named(dtype):
    changed = {
        "o_proj.weight": PLAIN["o_proj.weight"].to(dtype),
        "o_proj.weight_scale": torch.ones(1),
    }
    with pytest.raises(UnsupportedError, match=str(dtype)):
        load(PLAIN | changed)


@pytest.fixture(params=["in place", "through .data", "an inference tensor"])
def double(request):
    """Doubles a tensor that was made during the test."""
    with torch.inference_mode(request.param == "an inference tensor"):
        yield lambda x: (x.data if request.param == "through .data" else x).mul_(2)


def test_fp8_heads_follow_their_weight(double):
    tensors = {name: x.clone() for name, x in PLAIN.items()}
    layer = MLAAttention(load(tensors), fp8_bmm=True)
    before = output(layer)
    double(tensors["kv_b_proj.weight"])
    assert torch.equal(output(layer), output(MLAAttention(load(tensors), fp8_bmm=True)))
    assert not torch.allclose(output(layer)[-1], before[-1])


def static_int8(scale):
    inputs = {"input_scale": torch.tensor([0.1]).half(), "input_zero_point": torch.tensor([60])}
    return {"weight_scale": scale} | inputs


@pytest.mark.parametrize(
    ("dtype", "axes", "beside", "changed"),
    [
        (FP8, (0, 1), lambda scale: {"weight_scale_inv": scale.bfloat16()}, "weight_scale_inv"),
        (FP8, (1,), lambda scale: {"weight_scale": scale.half()}, "weight_scale"),
        (torch.int8, (1,), static_int8, "weight_scale"),
        (torch.int8, (1,), static_int8, "input_scale"),
        (torch.int8, (1,), static_int8, "input_zero_point"),
    ],
)
def test_converted_and_folded_scales_follow_their_tensors(double, dtype, axes, beside, changed):
    tensors = quantised(dtype, axes, beside)[0]
    weights = load(tensors)
    before = output(weights)
    for name in tensors:
        if name.endswith(changed):
            double(tensors[name])
    assert torch.equal(output(weights), output(load(tensors)))
    assert not torch.equal(output(weights), before)
    assert torch.equal(output(saved_and_loaded(weights)), output(weights))
    if dtype == torch.int8:
        zero = tensors["o_proj.input_zero_point"]
        assert torch.equal(weights.out.int_bias, folded_zero_point(weights.out.weight, zero))


def holder(layer_first, **options):
    attention = attention_layers(build("deepseek_v3"))[0]
    parts = {"stock": attention, "ours": MLAAttention(MLAWeights.from_module(attention), **options)}
    return torch.nn.ModuleDict(reversed(parts.items()) if layer_first else parts)


@pytest.mark.parametrize("layer_first", [False, True])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fp8_bmm", [False, True])
@pytest.mark.parametrize("duplicate", [False, True])
def test_a_layer_follows_its_module(layer_first, assign, fp8_bmm, duplicate):
    both = holder(layer_first, fp8_bmm=fp8_bmm).to(torch.bfloat16)
    both = copy.deepcopy(both) if duplicate else both
    output(both["ours"])
    other = attention_layers(build("deepseek_v3", torch.bfloat16, seed=1))[0]
    both.load_state_dict(
        {f"stock.{name}": x for name, x in other.state_dict().items()}, assign=assign
    )
    expected = MLAAttention(MLAWeights.from_module(other), fp8_bmm=fp8_bmm)
    assert torch.equal(output(both["ours"]), output(expected))
    assert both["ours"].weights.out.weight.data_ptr() == both["stock"].o_proj.weight.data_ptr()


def test_a_layer_converted_alone_follows_its_module_and_outlives_it():
    both = holder(False)
    layer, module = both["ours"].half(), weakref.ref(both["stock"])
    before = output(layer)
    both["stock"].o_proj.weight.data.mul_(2)
    torch.testing.assert_close(output(layer), 2 * before)
    assert torch.equal(output(saved_and_loaded(layer)), output(layer))
    del both
    gc.collect()
    assert module() is None
    torch.testing.assert_close(output(layer), 2 * before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_layer_runs_under_autocast(dtype):
    layer = MLAAttention(MLAWeights.from_module(attention_layers(build("deepseek_v32"))[0]))
    hidden, table = Random(dtype).normal(30, 64), latenta.rope_table(30, 8)

    def run(x):
        cache, keys = layer.allocate_caches(1, 30)
        return layer(x, table, cache, PageAllocator(1, 30).extend({0: 30}), keys)

    with torch.autocast("cpu", dtype):
        out = run(hidden)
    assert torch.equal(out, run(hidden.float()).to(dtype))
    with pytest.raises(TypeError, match="hidden"):
        run(hidden)
