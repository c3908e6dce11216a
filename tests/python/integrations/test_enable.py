"""What `enable` changes, and what it refuses."""

import copy
import io

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.cache_utils import Cache, DynamicSlidingWindowLayer

import latenta
from latenta import UnsupportedError
from latenta.backends.native import NATIVE
from latenta.bench.measure import peak_memory
from models import COMMON, V3, assert_logits_close, attention_layers, build, cache_of, tokens


def patches(model):
    return [
        (name, "forward" in vars(m), len(m._forward_pre_hooks)) for name, m in model.named_modules()
    ]


def test_disable_undoes_enable_however_often_it_ran(kernels):
    model, ids = build("deepseek_v3"), tokens(1, 9)
    before, expected = patches(model), model(ids).logits
    assert latenta.enable(latenta.enable(model)) is model
    assert patches(model) != before
    assert latenta.disable(latenta.disable(model)) is model
    assert patches(model) == before
    assert torch.equal(model(ids).logits, expected)
    assert not kernels


def test_the_checkpoint_is_the_same_and_no_weight_is_copied(tmp_path):
    model = build("deepseek_v3 yarn bias")
    model.save_pretrained(tmp_path / "stock")
    assert peak_memory(lambda: latenta.enable(model)) == 0
    model.generate(tokens(1, 5), max_new_tokens=2)
    model.save_pretrained(tmp_path / "enabled")
    stock, enabled = (
        {x.name: x.read_bytes() for x in (tmp_path / d).iterdir()} for d in ("stock", "enabled")
    )
    assert "model.safetensors" in stock
    assert stock == enabled


def test_other_models_are_untouched_even_with_one_config(kernels):
    first = build("youtu")
    second = type(first)(first.config).eval()
    latenta.enable(first)
    second(tokens(1, 5))
    assert not kernels


def test_a_copy_of_an_enabled_model_uses_its_own_weights(kernels):
    model, ids = latenta.enable(build("youtu")), tokens(1, 9)
    other = build("youtu", seed=1)
    file = io.BytesIO()
    torch.save(model, file)
    for duplicate in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        duplicate.load_state_dict(other.state_dict(), assign=True)
        assert_logits_close(duplicate(ids).logits, other(ids).logits)
        assert patches(latenta.disable(duplicate)) == patches(other)
    assert kernels["mla_preprocess"] == 4


def test_an_enabled_model_may_be_converted_and_compiled(kernels):
    model, ids = latenta.enable(build("youtu", torch.bfloat16)).float(), tokens(1, 9)
    with torch.inference_mode():
        ours = torch.compile(model, backend="eager")(ids).logits
    assert kernels["mla_preprocess"] == 2
    assert_logits_close(ours, latenta.disable(model)(ids).logits)


@pytest.mark.parametrize("trained", ["embed_tokens", "kv_b_proj"])
def test_a_backward_pass_is_a_clear_error(trained):
    model, ids = latenta.enable(build("youtu")), tokens(1, 9)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name or "lm_head" in name)
    loss = model(ids, labels=ids).loss
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()


def wrap(layer):
    inner = layer.forward
    layer.forward = lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize(
    ("pattern", "spoil"),
    [
        ("float64", torch.nn.Module.double),
        ("is on meta", lambda layer: layer.to("meta")),
        ("replaced its forward", wrap),
        ("is_causal", lambda layer: setattr(layer, "is_causal", False)),
        ("is_causal", lambda layer: setattr(layer.config, "is_causal", False)),
    ],
)
def test_one_unsupported_layer_leaves_the_model_as_it_was(pattern, spoil):
    model = build("youtu")
    spoil(attention_layers(model)[-1])
    before = patches(model)
    with pytest.raises(UnsupportedError, match=pattern):
        latenta.enable(model)
    assert patches(model) == before


def test_an_amd_gpu_is_taken(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.nn.Parameter, "device", torch.device("cuda"), raising=False)
    layer = attention_layers(build("youtu"))[0]
    monkeypatch.setattr(
        "latenta.integrations.transformers.forward.check_supported", lambda *_: None
    )
    assert "forward" in vars(latenta.enable(layer))


def test_another_architecture_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_neox", **COMMON | V3))
    pattern = "has no MLA attention"
    before = patches(model)
    with pytest.raises(UnsupportedError, match=pattern):
        latenta.enable(model)
    assert patches(model) == before


CAUSAL = torch.ones(1, 1, 4, 7).tril(3).bool()


@pytest.mark.parametrize(
    ("error", "pattern", "options"),
    [
        (UnsupportedError, "output_attentions", {"output_attentions": True}),
        (UnsupportedError, "is_causal=False", {"is_causal": False}),
        (UnsupportedError, "4-D attention_mask", {"attention_mask": torch.ones_like(CAUSAL)}),
        (UnsupportedError, "4-D attention_mask", {"attention_mask": CAUSAL.triu(1)}),
        (
            UnsupportedError,
            "4-D attention_mask",
            {"attention_mask": CAUSAL.float().log() - torch.arange(7)},
        ),
        (
            ValueError,
            "attention_mask must cover the 3 cached and 4 new",
            {"attention_mask": torch.ones(1, 4)},
        ),
        (ValueError, "the cache's keys must be", {"input_ids": tokens(2, 4)}),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(error, pattern, options):
    model = latenta.enable(build("youtu"))
    cache = cache_of(model(tokens(1, 3), use_cache=True))
    before = [layer.keys.clone() for layer in cache.layers]
    with pytest.raises(error, match=pattern):
        model(**{"input_ids": tokens(1, 4), "past_key_values": cache} | options)
    assert all(
        torch.equal(layer.keys, keys) for layer, keys in zip(cache.layers, before, strict=True)
    )


def test_caches_that_cannot_be_used_in_place_are_refused():
    class Counting(DynamicCache):
        def update(self, *args, **kwargs):
            return super().update(*args, **kwargs)

    model = latenta.enable(build("youtu"))
    sliding = Cache(layers=[DynamicSlidingWindowLayer(sliding_window=4) for _ in range(2)])
    for cache, pattern in (
        (sliding, "DynamicSlidingWindowLayer is not"),
        (Counting(), "Counting is not"),
    ):
        with pytest.raises(UnsupportedError, match=pattern):
            model(tokens(1, 6), past_key_values=cache)
    with pytest.raises(ValueError, match="StaticCache must have room for 6 tokens, got 5"):
        model(tokens(1, 6), past_key_values=StaticCache(model.config, 5))


def test_dropout_is_refused_only_in_training():
    model = latenta.enable(build("youtu", attention_dropout=0.1))
    model(tokens(1, 3))
    with pytest.raises(UnsupportedError, match="dropout"):
        model.train()(tokens(1, 3))


@pytest.mark.parametrize("option", ["round_probabilities", "batch_invariant", "integer_products"])
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_each_switch_reaches_every_layer(option, compiled, monkeypatch):
    native, seen = NATIVE["mla_layer"], []

    def noted(resources, call):
        seen.append(call["layer"]["options"][option])
        native(resources, call)

    monkeypatch.setitem(NATIVE, "mla_layer", noted)
    model = latenta.enable(build("youtu"), cache_quant="int8", **{option: True})
    torch.compiler.reset()
    model = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    model(tokens(1, 3), use_cache=False)
    assert seen == [True, True]


def test_integer_products_need_an_int8_cache():
    with pytest.raises(ValueError, match="integer_products needs cache_quant='int8', got 'fp8'"):
        latenta.enable(build("youtu"), cache_quant="fp8", integer_products=True)
