"""transformers' `generate_batch`, on its own pages."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

import latenta
from latenta import UnsupportedError
from models import SPARSE_VARIANTS, VARIANTS, attention_layers, build, tokens

pytest.importorskip(
    "transformers.generation.continuous_batching.cache_allocators.compressed_latents",
    reason="this transformers keeps no latents in its pages",
)
pytestmark = pytest.mark.usefixtures("no_grad")

NEW = 6
PREFIX = tokens(40, seed=9).tolist()
PROMPTS = [tokens(n, seed=n).tolist() for n in (1, 7, 90, 150)] + [PREFIX + [i] * 9 for i in (1, 2)]


def settings(**changes):
    """Steps of 64 tokens cut the long prompts into chunks, which run beside others' decode."""
    options = {"page_size": 8, "num_blocks": 96, "max_batch_tokens": 64, "return_logprobs": True}
    return {
        "generation_config": GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1),
        "continuous_batching_config": ContinuousBatchingConfig(**options | changes),
    }


def alone(model, prompt):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor([prompt]), max_new_tokens=NEW, pad_token_id=-1, **options)
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).log_softmax(
        1
    ).amax(1)


def assert_as_alone(results, reference, prompts=PROMPTS, atol=2e-4):
    assert len(results) == len(prompts)
    for result, prompt in zip(results, prompts, strict=True):
        expected, logprobs = alone(reference, prompt)
        assert (result.error, result.generated_tokens) == (None, expected)
        torch.testing.assert_close(torch.tensor(result.logprobs), logprobs, atol=atol, rtol=0)


@pytest.mark.parametrize(
    "variant", [x for x in (*VARIANTS, *SPARSE_VARIANTS, "axk2", "hy_v4") if x != "kimi_k25"]
)
def test_each_request_gets_what_the_stock_model_gives_it_alone(variant, kernels):
    stock = build(variant)
    model, config = latenta.enable(deepcopy(stock)), stock.config.to_dict()
    assert_as_alone(model.generate_batch(PROMPTS, **settings()).values(), stock)
    assert kernels["mla_decode" if variant in VARIANTS else "sparse_mla"] >= NEW
    assert model.config.to_dict() == config
    assert model.config._attn_implementation == stock.config._attn_implementation


@pytest.mark.parametrize("variant", ["deepseek_v3", "glm_moe_dsa"])
@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_8_bit_entries_lie_in_the_pages(variant, quant):
    model = latenta.enable(build(variant), cache_quant=quant)
    results = model.generate_batch(PROMPTS, **settings()).values()
    assert_as_alone(results, model, atol=2e-3)  # Chunks may tip a value over to the next code.
    with pytest.raises(AssertionError):
        assert_as_alone(results, build(variant), atol=2e-3)


@pytest.mark.parametrize("variant", ["youtu", "glm_moe_dsa"])
def test_a_shared_prefix_is_computed_once_and_no_mask_is_built(variant):
    stock, seen = build(variant), []
    model = latenta.enable(deepcopy(stock))
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    results = []
    with model.continuous_batching_context_manager(**settings()) as manager:
        for prompt in PROMPTS[-2:]:
            seen.clear()
            results.append(manager.get_result(manager.add_request(prompt), timeout=60))
        assert manager.batch_processor.inputs_and_outputs.attention_mask is None
    assert seen[0] == len(PROMPTS[-1]) - len(PREFIX)
    assert_as_alone(results, stock, PROMPTS[-2:])


def test_requests_that_are_evicted_from_a_small_cache_continue():
    stock, prompts = build("deepseek_v32"), [tokens(30, seed=i).tolist() for i in range(4)]
    model, small = latenta.enable(deepcopy(stock)), settings(num_blocks=12, safety_margin=0.0)
    results = model.generate_batch(prompts, **small).values()
    assert [x.generated_tokens for x in results] == [alone(stock, x)[0] for x in prompts]


@pytest.mark.filterwarnings("ignore:latenta. kv_b_proj")
@pytest.mark.parametrize("name", ["q_b_proj", "kv_b_proj"])
def test_hooks_are_called(name):
    stock = build("deepseek_v32")
    attention_layers(stock)[0].get_submodule(name).register_forward_hook(lambda *x: x[2].sin())
    model = latenta.enable(deepcopy(stock))
    assert_as_alone(model.generate_batch(PROMPTS, **settings()).values(), stock)


def test_a_scheduler_that_builds_masks_works_too(kernels):
    stock = build("youtu")
    model = deepcopy(stock)
    latenta.enable(model.model)
    assert_as_alone(model.generate_batch(PROMPTS, **settings()).values(), stock)
    assert kernels["mla_decode"] >= NEW


def test_a_kept_manager_is_used_again_until_disable(kernels):
    stock = build("youtu")
    model = latenta.enable(deepcopy(stock))
    for _ in range(2):
        results = model.generate_batch(PROMPTS, persistent_manager=True, **settings())
        assert_as_alone(results.values(), stock)
    assert model._cached_continuous_batching_manager is not None
    kernels.clear()
    assert_as_alone(latenta.disable(model).generate_batch(PROMPTS, **settings()).values(), stock)
    assert not kernels


def test_a_running_manager_does_not_go_on_without_latenta():
    model = latenta.enable(build("youtu"))
    manager = model.init_continuous_batching(**settings())
    latenta.disable(model)
    with pytest.raises(UnsupportedError, match="start it again after"):
        manager.warmup()


@pytest.mark.parametrize("variant", ["deepseek_v3", "longcat_flash", "glm_moe_dsa"])
def test_the_name_alone_gives_what_enable_gives(variant, tmp_path, kernels):
    stock = build(variant)
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="latenta")
    enabled = latenta.enable(AutoModelForCausalLM.from_pretrained(tmp_path), linear=False)
    expected = alone(enabled, PROMPTS[2])
    calls = kernels.copy()
    kernels.clear()
    assert torch.equal(alone(model, PROMPTS[2])[1], expected[1])
    assert kernels == calls
    assert_as_alone(model.generate_batch(PROMPTS, **settings()).values(), stock)
    model.set_attn_implementation("sdpa")
    kernels.clear()
    assert alone(model, PROMPTS[2])[0] == expected[0]
    assert not kernels


def test_the_name_keeps_the_stock_layer_for_what_the_whole_layer_refuses(tmp_path, kernels):
    stock, ids = build("youtu"), tokens(1, 9)
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="latenta")
    everything = torch.ones(1, 1, 9, 9, dtype=torch.bool)
    with pytest.warns(UserWarning, match="4-D attention_mask .* the slow stock layer runs"):
        logits = model(ids, attention_mask=everything).logits
    torch.testing.assert_close(
        logits, stock(ids, attention_mask=everything).logits, atol=2e-4, rtol=0
    )
    assert set(kernels) == {"varlen_attention"}


def test_the_name_set_later_says_what_to_call():
    model = build("youtu")
    model.set_attn_implementation("latenta")
    with pytest.warns(UserWarning, match=r"call latenta\.enable\(model\)"):
        model(tokens(1, 9))
