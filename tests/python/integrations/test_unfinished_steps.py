"""After a pass that does not finish, a cache is as it was, or refuses to be used."""

import functools
import inspect
import pickle
import random
from copy import deepcopy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    EncoderDecoderCache,
    StaticCache,
)

import latenta
from interruptions import interrupt, lines_of
from latenta.models.synthetic import Random
from models import assert_logits_close, build, build_v4, tokens
from mrope_models import build_mrope

pytestmark = pytest.mark.usefixtures("no_grad")

IDS = tokens(2, 30) % 90 + 1
REFUSAL = "part of a step that did not finish"


def plain(kind, **settings):
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, **sizes, **heads, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="latenta")
    Random(torch.float32).fill(model)
    return model.eval()


MODELS = {
    "dense": lambda: latenta.enable(build("youtu")),
    "8 bits": lambda: latenta.enable(build("youtu"), cache_quant="int8"),
    "by name": lambda: build("youtu", attn_implementation="latenta"),
    "sparse": lambda: latenta.enable(build("glm_moe_dsa")),
    "sliding": lambda: latenta.enable(build("dots3_note")),
    "shared latents": lambda: latenta.enable(build("mistral_large4")),
    "V4": lambda: latenta.enable(build_v4(["sliding", "compressed_sparse"])),
    "M-RoPE": lambda: latenta.enable(build_mrope("qwen2_vl")),
    "plain": lambda: plain("llama"),
    "plain, sliding": lambda: plain("mistral", sliding_window=5),
}
WITH_LINEAR_LAYERS = {
    "MLA": lambda: latenta.enable(build("kimi_linear")),
    "pooled": lambda: latenta.enable(build("glm5_next")),
    "M-RoPE": lambda: latenta.enable(build_mrope("qwen3_5")),
}


def filled(model, earlier, static=False):
    cache = StaticCache(model.config, 32) if static else DynamicCache(config=model.config)
    if earlier:
        model(IDS[:, :earlier], past_key_values=cache)
    return cache


def step(model, cache, earlier=19, new=7):
    return model(IDS[:, earlier : earlier + new], past_key_values=cache).logits


def failing(module, error):
    def fail(*_):
        raise error

    return module.register_forward_hook(fail)


@pytest.mark.parametrize("earlier", [0, 19])
@pytest.mark.parametrize("name", MODELS)
def test_an_error_in_the_head_takes_the_step_back(name, earlier, kernels):
    model = MODELS[name]()
    cache, untouched = filled(model, earlier), filled(model, earlier)
    with failing(model.lm_head, MemoryError), pytest.raises(MemoryError):
        step(model, cache, earlier)
    assert cache.get_seq_length() == earlier
    assert torch.equal(step(model, cache, earlier), step(model, untouched, earlier))
    assert kernels


@pytest.mark.parametrize(
    ("name", "static"),
    [*((name, False) for name in MODELS), ("dense", True), ("8 bits", True), ("plain", True)],
)
def test_ctrl_c_anywhere_takes_the_step_back(name, static):
    model = MODELS[name]()
    cache = filled(model, 19, static)
    expected = step(model, deepcopy(cache))
    lines = lines_of(functools.partial(step, model, deepcopy(cache)))
    for line in random.Random(0).sample(range(lines - 1), 8):
        own = deepcopy(cache)
        interrupt(functools.partial(step, model, own), line)
        assert torch.equal(step(model, own), expected), f"after line {line}"


