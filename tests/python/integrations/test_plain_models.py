"""`enable` on Llama-style models."""

import pickle
from copy import deepcopy

import pytest
import torch
from plain_models import PLAIN_VARIANTS, build_plain
from transformers import DynamicCache, GenerationConfig

import latenta
from latenta.backends.native import NATIVE
from latenta.models.plain_families import PLAIN_FAMILIES
from models import assert_logits_close, is_older_than, padded, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def fused(monkeypatch):
    """Gets, for each decoder layer that ran natively, the number of layers in its call."""
    calls, native = [], NATIVE["plain_layers"]

    def noted(resources, call):
        native(resources, call)
        calls.extend([len(call["layers"])] * len(call["layers"]))

    monkeypatch.setitem(NATIVE, "plain_layers", noted)
    return calls


def logits_of(model, inputs, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, max_new_tokens=5, **options).logits)


def test_each_family_has_a_variant():
    assert {model_type for model_type, _ in PLAIN_VARIANTS.values()} == PLAIN_FAMILIES.keys()


@pytest.mark.parametrize("variant", PLAIN_VARIANTS)
@pytest.mark.parametrize("lengths", [[13], [13, 13], [13, 4, 9]], ids=str)
def test_it_generates_as_the_stock_model(variant, lengths, kernels, fused):
    stock, inputs = build_plain(variant), padded(lengths)
    model = latenta.enable(deepcopy(stock))
    assert_logits_close(logits_of(model, inputs), logits_of(stock, inputs))
    assert kernels["paged_attention"] + kernels["varlen_attention"] == 10
    if variant.startswith(("llama", "gemma", "qwen3")) and "moe" not in variant:
        assert len(fused) == (10 if len(set(lengths)) == 1 else 8)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}],
    ids=str,
)
def test_other_ways_to_generate(options, kernels):
    stock, inputs = build_plain("qwen3"), padded([13, 7])
    model = latenta.enable(deepcopy(stock))
    assert_logits_close(logits_of(model, inputs, **options), logits_of(stock, inputs, **options))
    assert kernels["mrope"] >= 10


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_window_over_a_cache_that_keeps_every_token(side, fused):
    stock, inputs = build_plain("mistral"), padded([30, 30, 22], side)
    results = [
        logits_of(model, inputs, past_key_values=DynamicCache())
        for model in (latenta.enable(deepcopy(stock)), stock)
    ]
    assert_logits_close(*results)
    assert fused or side == "right"


@pytest.mark.usefixtures("backend")
def test_16_bits_err_no_more_than_the_stock_model(dtype):
    stock, ids = build_plain("qwen3", dtype), tokens(1, 600)
    exact = deepcopy(stock).double()(ids).logits
    ours, theirs = (
        (model(ids).logits - exact).square().mean().sqrt()
        for model in (latenta.enable(deepcopy(stock)), stock)
    )
    assert ours < 1.2 * theirs + 1e-5


def test_threads_change_no_bit(set_threads):
    model = latenta.enable(build_plain("qwen3", hidden_size=256, intermediate_size=512))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(logits_of(model, padded([70])))
    assert torch.equal(*results)


PARTS = "self_attn", "self_attn.k_proj", "self_attn.q_norm", "input_layernorm", "mlp"


@pytest.mark.parametrize("name", [*PARTS, "mlp.up_proj", "mlp.act_fn", "post_attention_layernorm"])
def test_a_hook_in_a_layer_is_called(name, fused):
    def double(module, inputs, out):
        return (2 * out[0], None) if isinstance(out, tuple) else 2 * out

    stock = build_plain("qwen3")
    model = latenta.enable(deepcopy(stock))
    for each in (model, stock):
        each.model.layers[1].get_submodule(name).register_forward_hook(double)
    assert_logits_close(logits_of(model, padded([6])), logits_of(stock, padded([6])))
    assert len(fused) == 5


def test_layers_run_ahead_unless_something_comes_between_them(fused):
    stock, ids = build_plain("llama", num_hidden_layers=4), tokens(1, 5)
    model = latenta.enable(deepcopy(stock))
    assert_logits_close(model(ids).logits, stock(ids).logits)
    assert fused == [4] * 4
    for each in (model, stock):
        each.model.layers[2].register_forward_hook(lambda _, inputs, out: out.mul_(2))
    fused.clear()
    assert_logits_close(model(ids).logits, stock(ids).logits)
    assert fused == [2, 2, 1, 1]


def test_a_layer_that_gets_another_mask_than_foreseen_runs_again(fused):
    stock, inputs = build_plain("qwen2"), padded([20])
    results = [
        logits_of(model, inputs, past_key_values=DynamicCache())
        for model in (latenta.enable(deepcopy(stock)), stock)
    ]
    assert_logits_close(*results)
    assert fused == [2, 2, 1] * 5


def test_attention_that_is_not_causal_and_hidden_states():
    stock, ids = build_plain("llama"), tokens(2, 7)
    model = latenta.enable(deepcopy(stock))
    assert_logits_close(model(ids, is_causal=False).logits, stock(ids, is_causal=False).logits)
    states = (x(ids, output_hidden_states=True).hidden_states for x in (model, stock))
    assert_logits_close(*states)


def test_a_cache_crosses_enable_and_disable_and_a_model_is_pickled(fused):
    stock, ids = build_plain("llama"), tokens(1, 9)
    model, cache = pickle.loads(pickle.dumps(latenta.enable(deepcopy(stock)))), DynamicCache()
    models = model, stock, model
    parts = [
        x(y, past_key_values=cache).logits for x, y in zip(models, ids.split(3, 1), strict=True)
    ]
    assert_logits_close(torch.cat(parts, 1), stock(ids).logits)
    assert len(fused) == 4


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe", "mistral", "qwen2"])
def test_continuous_batching_gives_each_request_what_it_gets_alone(variant, kernels):
    if is_older_than((5, 27)):
        pytest.skip("continuous batching on latenta needs transformers 5.27")
    from transformers import ContinuousBatchingConfig

    stock, prompts = build_plain(variant), [tokens(n, seed=n).tolist() for n in (1, 7, 90, 150)]
    model = latenta.enable(deepcopy(stock))
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(
            page_size=8, num_blocks=96, max_batch_tokens=64, return_logprobs=True
        ),
    )
    assert kernels["varlen_attention" if variant == "mistral" else "paged_attention"] >= 5
    for result, prompt in zip(results.values(), prompts, strict=True):
        ids = torch.tensor([prompt])
        logits = logits_of(stock, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})[:, 0]
        assert (result.error, result.generated_tokens) == (None, logits.argmax(1).tolist())
        assert_logits_close(torch.tensor(result.logprobs), logits.log_softmax(1).amax(1))
