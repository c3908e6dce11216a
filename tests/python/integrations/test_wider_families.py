"""The MLA families whose layers have more than DeepSeek-V3.2's, against their transformers code."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from transformers import DynamicCache

import latenta
from latenta import MLAAttention, MLAWeights, PageAllocator, UnsupportedError
from models import (
    WIDER_VARIANTS,
    assert_logits_close,
    attention_layers,
    build,
    cache_of,
    is_older_than,
    padded,
    tokens,
)
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")

GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
built = cache(build)


@pytest.fixture(params=WIDER_VARIANTS)
def stock(request):
    return deepcopy(built(request.param))


@pytest.fixture
def ours(stock):
    return latenta.enable(deepcopy(stock))


def test_logits_match_and_depend_on_each_weight(stock, ours, kernels):
    ids = tokens(2, 45)
    expected = stock(ids).logits
    for use_cache in (False, True):
        assert_logits_close(ours(ids, use_cache=use_cache).logits, expected)
    layers = attention_layers(stock)
    assert kernels["sparse_mla"] + kernels["varlen_attention"] >= 2 * len(layers)

    # The comparison would catch a weight that latenta passed over.
    seen = {name: x for layer in layers for name, x in layer.named_parameters()}
    for name, parameter in seen.items():
        before = parameter.clone()
        parameter.copy_(before.flatten().roll(1).view_as(before))
        assert (stock(ids).logits - expected).abs().max() > 1e-3, name
        parameter.copy_(before)


def test_each_back_end(backend, stock, ours, kernels):
    ids, logits, past = tokens(1, 34), [], None
    for chunk in ids.split([15, 1, 17, 1], dim=1):
        result = ours(chunk, past_key_values=past, use_cache=True)
        past = cache_of(result)
        logits.append(result.logits)
    assert_logits_close(torch.cat(logits, 1), stock(ids).logits)
    assert kernels["sparse_mla"] + kernels["mla_decode"] >= 2 * len(attention_layers(stock))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_a_left_padded_batch_generates_the_same_tokens(stock, ours, options, kernels):
    options = padded([30, 11, 1]) | GREEDY | options
    results = [
        model.generate(**options, output_logits=True, return_dict_in_generate=True)
        for model in (ours, stock)
    ]
    assert torch.equal(*(result.sequences for result in results))
    assert_logits_close(*(result.logits for result in results))
    assert kernels["sparse_mla"] + kernels["mla_decode"] >= 5 * len(attention_layers(stock))


@pytest.mark.parametrize("variant", ["glm5_next", "hy_v4", "hy_v4_vl"])
def test_a_release_that_computes_a_family_in_another_way_is_refused(variant, monkeypatch):
    model = deepcopy(built(variant))
    monkeypatch.setattr("transformers.__version__", "5.24.1")
    with pytest.raises(UnsupportedError, match=r"5\.24\.1 is not supported for .*be 5\.26\+"):
        latenta.enable(model)


def test_a_rejected_draft_is_taken_back(stock, ours):
    if is_older_than((5, 26)) and "linear_attention" in getattr(stock.config, "layer_types", ()):
        pytest.skip("this release of transformers cannot take tokens back from a linear layer")
    ids = tokens(1, 7).repeat(1, 3)
    drafted = ours.generate(ids, **GREEDY | {"max_new_tokens": 12}, prompt_lookup_num_tokens=3)
    assert torch.equal(drafted, stock.generate(ids, **GREEDY | {"max_new_tokens": 12}))


def test_a_cache_with_padding_inside_crosses_enable_and_disable(stock, ours):
    if is_older_than((5, 18)) and stock.config.model_type == "axk2":
        pytest.skip("this release of transformers caches expanded keys in sparse models")
    ids, mask = padded([50, 41]).values()
    mask[0, [18, 19, 29, 31, 32, 44]] = 0
    pasts, start = [None, None], 0
    for model, end in [(ours, 20), (ours, 21), (stock, 25), (ours, 26), (ours, 47), (stock, 50)]:
        step = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end], "use_cache": True}
        results = [x(**step, past_key_values=y) for x, y in zip((model, stock), pasts, strict=True)]
        assert_logits_close(*(x.logits[mask[:, start:end].bool()] for x in results))
        pasts, start = [cache_of(x) for x in results], end


@pytest.mark.filterwarnings("ignore:latenta. kv_b_proj")
@pytest.mark.parametrize("expands", [False, True])
def test_modules_with_hooks_are_called(stock, expands):
    def bend(module, args, result):
        return result + 0.1 * result.tanh()

    for layer in attention_layers(stock):
        for name, module in layer.named_modules():
            if not list(module.children()) and (expands or name != "kv_b_proj"):
                module.register_forward_hook(bend)
    options = padded([30, 11]) | GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    expected = stock.generate(**options).logits
    assert_logits_close(latenta.enable(stock).generate(**options).logits, expected)


def test_a_failed_step_changes_no_cache(stock, ours):
    ids = tokens(1, 30)
    past = cache_of(ours(ids[:, :21], use_cache=True))
    with pytest.raises(UnsupportedError, match="output_attentions"):
        ours(ids[:, 21:], past_key_values=past, output_attentions=True)
    if "linear_attention" not in stock.config.get_text_config().layer_types:
        last = attention_layers(ours)[-1]
        with last.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            ours(ids[:, 21:], past_key_values=past)
    assert_logits_close(ours(ids[:, 21:], past_key_values=past).logits, stock(ids).logits[:, 21:])


@pytest.mark.parametrize(
    "options", [{"prepare": True}, {"weight_quant": "fp8"}, {"cache_quant": "int8"}], ids=str
)
def test_options_of_enable_in_bfloat16(stock, options):
    """Short enough for every key to be chosen, as rounding would change a choice."""
    ids, model = tokens(2, 12), latenta.enable(deepcopy(stock).bfloat16(), **options)
    first = model(ids[:, :-1], use_cache=True)
    logits = torch.cat(
        [first.logits, model(ids[:, -1:], past_key_values=cache_of(first)).logits], 1
    )
    expected = stock(ids).logits
    error = (logits - expected).norm(dim=2).median() / expected.norm(dim=2).median()
    assert error < (0.25 if "weight_quant" in options else 0.06)


def test_a_checkpoints_tensors_give_the_modules_layers(stock):
    """And `MLAAttention` on pages gives the stock module's result, whatever the steps."""
    config, seen = stock.config.to_dict(), {}
    modules = {name: x for name, x in stock.named_modules() if hasattr(x, "kv_b_proj")}
    for name, module in modules.items():
        module.register_forward_hook(
            lambda _, args, kwargs, result, name=name: seen.update(
                {name: (kwargs["hidden_states"][0], result[0][0])}
            ),
            with_kwargs=True,
        )
    stock(tokens(1, 40))
    allocator, by_rope = PageAllocator(6, 8), {}
    allocator.extend({"other": 3})
    batches = [allocator.extend({0: count}) for count in (13, 1, 25, 1)]
    for name, module in modules.items():
        loaded = MLAWeights.from_tensors(stock.state_dict(), config, prefix=name)
        cos_sin = None
        if loaded.pairing != "none" and loaded.rope_dim:
            learned = stock.get_decoder().rotary_emb.state_dict()
            cos_sin = latenta.rope_table_for(config, 40, layer=module.layer_idx, learned=learned)
        results = []
        for weights in (loaded, MLAWeights.from_module(module)):
            layer = MLAAttention(weights, context_chunk=5)
            cache, keys = layer.allocate_caches(6, 8)
            cache = by_rope[weights.rope_dim] if weights.shares_latents else cache
            by_rope[weights.rope_dim] = cache
            steps = zip(seen[name][0].split([13, 1, 25, 1]), batches, strict=True)
            results.append(torch.cat([layer(x, cos_sin, cache, batch, keys) for x, batch in steps]))
        assert_same_bits(results[:1], results[1:])
        assert_logits_close(results[0], seen[name][1])


