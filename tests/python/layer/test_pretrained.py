"""`MLAWeights.from_pretrained` gives the layer that transformers loads, or names what is wrong."""

import json
import re
import shutil
import sys
from dataclasses import fields, is_dataclass

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    modeling_utils,
)

from latenta import Fp8Projection, MLAWeights
from latenta.models.families import FAMILIES, home_of
from models import SPARSE_VARIANTS, VARIANTS, WIDER_VARIANTS, attention_layers, build
from saved import add, configure, drop, edit_json, remove, rename, tensors_in, truncate, write

ALL = VARIANTS | SPARSE_VARIANTS | WIDER_VARIANTS
LAYER = "model.layers.1.self_attn."
INDEX = "model.safetensors.index.json"


def assert_same(ours, stock):
    if is_dataclass(stock):
        for field in fields(stock):
            if field.name != "source":
                assert_same(getattr(ours, field.name), getattr(stock, field.name))
    elif isinstance(stock, tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(stock):
        torch.testing.assert_close(ours, stock, atol=0, rtol=0)
    else:
        assert ours == (pytest.approx(stock) if isinstance(stock, float) else stock)


def assert_loads(model, folder, layer=1, **options):
    stock = MLAWeights.from_module(attention_layers(model)[layer])
    assert_same(MLAWeights.from_pretrained(folder, layer, **options), stock)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model, folder = build("deepseek_v3"), tmp_path_factory.mktemp("original")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture
def model(original):
    return original[0]


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "model")


def add_mtp_layers(folder, count):
    """Other values for the last attention, under the names that published MTP layers have."""
    tensors = tensors_in(folder)
    last = max(name for name in tensors if re.search("kv_b_proj|wkv_b", name))
    start, word, number = re.match(r"(.*?)(layers|blocks)\.(\d+)\.", last).groups()
    extra = {
        name.replace(f"{word}.{number}.", place): -x
        for name, x in tensors.items()
        for place in ("mtp.layers.0.", "mtp_layers.0.", f"{word}.{count}.")
        if name.startswith(f"{start}{word}.{number}.")
    }
    save_file(extra, folder / "model-mtp.safetensors")
    homes = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map=homes | dict.fromkeys(extra, "model-mtp.safetensors"))


def test_the_round_trips_cover_every_family():
    assert {home_of(model_type) for model_type, _ in ALL.values()} == FAMILIES.keys()


@pytest.mark.parametrize("variant", ALL)
def test_every_family_loads_as_it_was_saved(variant, tmp_path):
    model = build(variant, rms_norm_eps=1e-3)
    model.save_pretrained(tmp_path / "whole")
    assert_loads(model, tmp_path / "whole")

    model.save_pretrained(shards := tmp_path / "shards", max_shard_size="50KB")
    add_mtp_layers(shards, model.config.get_text_config().num_hidden_layers)
    count = len(attention_layers(model))
    for layer in range(count):
        assert_loads(model, shards, layer)
    with pytest.raises(ValueError, match=f"layer must be below {count}, .* config.json"):
        MLAWeights.from_pretrained(shards, count)


@pytest.mark.parametrize("variant", ["axk2", "bailing_hybrid", "hy_v4_vl", "mistral_large4"])
def test_families_that_rename_their_tensors_load_under_either_name(variant, tmp_path):
    model = build(variant)
    model.save_pretrained(tmp_path / "modules", save_original_format=False)
    assert_loads(model, tmp_path / "modules")
    model.base_model.save_pretrained(tmp_path / "base")
    assert_loads(model, tmp_path / "base")

    model.save_pretrained(tmp_path)
    tensors, config = tensors_in(tmp_path), json.loads((tmp_path / "config.json").read_text())
    first = min(name for name in tensors if re.search("kv_b_proj|wkv_b", name))
    loaded = MLAWeights.from_tensors(tensors, config, prefix=first.rsplit(".", 2)[0])
    assert_same(loaded, MLAWeights.from_module(attention_layers(model)[0]))


