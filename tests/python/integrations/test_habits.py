"""What users ordinarily do to a model works on latenta too, in any order with `enable`."""

import functools
import gc
import weakref
from copy import deepcopy

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers import DynamicCache, StaticCache

import latenta
from latenta import UnsupportedError
from latenta.models.synthetic import Random
from models import assert_logits_close, attention_layers, build, cache_of, padded, tokens

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:latenta. kv_b_proj"),
]

BATCH = padded([30, 7])
REAL = BATCH["attention_mask"].bool()


def behaviour(model):
    """The logits of a padded prompt, and of some decode steps after it."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    steps = model.generate(**BATCH, max_new_tokens=3, **options).logits
    return torch.cat([model(**BATCH).logits[REAL], *steps]).float()


def attentions(kernels):
    return sum(kernels[name] for name in ("mla_decode", "varlen_attention", "sparse_mla"))


def assert_same_in_both_orders(variant, change, kernels):
    plain = behaviour(build(variant))
    expected = behaviour(change(build(variant)))
    assert not kernels
    for model in (latenta.enable(change(build(variant))), change(latenta.enable(build(variant)))):
        kernels.clear()
        assert_logits_close(behaviour(model), expected)
        assert attentions(kernels) >= 4 * len(attention_layers(model))
        kernels.clear()
        assert_logits_close(behaviour(latenta.disable(model)), expected)
        assert not kernels
    return (expected - plain).abs().max()


FRONT = ["q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm"]
INDEXER = ["indexer.wq_b", "indexer.wk", "indexer.k_norm", "indexer.weights_proj"]


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        *(("deepseek_v3 yarn bias", name) for name in [*FRONT, "kv_b_proj", "o_proj"]),
        *(("glm_moe_dsa", name) for name in [*INDEXER, "kv_b_proj", "o_proj"]),
        *((x, "kv_b_proj") for x in ("deepseek_v2 lite", "longcat_flash", "mistral4", "minicpm3")),
        ("deepseek_v32", "q_b_proj"),
    ],
)
def test_a_hook_changes_what_it_changes_in_the_stock_model(variant, name, kernels):
    def bend(module, inputs, out):
        assert out.shape[0] == 2, "hooks see the batch's own axes"
        return out + out.roll(1, -1).sin()

    def change(model):
        for layer in attention_layers(model):
            if not name.startswith("indexer") or layer.indexer is not None:
                layer.get_submodule(name).register_forward_hook(bend)
        return model

    assert assert_same_in_both_orders(variant, change, kernels) > 0.01


def test_a_hook_on_o_proj_leaves_the_rest_fused(kernels):
    model = latenta.enable(build("youtu"))
    attention_layers(model)[0].o_proj.register_forward_pre_hook(lambda _, x: (2 * x[0],))
    model(tokens(1, 5))
    assert kernels["mla_preprocess"] == 2


def test_a_global_hook_is_called(kernels):
    model = build("youtu")
    plain, targets = behaviour(model), [layer.o_proj for layer in attention_layers(model)]
    with register_module_forward_hook(lambda x, _, out: 2 * out if x in targets else None):
        expected = behaviour(model)
        with pytest.warns(UserWarning, match="kv_b_proj is under a global hook"):
            assert_logits_close(behaviour(latenta.enable(model)), expected)
    assert attentions(kernels)
    assert not torch.allclose(expected, plain)


def test_a_hook_on_the_indexer_itself_is_refused():
    model = build("deepseek_v32")
    attention_layers(model)[1].indexer.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="indexer has a hook"):
        latenta.enable(model)


def with_lora(model, **options):
    names = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk"]
    model, random = (
        peft.get_peft_model(model, peft.LoraConfig(target_modules=names, **options)),
        Random(),
    )
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.copy_(random.normal(*parameter.shape, std=0.1))
    return model.eval()


@pytest.mark.parametrize("variant", ["deepseek_v3", "glm_moe_dsa"])
@pytest.mark.parametrize("dora", [False, True])
def test_unmerged_lora(variant, dora, kernels):
    change = functools.partial(with_lora, use_dora=dora)
    assert assert_same_in_both_orders(variant, change, kernels) > 0.01


def test_plain_lora_is_absorbed_in_each_of_its_states(kernels):
    stock, ours = with_lora(build("youtu")), latenta.enable(with_lora(build("youtu")))
    assert_logits_close(behaviour(ours), behaviour(stock))
    assert kernels["mla_decode"] >= 4
    with stock.disable_adapter(), ours.disable_adapter():
        assert_logits_close(behaviour(ours), behaviour(stock))
    ours.merge_adapter()
    assert_logits_close(behaviour(ours), behaviour(stock))
    assert_logits_close(behaviour(ours.merge_and_unload()), behaviour(stock))


@pytest.mark.parametrize("on_disk", ["lm_head", "model.layers.1"])
@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("variant", ["youtu", "deepseek_v32"])
def test_a_device_map(variant, on_disk, removed, tmp_path, kernels):
    def change(model):
        layers = [f"model.layers.{i}" for i in range(len(model.model.layers))]
        names = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", *layers]
        places = dict.fromkeys(names, "cpu") | {on_disk: "disk"}
        accelerate.dispatch_model(
            model, places, main_device="cpu", offload_dir=tmp_path, force_hooks=True
        )
        assert "forward" in vars(attention_layers(model)[0].o_proj)
        if removed:
            accelerate.hooks.remove_hook_from_submodules(model)
        return model

    assert assert_same_in_both_orders(variant, change, kernels) < 1e-4
    model = latenta.enable(change(build(variant)))
    model(tokens(1, 5))
    offloaded = on_disk != "lm_head" and not removed
    assert kernels["mla_preprocess"] == len(attention_layers(model)) - offloaded


def test_a_wrapper_around_an_enabled_layer_survives_disable_and_enable(kernels):
    model = build("youtu")
    expected, layer, calls = behaviour(model), attention_layers(latenta.enable(model))[0], []
    inner = layer.forward

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return inner(*args, **kwargs)

    layer.forward = wrapper
    assert torch.equal(behaviour(latenta.disable(model)), expected)
    assert not kernels
    assert_logits_close(latenta.enable(model)(**BATCH).logits[REAL], expected[: REAL.sum()])
    assert (len(calls), kernels["mla_preprocess"]) == (5, 4)  # A pass for padding, and one without


@pytest.mark.parametrize("variant", ["youtu", "longcat_flash", "deepseek_v32"])
def test_one_layer_may_be_disabled(variant, kernels):
    model = build(variant)
    expected = behaviour(model)
    latenta.disable(attention_layers(latenta.enable(model))[0])
    assert_logits_close(behaviour(model), expected)
    assert attentions(kernels)


def test_layers_that_share_indices_are_not_parted():
    model = latenta.enable(build("glm_moe_dsa"))
    latenta.disable(model.model.layers[0])
    with pytest.raises(UnsupportedError, match="share indices must all be enabled"):
        model(**BATCH)


def test_a_mask_that_one_layer_is_given_is_not_passed_over(kernels):
    def blind(layer, args, kwargs):
        mask = torch.ones(1, 1, 9, 9).tril().bool()
        mask[..., 2] = False
        return args, kwargs | {"attention_mask": mask}

    model, ids = build("youtu"), tokens(1, 9)
    attention_layers(model)[1].register_forward_pre_hook(blind, with_kwargs=True)
    expected = model(ids).logits
    assert_logits_close(latenta.enable(model)(ids).logits, expected)


@pytest.mark.parametrize(
    ("variant", "owner", "name", "value"),
    [
        ("glm_moe_dsa", "indexer", "index_topk", 3),
        ("glm_moe_dsa", "indexer", "index_topk", 20),
        ("deepseek_v32", "indexer.k_norm", "eps", 1.0),
        ("longcat_flash", "", "mla_scale_q_lora", 3.0),
        ("longcat_flash", "", "mla_scale_kv_lora", 0.5),
        ("youtu", "kv_a_layernorm", "variance_epsilon", 1.0),
    ],
)
def test_a_number_that_is_changed_on_a_module(variant, owner, name, value, kernels):
    def change(model):
        for layer in attention_layers(model):
            if not owner.startswith("indexer") or layer.indexer is not None:
                setattr(layer.get_submodule(owner), name, value)
        return model

    assert assert_same_in_both_orders(variant, change, kernels) > 0.01


@pytest.mark.parametrize("variant", ["youtu", "deepseek_v2 lite"])
@pytest.mark.parametrize(
    ("dtype", "cast"),
    [
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float16),
        (torch.float32, torch.bfloat16),
    ],
)
def test_autocast_errs_no_more_than_in_the_stock_model(variant, dtype, cast, kernels):
    model, ids = build(variant, dtype, first_k_dense_replace=2), tokens(2, 30)
    exact = deepcopy(model).double()(ids).logits

    def error(use_cache):
        with torch.autocast("cpu", cast):
            logits = model(ids, use_cache=use_cache).logits
        assert logits.dtype == cast
        return (logits - exact).square().mean().sqrt()

    stock = error(False)
    latenta.enable(model)
    assert max(error(False), error(True)) < 2.5 * stock
    assert kernels["mla_preprocess"] == 4


def test_deleting_a_model_frees_its_weights_at_once():
    model = latenta.enable(build("deepseek_v3"))
    behaviour(model)
    references = [weakref.ref(x) for x in (model, *model.parameters())]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def fail(*_):
    raise MemoryError


@pytest.mark.parametrize("cause", ["dropout", "the last MLP"])
@pytest.mark.parametrize("earlier", [0, 5])
@pytest.mark.parametrize(
    ("variant", "static", "quant"),
    [
        ("youtu", False, None),
        ("youtu", False, "fp8"),
        ("youtu", True, None),
        ("youtu", True, "int8"),
        ("glm_moe_dsa", False, None),
    ],
)
def test_a_step_that_fails_in_a_later_layer_is_taken_back(variant, static, quant, earlier, cause):
    model, ids = build(variant), tokens(2, 20)
    cache = StaticCache(model.config, 32) if static else DynamicCache(config=model.config)
    if earlier:
        model(ids[:, :earlier], past_key_values=cache)
    untouched, last = deepcopy(cache), latenta.enable(model, cache_quant=quant).model.layers[-1]
    hook = last.mlp.register_forward_hook(fail)
    last.self_attn.train(cause == "dropout").attention_dropout = 0.1
    with pytest.raises(UnsupportedError if cause == "dropout" else MemoryError):
        model(tokens(2, 7, seed=1), past_key_values=cache)
    hook.remove()
    for ours, before in zip(cache.layers, untouched.layers, strict=True):
        assert ours.get_seq_length() == earlier
        assert not earlier or torch.equal(ours.keys[:, :, :earlier], before.keys[:, :, :earlier])
    logits = [model.eval()(ids[:, earlier:], past_key_values=x).logits for x in (cache, untouched)]
    assert torch.equal(*logits)


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "variant", ["deepseek_v3 yarn bias", "deepseek_v2 lite", "mistral4", "glm_moe_dsa"]
)
def test_a_whole_graph_without_a_cache(variant, compiled, kernels):
    dense = {"first_k_dense_replace": 9, "mlp_layer_types": ["dense"] * 3}
    model = build(variant, **dense if "dsa" in variant else {"first_k_dense_replace": 9})
    inputs = [{"input_ids": tokens(2, 30)}, BATCH, padded([17, 25])]
    expected = [model(**x, use_cache=False).logits for x in inputs]
    graph = compiled(latenta.enable(model))
    for given, logits in zip(inputs, expected, strict=True):
        real = given["input_ids"] > 0
        assert_logits_close(graph(**given, use_cache=False).logits[real], logits[real])
    assert kernels["mla_preprocess"] == 5 * len(attention_layers(model))


@pytest.mark.parametrize("static", [False, True])
def test_a_whole_graph_with_a_cache(static, compiled, kernels):
    model, ids = build("youtu"), tokens(2, 20)
    expected = model(ids).logits
    graph = compiled(latenta.enable(model))
    cache = StaticCache(model.config, 32) if static else DynamicCache(config=model.config)
    chunks = zip((model, graph, graph, model), ids.split([9, 5, 1, 5], 1), strict=True)
    logits = [run(chunk, past_key_values=cache).logits for run, chunk in chunks]
    assert_logits_close(torch.cat(logits, 1), expected)
    assert kernels["mla_preprocess"] == 8


def test_a_whole_graph_with_lora_and_inductor_and_gradients_on(kernels):
    torch.compiler.reset()
    model, ids = with_lora(build("youtu", num_hidden_layers=1)), tokens(2, 20)
    expected = model(ids).logits
    with torch.enable_grad():
        logits = torch.compile(latenta.enable(model), fullgraph=True)(ids, use_cache=False).logits
        assert_logits_close(logits, expected)
        with pytest.raises(RuntimeError, match="inference only"):
            logits.sum().backward()
    assert attentions(kernels) == 1


@pytest.mark.parametrize(("variant", "quant"), [("youtu", "fp8"), ("glm_moe_dsa", None)])
def test_other_caches_run_between_graphs(variant, quant, kernels):
    torch.compiler.reset()
    model, ids = latenta.enable(build(variant), cache_quant=quant), tokens(2, 30)
    first = torch.compile(model, backend="eager")(ids[:, :-1], use_cache=True)
    last = model(ids[:, -1:], past_key_values=cache_of(first)).logits
    assert_logits_close(torch.cat([first.logits, last], 1), model(ids).logits)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, kernels):
    model, ids = build("youtu"), tokens(2, 20)
    expected = model(tokens(2, 20, seed=1)).logits
    options = {"use_cache": False, "return_dict": False}
    program = torch.export.export(latenta.enable(model), (ids,), options, strict=strict)
    assert not kernels
    assert_logits_close(program.module()(tokens(2, 20, seed=1), **options)[0], expected)
    assert kernels["mla_preprocess"] == 2
