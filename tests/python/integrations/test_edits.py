"""Whatever is changed between two calls of an enabled model, the second call sees it."""

import weakref
from copy import deepcopy

import pytest
import torch
from transformers import DynamicCache
from transformers.masking_utils import create_causal_mask

import latenta
from latenta import UnsupportedError
from models import assert_logits_close, attention_layers, build, build_v4, tokens
from mrope_models import build_mrope

pytestmark = pytest.mark.usefixtures("no_grad")

IDS = tokens(1, 26) % 90 + 1


def v4():
    return build_v4(["compressed_sparse"] * 2)


MODELS = {
    "deepseek_v4": v4,
    "glm_moe_dsa": lambda: build("glm_moe_dsa"),
    "hy_v4": lambda: build("hy_v4"),
    "qwen3_vl": lambda: build_mrope("qwen3_vl"),
}


def last_attention(model):
    return [x for name, x in model.named_modules() if name.endswith(".self_attn")][-1]


def edits_of(attention):
    """Each is a path, and how to change what is there. PyTorch counts none of these writes."""

    def one_value(tensor):
        tensor.data.view(-1)[tensor.numel() // 2 + 1] += 3

    for path, _ in (*attention.named_parameters(), *attention.named_buffers()):
        yield path, one_value
    for path, module in attention.named_modules():
        for name, value in vars(module).items():
            if type(value) is float and "dropout" not in name:
                yield f"{path}.{name}".lstrip("."), 1.5 * value + 0.25
            elif name == "index_topk":
                yield f"{path}.{name}".lstrip("."), value + 1


def edited(model, path, edit):
    """Returns the function that takes the edit back."""
    owner, _, name = path.rpartition(".")
    owner = last_attention(model).get_submodule(owner)
    old = getattr(owner, name)
    if not callable(edit):
        setattr(owner, name, edit)
        return lambda: setattr(owner, name, old)
    values = old.clone()
    edit(old)
    return lambda: old.data.copy_(values)


@pytest.mark.parametrize("name", MODELS)
def test_each_tensor_and_number_of_a_layer(name, kernels):
    stock = MODELS[name]()
    ours = latenta.enable(deepcopy(stock))
    before, matters = ours(IDS).logits, 0
    for path, edit in edits_of(last_attention(stock)):
        undos = [edited(model, path, edit) for model in (stock, ours)]
        expected = stock(IDS).logits
        matters += (expected - before).abs().max() > 1e-3
        try:
            torch.testing.assert_close(ours(IDS).logits, expected, atol=2e-4, rtol=0, msg=path)
        except UnsupportedError:
            assert "rotary_emb" in path, "only V4's several rotary modules must agree"
        for undo in undos:
            undo()
    assert matters >= 8
    assert kernels


@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
@pytest.mark.parametrize("options", [{}, {"prepare": True}, {"weight_quant": "int8"}])
def test_copies_that_were_asked_for_hide_no_vector_or_number(name, options):
    with torch.inference_mode():  # Its tensors count no write at all.
        model = latenta.enable(MODELS[name]().bfloat16(), **options)
        attention = last_attention(model)
        norm = attention.kv_norm if name == "deepseek_v4" else attention.kv_a_layernorm
        before = model(IDS).logits
        next(x for path, x in attention.named_parameters() if "sink" in path)[1] += 4
        norm.weight[1] += 2
        norm.variance_epsilon = 0.5
        expected = latenta.enable(deepcopy(model), **options)(IDS).logits
        assert torch.equal(model(IDS).logits, expected)
        assert not torch.equal(expected, before)


@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
def test_the_steps_on_one_cache_share_views_and_still_see_each_edit(name, monkeypatch):
    stock, made = MODELS[name](), []
    ours = latenta.enable(deepcopy(stock))
    caches = [DynamicCache(config=x.config) for x in (ours, stock)]

    def step(ids=IDS[:, :1]):
        pairs = zip((ours, stock), caches, strict=True)
        assert_logits_close(*(model(ids, past_key_values=x).logits for model, x in pairs))

    step(IDS)
    for kind in (latenta.MLAWeights, latenta.CompressedWeights):
        monkeypatch.setattr(kind, "__post_init__", lambda x: made.append(type(x)))
    step()
    assert not made
    edits = [x for x in edits_of(last_attention(stock)) if "rotary_emb" not in x[0]]
    for path, edit in edits:
        undos = [edited(model, path, edit) for model in (stock, ours)]
        step()
        for undo in undos:
            undo()
    for model in (stock, ours):
        weight = last_attention(model).q_b_proj.weight
        weight.data = -weight
    step()


def test_views_do_not_outlive_their_cache():
    model = latenta.enable(build("youtu"))
    model(IDS)
    storage = weakref.ref(last_attention(model).o_proj.weight.untyped_storage())
    model.half()
    assert storage() is None


def test_a_square_weight_that_is_transposed_where_it_is():
    stock = build("youtu", v_head_dim=16)
    models = [latenta.enable(deepcopy(stock), prepare=x) for x in (False, True)]
    for model in (stock, *models):
        model(IDS)
        weight = attention_layers(model)[0].o_proj.weight
        weight.data = weight.data.T
    for model in models:
        assert_logits_close(model(IDS).logits, stock(IDS).logits)


def other_angles(layer, args, kwargs):
    _, sin = kwargs["position_embeddings"]
    sin.data.neg_()


def other_positions(layer, args, kwargs):
    return args, kwargs | {"position_ids": kwargs["position_ids"] + 100}


@pytest.mark.parametrize(
    ("variant", "hook"), [("youtu", other_angles), ("mistral4", other_positions)]
)
def test_a_later_layer_is_given_other_arguments(variant, hook, kernels):
    model = build(variant)
    before = model(IDS).logits
    attention_layers(model)[1].register_forward_pre_hook(hook, with_kwargs=True)
    expected = model(IDS).logits
    assert (expected - before).abs().max() > 0.01
    assert_logits_close(latenta.enable(model)(IDS).logits, expected)
    assert kernels["mla_preprocess"] == 2


def test_v4_refuses_a_mask_for_one_layer_and_a_global_hook():
    model = latenta.enable(v4())
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(UnsupportedError, match="global module hook"):
        model(IDS)
    mask = {"sliding_attention": torch.zeros(1, 1, 26, 26)}
    last_attention(model).register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
    )
    with pytest.raises(UnsupportedError, match="an attention_mask of its own"):
        model(IDS)


