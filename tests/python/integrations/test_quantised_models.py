"""Enabled models with fp8 attention weights, and with quantised caches."""

import io
from copy import deepcopy

import pytest
import torch
from transformers import StaticCache
from transformers.integrations.finegrained_fp8 import FP8Linear

import latenta
from latenta import Projection, UnsupportedError
from latenta.integrations.transformers.copies import PREPARED
from latenta.weights.quantization import dequantize, to_fp8, to_int8
from models import assert_logits_close, attention_layers, build, cache_of, padded, tokens

pytestmark = pytest.mark.usefixtures("no_grad")

GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


def with_fp8_attention(stock):
    """A copy with FP8Linear projections; `stock` gets their dequantised values."""
    ours = deepcopy(stock)
    for plain, layer in zip(attention_layers(stock), attention_layers(ours), strict=True):
        for name, linear in plain.named_children():
            if isinstance(linear, torch.nn.Linear):
                fp8 = to_fp8(Projection(linear.weight))
                linear.weight.copy_(dequantize(fp8, torch.float32))
                module = FP8Linear(linear.in_features, linear.out_features, block_size=(128, 128))
                module.weight = torch.nn.Parameter(fp8.weight, requires_grad=False)
                module.weight_scale_inv, module.bias = torch.nn.Parameter(fp8.scale), linear.bias
                setattr(layer, name, module)
    return ours


def test_fp8_weights_give_the_logits_of_their_values(backend, kernels):
    stock = build("deepseek_v3 yarn bias", hidden_size=144, kv_lora_rank=136)
    ours = latenta.enable(with_fp8_attention(stock))
    batch = padded([40, 40])
    assert_logits_close(ours(**batch).logits, stock(**batch).logits)
    assert torch.equal(ours.generate(**batch, **GREEDY), stock.generate(**batch, **GREEDY))
    assert kernels["mla_decode"] >= 10
    layer = attention_layers(ours)[0]
    assert (
        latenta.MLAWeights.from_module(layer).kv_up.weight.data_ptr()
        == layer.kv_b_proj.weight.data_ptr()
    )
    assert layer.kv_b_proj.weight.dtype == torch.float8_e4m3fn


def test_fp8_blocks_of_another_size_are_refused():
    model = with_fp8_attention(build("deepseek_v3"))
    attention_layers(model)[1].o_proj.block_size = (64, 64)
    with pytest.raises(UnsupportedError, match=r"fp8 blocks of \[64, 64\]"):
        latenta.enable(model)


@pytest.fixture
def stock():
    return build("deepseek_v3", first_k_dense_replace=2)


def rounding(model, quant):
    """The stock model, with each latent rounded as a cache would round it."""

    def rounded(module, inputs, latent):
        rows, slots = latent.flatten(0, -2), torch.arange(latent[..., 0].numel())
        options = {"latent_dim": rows.shape[1], "rope_dim": 0, "dtype": rows.dtype}
        cache = latenta.LatentCache.allocate(1, len(rows), quant=quant, **options)
        latenta.reference.write_cache(rows, rows[:, :0], cache, slots)
        return latenta.reference.read_cache(cache, slots).latent.to(rows.dtype).view_as(latent)

    model = deepcopy(model)
    for layer in attention_layers(model):
        layer.kv_a_layernorm.register_forward_hook(rounded)
    return model


@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_a_quantised_cache_rounds_the_latent_and_nothing_else(stock, quant):
    ours, expected = latenta.enable(deepcopy(stock), cache_quant=quant), rounding(stock, quant)
    batch = padded([30, 7])
    real = batch["attention_mask"].bool()
    logits = expected(**batch).logits[real]
    assert (logits - stock(**batch).logits[real]).abs().max() > 0.01
    for use_cache in (False, True):
        result = ours(**batch, use_cache=use_cache)
        assert_logits_close(result.logits[real], logits)
    assert {(x.keys.dtype, x.values.numel()) for x in cache_of(result).layers} == {(torch.uint8, 0)}
    for options in ({}, {"num_beams": 3}):
        assert torch.equal(*(x.generate(**batch, **GREEDY, **options) for x in (ours, expected)))


