"""Every setting that changes what transformers computes is read as it reads it, or refused."""

import sys
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig

import latenta
from latenta import MLAWeights, UnsupportedError
from models import SPARSE_VARIANTS, VARIANTS, YARN, attention_layers, build

LAYER = "model.layers.1.self_attn"


@pytest.fixture(params=["with transformers", "without"])
def load(request, monkeypatch):
    """`from_tensors` on the contents of a config.json, with some changed; None removes a tensor."""

    def call(model, changes=(), tensors=(), prefix=LAYER, **options):
        config = model.config.to_dict() | dict(changes)
        state = model.state_dict() | {f"{LAYER}.{name}": x for name, x in dict(tensors).items()}
        state, before = {name: x for name, x in state.items() if x is not None}, deepcopy(config)
        with monkeypatch.context() as patch:
            if request.param == "without":
                patch.setitem(sys.modules, "transformers", None)
            weights = MLAWeights.from_tensors(state, config, prefix=prefix, **options)
        assert config == before
        return weights

    return call


def as_stock(model, changes):
    """The layer that transformers builds from the same file."""
    config = AutoConfig.for_model(**deepcopy(model.config.to_dict() | changes))
    return MLAWeights.from_module(attention_layers(type(model)(config))[1])


def numbers(weights):
    return weights.pairing, weights.position_scaling, weights.top_k, pytest.approx(weights.scale)


OLD_YARN = {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("deepseek_v3", {"rope_scaling": OLD_YARN}),
        ("deepseek_v3", {"rope_scaling": OLD_YARN, "rope_parameters": None}),
        ("deepseek_v3 yarn bias", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("deepseek_v3", {"rope_interleave": None}),
        ("mistral4", {"original_max_position_embeddings": 32}),
        (
            "mistral4",
            {
                "original_max_position_embeddings": 32,
                "rope_parameters": {"rope_type": "yarn", "factor": 20.0, "llama_4_scaling_beta": 1},
            },
        ),
        ("deepseek_v32", {"index_topk": 5}),
    ],
)
def test_each_spelling_means_what_it_does_to_transformers(load, variant, changes):
    model = build(variant)
    expected = as_stock(model, changes)
    assert numbers(load(model, changes)) == numbers(expected)
    assert numbers(load(model)) != numbers(expected)


@pytest.mark.parametrize("model_type", ["sarvam_mla", "kimi_k2", "kimi_k25"])
def test_models_with_deepseek_v3_inside(load, model_type):
    model = build("deepseek_v3 yarn bias")
    changes = {"model_type": model_type}
    if model_type == "kimi_k25":
        text = {name: x for name, x in model.config.to_dict().items() if name != "model_type"}
        changes |= {"text_config": text, "rope_parameters": None, "num_attention_heads": None}
    assert numbers(load(model, changes)) == numbers(load(model))


def test_sarvams_own_name_for_yarn(load):
    model, scaling = build("deepseek_v3"), OLD_YARN | {"type": "deepseek_yarn"}
    weights = load(model, {"model_type": "sarvam_mla", "rope_scaling": scaling})
    assert numbers(weights) == numbers(as_stock(model, {"rope_scaling": OLD_YARN}))


def test_indexer_types_decide_whether_a_layer_shares(load):
    full = build("glm_moe_dsa", indexer_types=["full"] * 3)
    shared = {"indexer_types": ["full", "shared", "full"]}
    assert load(full).indexer is not None
    assert load(full, shared).indexer is None
    assert load(full, shared, layer=2).indexer is not None
    with pytest.raises(ValueError, match=r"self_attn\.indexer\..*, which is missing"):
        load(build("glm_moe_dsa"), {"indexer_types": ["full"] * 3})


def test_other_spellings_of_sharing_and_an_unknown_layer():
    model = build("glm_moe_dsa", indexer_types=["full"] * 3)
    config = model.config.to_dict() | {"indexer_types": None, "index_topk_pattern": "FSF"}
    assert MLAWeights.from_tensors(model.state_dict(), config, prefix=LAYER).indexer is None
    with pytest.warns(UserWarning, match="give layer="):
        MLAWeights.from_tensors(attention_layers(model)[0].state_dict(), config)


@pytest.mark.parametrize(
    ("variant", "changes", "tensors", "pattern"),
    [
        ("deepseek_v3", {"attention_bias": True}, {}, r"q_a_proj\.bias', as config's attention_b"),
        ("deepseek_v3 yarn bias", {}, {"o_proj.bias": None}, r"must have .*o_proj\.bias"),
        ("deepseek_v3", {}, {"o_proj.bias": torch.ones(64)}, "attention_bias is false"),
        ("deepseek_v3 yarn bias", {}, {"q_b_proj.bias": torch.ones(96)}, r"q_b_proj\.bias"),
        ("deepseek_v32", {}, {"indexer.wk.bias": torch.ones(16)}, r"indexer\.wk\.bias"),
        ("deepseek_v3", {"is_causal": False}, {}, "is_causal"),
        ("deepseek_v3", {"sliding_window": 8}, {}, "sliding_window"),
        ("deepseek_v3", {"q_lora_rank": None}, {}, "q_lora_rank must be 24"),
        ("deepseek_v2 lite", {"q_lora_rank": 24}, {}, "q_lora_rank must be None"),
        ("deepseek_v3", {"num_attention_heads": 2}, {}, "num_attention_heads=2"),
        *(
            ("deepseek_v32", {name: 20}, {}, f"{name} must be")
            for name in (
                "hidden_size",
                "q_lora_rank",
                "kv_lora_rank",
                "qk_rope_head_dim",
                "qk_nope_head_dim",
                "v_head_dim",
                "index_n_heads",
                "index_head_dim",
            )
        ),
    ],
)
def test_a_setting_that_contradicts_the_tensors_is_named(load, variant, changes, tensors, pattern):
    with pytest.raises(ValueError, match=pattern):
        load(build(variant), changes, tensors)


def test_a_few_settings_leave_the_rest_to_the_tensors():
    attention = attention_layers(build("deepseek_v3 yarn bias"))[0]
    config = {"model_type": "deepseek_v2", "num_attention_heads": 4}
    assert MLAWeights.from_tensors(attention.state_dict(), config).out.bias is not None


@pytest.mark.parametrize("variant", VARIANTS | SPARSE_VARIANTS)
def test_the_rope_table_has_the_models_own_angles(variant):
    model = build(variant)
    (rotary,) = (x for name, x in model.named_modules() if name.endswith("model.rotary_emb"))
    angles = rotary(torch.zeros(1), torch.arange(50)[None])
    cos, sin = (angles.real, angles.imag) if torch.is_tensor(angles) else angles
    for config in (model.config, model.config.to_dict()):
        table = latenta.rope_table_for(config, 50)
        assert torch.equal(table, torch.cat([cos[0, :, :4], sin[0, :, :4]], 1))


def test_the_rope_table_covers_the_context_and_follows_its_length():
    config = build("deepseek_v3", rope_parameters=YARN).config
    assert latenta.rope_table_for(config).shape == (640, 8)
    dynamic = config.to_dict() | {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    short, long = (latenta.rope_table_for(dynamic, count) for count in (640, 2000))
    assert not torch.allclose(short, long[:640])
    with pytest.raises(UnsupportedError, match="'llama' is not supported"):
        latenta.rope_table_for(AutoConfig.for_model("llama"))