@pytest.mark.parametrize("length", [26, 67])
def test_a_mask_that_is_changed_in_place(length, kernels):
    stock, ids = build_mrope("qwen2_vl").model.language_model, tokens(1, length) % 90
    ours = deepcopy(stock)
    ours.set_attn_implementation("latenta")
    padding = (torch.arange(length) > 0)[None].long()
    mask = create_causal_mask(ours.config, ours.embed_tokens(ids), padding, None)
    for place in [(), (slice(None), slice(3)), (-1, -1)]:
        if place:
            mask.data[0, 0][place] = False
        results = [x(ids, {"full_attention": mask}).last_hidden_state[:, 3:] for x in (ours, stock)]
        assert_logits_close(*results)
    assert kernels["varlen_attention"] >= 6


def test_round_probabilities_is_read_from_the_configuration_at_each_call():
    model = build("youtu", torch.bfloat16, attn_implementation="latenta")
    rounded = model(IDS).logits
    model.config.round_probabilities = False
    options = {"round_probabilities": False, "linear": False}
    strict = latenta.enable(build("youtu", torch.bfloat16), **options)(IDS).logits
    assert torch.equal(model(IDS).logits, strict)
    if latenta.active_isa() in ("amx", "avx512_bf16", "neon_bf16"):  # The others never round.
        assert not torch.equal(rounded, strict)