@pytest.mark.parametrize("variant", ["bailing_hybrid", "kimi_linear"])
def test_a_hybrid_by_name_and_with_a_static_cache(variant, kernels):
    model, options = build(variant), padded([20, 7]) | GREEDY
    expected = model.generate(**options)
    assert torch.equal(
        latenta.enable(model).generate(**options, cache_implementation="static"), expected
    )
    kernels.clear()
    named = build(variant, attn_implementation="latenta")
    assert torch.equal(named.generate(**options), expected)
    assert kernels["mla_decode"] >= 2 * 5


def test_what_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="index_kpool_always_select_tail"):
        latenta.enable(build("glm5_next", index_kpool_always_select_tail=False))
    model = latenta.enable(build("dots3_note"))
    with pytest.raises(UnsupportedError, match=r"DynamicCache\(config=model.config\)"):
        model(tokens(1, 5), past_key_values=DynamicCache())
    with pytest.raises(UnsupportedError, match="continuous batching is not supported for dots3"):
        model.init_continuous_batching()
    with pytest.raises(ValueError, match="layer must be the number"):
        MLAWeights.from_tensors(attention_layers(model)[0].state_dict(), model.config)
    with pytest.raises(ValueError, match="cos_sin=None"):
        latenta.rope_table_for(built("kimi_linear").config)
    with pytest.raises(ValueError, match=r"learned must have the tensors \['alpha'\]"):
        latenta.rope_table_for(built("mistral_large4").config)