def test_a_quantised_cache_can_be_cropped_copied_saved_and_left_to_the_stock_model(stock):
    ours, ids = latenta.enable(deepcopy(stock), cache_quant="fp8"), tokens(2, 12)
    expected = rounding(stock, "fp8")
    logits = expected(ids).logits[:, 9:]
    cache, file = cache_of(ours(ids, use_cache=True)), io.BytesIO()
    cache.crop(-3)
    torch.save(cache, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    unquantising = latenta.enable(deepcopy(stock))
    for model, past, dtype in [
        (ours, loaded, torch.uint8),
        (unquantising, deepcopy(cache), torch.uint8),
        (expected, deepcopy(cache), torch.float32),
        (ours, cache, torch.uint8),
        (ours, cache_of(expected(ids[:, :9], use_cache=True)), torch.uint8),
    ]:
        assert_logits_close(model(ids[:, 9:], past_key_values=past).logits, logits)
        assert (past.layers[0].keys.dtype, past.get_seq_length()) == (dtype, 12)


def test_an_unknown_cache_quant_is_refused(stock):
    with pytest.raises(ValueError, match="cache_quant must be 'fp8' or 'int8', got 'int4'"):
        latenta.enable(stock, cache_quant="int4")


@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_a_static_cache_takes_cache_quant(stock, quant):
    ours, expected = latenta.enable(deepcopy(stock), cache_quant=quant), rounding(stock, quant)
    ids, cache = tokens(2, 12), StaticCache(stock.config, max_cache_len=16)
    logits = expected(ids).logits
    effect = (stock(ids).logits - logits).abs().mean()

    def assert_rounded(got, part):
        """Sums in another order may tip a value over to the next code."""
        assert (got.logits - logits[:, part]).abs().mean() < effect / 5

    for model, part, dtype in [
        (expected, slice(0, 4), torch.float32),
        (ours, slice(4, 9), torch.uint8),
        (ours, slice(9, 10), torch.uint8),
        (expected, slice(10, 12), torch.float32),
    ]:
        assert_rounded(model(ids[:, part], past_key_values=cache), part)
        assert (cache.layers[0].keys.dtype, cache.get_seq_length()) == (dtype, part.stop)
    cache.reset()
    assert_rounded(ours(ids, past_key_values=cache), slice(None))
    for beams in (1, 3):
        options = {**padded([30, 7]), **GREEDY, "num_beams": beams}
        static = ours.generate(**options, cache_implementation="static")
        assert torch.equal(static, expected.generate(**options))


def in_8_bits(model, quant):
    """The stock model, with the projections of its attention computed by the reference."""
    model, convert = deepcopy(model), {"fp8": to_fp8, "int8": to_int8}[quant]
    for layer in attention_layers(model):
        for name, linear in layer.named_children():
            if not isinstance(linear, torch.nn.Linear):
                continue
            part = convert(Projection(linear.weight, linear.bias))
            if name == "kv_b_proj":  # Its input is never quantised.
                part = Projection(dequantize(part, torch.float32))
            linear.forward = lambda x, part=part: (
                latenta.reference.project(x.flatten(0, -2), part).float().view(*x.shape[:-1], -1)
            )
    return model


@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_weight_quant_runs_on_8_bits_and_leaves_the_model_as_it_is(quant, kernels):
    stock = build("deepseek_v3 yarn bias", first_k_dense_replace=2, hidden_size=128)
    ours, ids = latenta.enable(deepcopy(stock), weight_quant=quant), tokens(2, 12)
    expected, unrounded = in_8_bits(stock, quant)(ids).logits, stock(ids).logits

    def assert_rounded(logits, part=slice(None)):
        """Sums in another order may tip an int8 input over to the next code."""
        assert (logits - expected[:, part]).abs().mean() < (unrounded - expected).abs().mean() / 5

    first = ours(ids[:, :11], use_cache=True)
    assert_rounded(first.logits, slice(11))
    assert_rounded(ours(ids[:, 11:], past_key_values=cache_of(first)).logits, slice(11, 12))
    assert_rounded(ours(ids, position_ids=torch.arange(12)[None], use_cache=False).logits)
    assert_rounded(torch.compile(ours, backend="eager")(ids, use_cache=False).logits)
    assert kernels["mla_preprocess"] >= 8
    weights = PREPARED[attention_layers(ours)[0]].current()
    assert {x.weight.itemsize for x in (weights.q_up, weights.kv_up, weights.out)} == {1}
    assert torch.equal(latenta.disable(ours)(ids).logits, unrounded)


def test_weight_quant_follows_new_weights(stock):
    other, ids = build("deepseek_v3", first_k_dense_replace=2, seed=1), tokens(1, 9)
    latenta.enable(stock, weight_quant="fp8")(ids)
    stock.load_state_dict(other.state_dict())
    assert_logits_close(stock(ids).logits, in_8_bits(other, "fp8")(ids).logits)


@pytest.mark.parametrize("powers_of_two", [False, True])
def test_weights_that_were_fp8_get_their_codes_back(powers_of_two):
    """As when transformers has dequantised a checkpoint for want of a GPU."""
    # It is seeded: a block whose largest code is 224 has the same values at half the scale.
    blocks = torch.randn(2, 128, 3, 128, generator=torch.Generator().manual_seed(0))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    scale = scale.log2().ceil().exp2() if powers_of_two else scale
    codes = (blocks / scale).to(torch.float8_e4m3fn)
    again = to_fp8(Projection((codes.float() * scale).bfloat16().view(256, 384)))
    assert torch.equal(again.weight.view(torch.uint8), codes.view(256, 384).view(torch.uint8))
    assert (again.scale / scale[:, 0, :, 0] - 1).abs().max() <= (0 if powers_of_two else 2**-8)


def test_weight_quant_is_refused_where_it_would_be_ignored(stock):
    with pytest.raises(ValueError, match="weight_quant must be 'fp8' or 'int8', got 'int4'"):
        latenta.enable(stock, weight_quant="int4")
    latenta.enable(stock, weight_quant="int8")
    attention_layers(stock)[1].o_proj.register_forward_hook(lambda *_: None)
    for call in (lambda: stock(tokens(1, 3)), lambda: latenta.enable(stock, weight_quant="fp8")):
        with pytest.raises(
            UnsupportedError, match="weight_quant is not supported, as o_proj has a"
        ):
            call()