@pytest.mark.parametrize("new", [1, 7])
@pytest.mark.parametrize("name", WITH_LINEAR_LAYERS)
def test_linear_layers_that_have_run_make_the_cache_refuse(name, new, kernels):
    model = WITH_LINEAR_LAYERS[name]()
    cache, expected = filled(model, 19), step(model, filled(model, 19), new=new)
    with failing(model.get_input_embeddings(), IndexError), pytest.raises(IndexError):
        step(model, cache, new=new)
    assert torch.equal(step(model, deepcopy(cache), new=new), expected), "no layer had run"

    with failing(model.lm_head, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        step(model, cache, new=new)
    stock = latenta.disable(deepcopy(model))
    for each, own in [(model, cache), (stock, cache), (stock, pickle.loads(pickle.dumps(cache)))]:
        with pytest.raises(ValueError, match=REFUSAL):
            step(each, own, new=new)
    cache.reset()
    model(IDS[:, :19], past_key_values=cache)
    assert_logits_close(step(model, cache, new=new), expected)
    assert kernels


def with_adapter(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"])).eval()


def wrapped_before(model):
    inner = latenta.disable(model).forward
    model.forward = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
    return latenta.enable(model)


@pytest.mark.parametrize(
    "change",
    [with_adapter, wrapped_before, deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["an adapter", "a wrapper", "a copy", "a pickle"],
)
def test_the_guard_holds_under(change):
    model = change(MODELS["dense"]())
    cache = filled(model, 19)
    with failing(model.lm_head, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        step(model, cache)
    assert torch.equal(step(model, cache), step(model, filled(model, 19)))


def test_a_compiled_model_takes_a_step_back():
    """A graph counts the tokens of a StaticCache in place."""
    torch.compiler.reset()
    model = MODELS["dense"]()

    def backend(graph, _):
        def run(*inputs):
            graph(*inputs)
            assert cache.get_seq_length() == 26
            raise KeyboardInterrupt

        return run

    cache = filled(model, 19, static=True)
    with pytest.raises(KeyboardInterrupt):
        step(torch.compile(model, backend=backend, fullgraph=True), cache)
    assert torch.equal(step(model, cache), step(model, filled(model, 19, static=True)))


def test_the_guard_keeps_the_signature_and_goes_with_disable():
    model = build("youtu")
    signature = inspect.signature(model.forward)
    assert inspect.signature(latenta.enable(model).forward) == signature
    assert not any(
        {"forward", "_prepare_model_inputs"} & vars(x).keys()
        for x in latenta.disable(model).modules()
    )


@pytest.mark.parametrize("failing_pass", [0, 1, 3])
def test_generate_is_interrupted_and_called_again(failing_pass):
    model, passes = MODELS["dense"](), iter(range(100))
    generate = functools.partial(model.generate, IDS[:, :25], max_new_tokens=5, do_sample=False)
    expected, cache = generate(), filled(model, 19)

    def fail(*_):
        if next(passes) == failing_pass:
            raise KeyboardInterrupt

    with model.lm_head.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        generate(past_key_values=cache)
    if failing_pass == 0:
        assert torch.equal(generate(past_key_values=cache), expected)
        return
    with pytest.raises(ValueError, match="fewer tokens than the prompt's 25"):
        generate(past_key_values=cache)
    streamed = expected[:, : 25 + failing_pass]
    rest = model.generate(streamed, past_key_values=cache, max_length=30, do_sample=False)
    assert torch.equal(rest, expected)


@pytest.mark.parametrize("name", ["dense", "plain"])
def test_a_model_that_has_no_variable_generates(name):
    out = MODELS[name]().generate(IDS, max_new_tokens=2, min_new_tokens=2)
    assert out.shape == (2, 32)


def test_a_replica_of_data_parallel_runs_its_own_modules():
    model = MODELS["plain"]()
    replica = model._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Identity()
    assert torch.equal(replica(IDS).logits, model.model(IDS).last_hidden_state)


@pytest.mark.parametrize("earlier", [0, 2])
def test_the_keys_of_an_encoder_are_taken_back_too(earlier, kernels):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "vocab_size": 97}
    config = AutoConfig.for_model("bart", **sizes, encoder_ffn_dim=16, decoder_ffn_dim=16)
    model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="latenta").eval()
    cache, untouched = (EncoderDecoderCache(DynamicCache(), DynamicCache()) for _ in range(2))

    def run(source, new, own):
        return model(source, decoder_input_ids=IDS[:, :new], past_key_values=own).logits

    for own in (cache, untouched) if earlier else ():
        run(IDS[:, :9], earlier, own)
    with failing(model.lm_head, MemoryError), pytest.raises(MemoryError):
        run(IDS[:, 9:18], 3, cache)
    assert torch.equal(run(IDS[:, :9], 3, cache), run(IDS[:, :9], 3, untouched))
    assert kernels