def add_other_saves(folder):
    other = build("deepseek_v3", seed=1)
    other.save_pretrained(folder.parent / "other", max_shard_size="50KB")
    shutil.copytree(folder.parent / "other", folder, dirs_exist_ok=True)  # With their index
    for name in ("model.ema.safetensors", "model_old.safetensors"):
        save_file(tensors_in(folder.parent / "other"), folder / name)


def as_bin(folder):
    torch.save(tensors_in(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def name_the_file(folder):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    edit_json(folder / "config.json", transformers_weights="weights.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        add_other_saves,
        as_bin,
        name_the_file,
        rename(lambda name: name.removeprefix("model.")),
        add({f"{LAYER}rotary_emb.inv_freq": torch.ones(4), f"{LAYER}k_scale": torch.ones(1)}),
        configure(architectures=None),
        configure(architectures=["DeepseekV3Model"]),
        configure(architectures=["LlamaForCausalLM"]),
        configure(architectures=["Own"], auto_map={"AutoConfig": "own.Config"}),
        configure(model_type="kimi_k2"),
        configure(attn_implementation="flash_attention_2", dtype="bfloat16"),
    ],
)
def test_what_transformers_loads_gives_the_same_layer(change, model, folder):
    change(folder)
    assert_loads(model, folder)


def test_a_place_may_be_given_as_to_transformers(model, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_loads(model, "~/model")
    build("deepseek_v3", seed=1).save_pretrained(folder)
    model.save_pretrained(folder, variant="ema", max_shard_size="50KB")
    assert_loads(model, folder.parent, subfolder="model", variant="ema")


def test_the_weights_outlive_their_file(model, folder):
    as_bin(folder)
    loaded, file = MLAWeights.from_pretrained(folder, 1), folder / "pytorch_model.bin"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_same(loaded, MLAWeights.from_module(attention_layers(model)[1]))


def test_projections_of_several_dtypes_are_not_rounded(model, folder):
    stock = MLAWeights.from_module(attention_layers(model)[1])
    add({f"{LAYER}o_proj.weight": stock.out.weight.bfloat16()})(folder)
    loaded = MLAWeights.from_pretrained(folder, 1)
    assert_same(loaded.out.weight, stock.out.weight.bfloat16().float())
    assert_same(loaded.kv_up, stock.kv_up)


def test_a_base_models_fp8_weights_keep_their_scales(folder):
    codes, scale = torch.ones(64, 48).to(torch.float8_e4m3fn), torch.full((1, 1), 0.25)
    power = scale.to(torch.float8_e8m0fnu)
    add({f"{LAYER}o_proj.weight": codes, f"{LAYER}o_proj.weight_scale_inv": power})(folder)
    rename(lambda name: name.removeprefix("model."))(folder)
    configure(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})(folder)
    assert_same(MLAWeights.from_pretrained(folder, 1).out, Fp8Projection(codes, scale))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "there is no folder '.*model'"),
        (remove("config.json"), "has no config.json"),
        (remove("model.safetensors"), "no file named model.safetensors"),
        (truncate, "model.safetensors of .* cannot be loaded"),
        (write("config.json", "{\n,"), "config.json .* line 2"),
        (write("config.json", "\ufeff{}"), "config.json .* BOM"),
        (write("config.json", "{}"), "config.json .* model_type must be"),
        (write("adapter_config.json", "{}"), "PEFT adapter"),
        (configure(model_type="own"), "'own' in config.json"),
        (configure(model_type="llama"), "'llama' is not supported"),
        (configure(num_hidden_layers=10**7), "config.json .* num_hidden_layers must be at most"),
        (configure(kv_lora_rank=48), "kv_lora_rank must be 40"),
        (drop(f"{LAYER}q_a_proj.weight"), f"has no weight {LAYER}q_a_proj.weight"),
        (rename(lambda name: f"_orig_mod.{name}"), "does not take _orig_mod.model.layers.1"),
        (add({f"{LAYER}o_proj.lora_A.weight": torch.ones(2, 48)}), "o_proj.lora_A.weight"),
        (add({"layers.1.self_attn.o_proj.weight": torch.ones(64, 48)}), "o_proj.weight twice"),
        (rename(lambda name: name.replace("o_proj.weight", "o_proj.qweight")), "AWQ or GPTQ"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(spoil, message, folder):
    spoil(folder)
    with pytest.raises((OSError, ValueError), match=f"^MLAWeights.from_pretrained: .*{message}"):
        MLAWeights.from_pretrained(folder, 1)


def test_each_missing_shard_is_named(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    for shard in shards:
        moved = shard.rename(tmp_path / "model-moved.safetensors")
        with pytest.raises(FileNotFoundError, match=f"lacks the shard {shard.name}"):
            MLAWeights.from_pretrained(tmp_path, 0)
        moved.rename(shard)
    (tmp_path / INDEX).write_text("{}")
    with pytest.raises(ValueError, match=r"index .* 'weight_map' is missing"):
        MLAWeights.from_pretrained(tmp_path, 0)


def test_a_distributed_checkpoint_is_not_passed_over(folder):
    if not hasattr(modeling_utils, "get_distributed_checkpoint_dir"):
        pytest.skip("this release of transformers passes over distributed checkpoints too")
    save_file(tensors_in(folder), folder / "shard-00001-model-00001-of-00001.safetensors")
    with pytest.raises(ValueError, match="holds a distributed checkpoint"):
        MLAWeights.from_pretrained(folder, 0)


def test_wrong_arguments_are_named(folder):
    with pytest.raises(NotADirectoryError, match="is a file; give the folder"):
        MLAWeights.from_pretrained(folder / "model.safetensors", 0)
    with pytest.raises(TypeError, match="checkpoint must be a str or a Path"):
        MLAWeights.from_pretrained(None, 0)
    with pytest.raises(ValueError, match="layer must be at least 0"):
        MLAWeights.from_pretrained(folder, -1)
    with pytest.raises(ValueError, match="revision must be None"):
        MLAWeights.from_pretrained(folder, 0, revision="v2")
    with pytest.raises(TypeError, match="config must be a transformers configuration"):
        MLAWeights.from_tensors(tensors_in(folder), folder / "config.json", prefix=LAYER)
    with pytest.raises(ValueError, match="no name that starts with prefix"):
        MLAWeights.from_tensors(tensors_in(folder), AutoConfig.from_pretrained(folder), prefix="x")


def test_transformers_loads_kimi_k2_with_its_experts(model, folder):
    configure(model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})(folder)
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in tensors_in(folder)
    assert type(AutoConfig.from_pretrained(folder)) is DeepseekV3Config
    for kind in (AutoModelForCausalLM, DeepseekV3ForCausalLM):
        torch.testing.assert_close(kind.from_pretrained(folder).state_dict(), model.state_dict())
    with pytest.raises(OSError, match=r"own\.py"):  # Whoever asks for its own code gets that.
        AutoConfig.from_pretrained(folder, trust_remote_code=True)


@pytest.mark.build
@pytest.mark.parametrize("first", ["AutoConfig", "DeepseekV3Config", "DeepseekV3ForCausalLM"])
def test_kimi_k2_is_known_whatever_is_imported_first(first, folder, run):
    configure(model_type="kimi_k2")(folder)
    script = f"""
import latenta
from transformers import {first}
from transformers import AutoConfig
assert AutoConfig.from_pretrained("{folder}").model_type == "deepseek_v3"
from transformers import DeepseekV3ForCausalLM
_, report = DeepseekV3ForCausalLM.from_pretrained("{folder}", output_loading_info=True)
assert not report["missing_keys"]
"""
    run(sys.executable, "-c", script)
