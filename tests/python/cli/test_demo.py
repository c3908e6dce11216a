import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from latenta.cli import main, sample
from latenta.cli.checkpoints import check_weights, load_model
from latenta.cli.common import CommandError
from models import (
    COMMON,
    SPARSE_VARIANTS,
    VARIANTS,
    WIDER_VARIANTS,
    assert_logits_close,
    build,
    save_with_tokenizer,
    tokens,
)
from saved import add, configure, drop, edit_json, remove, rewrite, truncate, write

LAYER = "model.layers.1.self_attn."
SHORT = ["--prompt", "Hello there", "--new-tokens", "4"]


def divergence(out):
    return float(re.search(r"KL divergence is (\S+)", out)[1])


def test_the_synthetic_model_is_said_to_be_random(capsys, kernels):
    assert main(["demo", "--synthetic", *SHORT]) == 0
    out = capsys.readouterr().out
    for text in ("are random", "11 tokens", "4 of 4 tokens", "first token", "tokens/s"):
        assert text in out
    assert kernels["mla_decode"] > 0


def test_without_the_hub_it_says_so_and_goes_on(run, tmp_path):
    out = run("latenta", "demo", *SHORT, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "The hub cannot be reached" in out
    assert "4 of 4 tokens" in out


def test_a_trained_model_answers(trained, tmp_path, monkeypatch, capsys, kernels):
    monkeypatch.setattr(sample, "model_folder", lambda: tmp_path / "model")
    (tmp_path / "model").symlink_to(trained[1])
    text = tmp_path / "text.txt"
    text.write_text("Anna's cat is called Biscuit.\r\nHer dog is called Rex.", "utf-8-sig")
    question = ["--text", str(text), "--question", "What is the name of Anna's cat?"]
    assert main(["demo", *question, "--new-tokens", "3", "--dtype", "float32"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Answer: .*Biscuit", out)
    assert "3 of 3 tokens" in out
    assert divergence(out) < 1e-8
    rows = re.findall(r"^ +(SmolLM2|Its MLA form).* (transformers|latenta), .* (\S+)x", out, re.M)
    assert [row[:2] for row in rows] == [
        ("SmolLM2", "transformers"),
        *[("SmolLM2", "latenta")] * 2,
        ("Its MLA form", "transformers"),
        ("Its MLA form", "latenta"),
    ]
    assert max(float(gain) for _, way, gain in rows if way == "transformers") == 1
    assert kernels["mla_decode"] > 0


def test_both_take_the_same_tokens_and_the_8_bit_cache_shows(tmp_path, capsys):
    folder = save_with_tokenizer(build("deepseek_v3"), tmp_path)
    assert main(["demo", "--model", folder, "--prompt", "w5 w6 w7", "--new-tokens", "6"]) == 0
    out = capsys.readouterr().out
    assert "Prompt: 3 tokens" in out
    assert "6 of 6 tokens" in out
    assert "random" not in out
    assert divergence(out) < 1e-9
    assert main(["demo", "--model", folder, "--cache-quant", "fp8", "--new-tokens", "60"]) == 0
    out = capsys.readouterr().out
    assert "fit this model's context" in out
    assert 1e-6 < divergence(out) < 0.05  # Texts that had parted would differ by about 1.


def make_olmo(folder):
    AutoModelForCausalLM.from_config(AutoConfig.for_model("olmo", **COMMON)).save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, "model.safetensors of"),
        (drop(f"{LAYER}kv_b_proj.weight"), f"has no weight {LAYER}kv_b_proj.weight"),
        (add({f"{LAYER}o_proj.bias": torch.ones(64)}), f"holds {LAYER}o_proj.bias"),
        (add({f"{LAYER}q_norm.weight": torch.ones(24)}), f"holds {LAYER}q_norm.weight"),
        (configure(kv_lora_rank=48), "does not fit its config.json"),
        (configure(vocab_size=10**12), "does not fit its config.json"),
        (configure(num_hidden_layers=10**12), "num_hidden_layers must be at most"),
        (configure(hidden_size="wide"), "hidden_size"),
        (configure(model_type="own", auto_map={"AutoConfig": "own.Config"}), "'own' in config"),
        (write("config.json", "{"), "config.json of"),
        (remove("config.json"), "has no config.json"),
        (write("generation_config.json", "{"), "generation_config.json of"),
        (configure(sliding_window="none"), "transformers cannot run"),
        (write("chat_template.jinja", "{% if"), "the chat template of"),
        (write("tokenizer.json", ""), "the tokenizer of"),
        (remove("tokenizer.json"), "it has none of tokenizer.json"),
        (remove("tokenizer*"), "has no tokenizer"),
        (make_olmo, "has no MLA attention"),
    ],
)
def test_a_broken_checkpoint_gets_a_short_error(spoil, message, tmp_path, capsys):
    save_with_tokenizer(build("youtu"), tmp_path)
    spoil(tmp_path)
    assert main(["demo", "--model", str(tmp_path)]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("latenta demo: ")
    assert message in last


def test_a_checkpoints_generation_settings_leave_the_comparison_as_it_is(tmp_path, capsys, kernels):
    folder = save_with_tokenizer(build("youtu"), tmp_path)
    settings = {"do_sample": True, "num_return_sequences": 2, "stop_strings": ["w9"]}
    edit_json(tmp_path / "generation_config.json", use_cache=False, **settings)
    assert main(["demo", "--model", folder, "--prompt-tokens", "5", "--new-tokens", "3"]) == 0
    assert "3 of 3 tokens" in capsys.readouterr().out
    assert kernels["mla_decode"] > 0


def test_kimi_k2_runs_with_its_experts(tmp_path, capsys, kernels):
    folder = save_with_tokenizer(model := build("deepseek_v3"), tmp_path)
    configure(model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})(tmp_path)
    torch.testing.assert_close(load_model(folder).state_dict(), model.state_dict())
    assert main(["demo", "--model", folder, "--prompt", "w5 w6 w7", "--new-tokens", "3"]) == 0
    assert "3 of 3 tokens" in capsys.readouterr().out
    assert kernels["mla_decode"] > 0


@pytest.mark.parametrize(
    "variant", [x for x in VARIANTS | SPARSE_VARIANTS | WIDER_VARIANTS if " " not in x]
)
def test_the_commands_load_every_family_beside_an_mtp_layer(variant, tmp_path):
    (model := build(variant)).save_pretrained(tmp_path)
    add({"model.layers.9.self_attn.o_proj.weight": torch.ones(64, 48)})(tmp_path)
    ids = tokens(1, 5)
    assert_logits_close(load_model(str(tmp_path))(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("experts.3.down_proj", "does not fit its config.json: .*experts.down_proj"),
        ("experts.3.up_proj", "does not fit its config.json: .*experts.gate_up_proj"),
        ("o_proj.weight_scale_inv", "has no weight .*o_proj.weight_scale_inv"),
    ],
)
def test_fp8_weights_are_checked_without_being_loaded(pattern, message, tmp_path):
    def quantised(tensors):
        names = [name for name in tensors if re.search("o_proj|experts", name)]
        codes = {name: tensors[name].to(torch.float8_e4m3fn) for name in names}
        return tensors | codes | {f"{name}_scale_inv": torch.ones(1, 1) for name in names}

    build("deepseek_v3").save_pretrained(tmp_path)
    rewrite(quantised)(tmp_path)
    with pytest.raises(CommandError):  # transformers would take the codes for the weights.
        check_weights(str(tmp_path))
    configure(quantization_config={"quant_method": "fp8"})(tmp_path)
    check_weights(str(tmp_path))
    rewrite(lambda old: {name: x for name, x in old.items() if pattern not in name})(tmp_path)
    with pytest.raises(CommandError, match=message):
        check_weights(str(tmp_path))


def test_packed_weights_cannot_hide_a_config_that_is_far_too_large(tmp_path):
    build("youtu").save_pretrained(tmp_path)
    configure(quantization_config={"quant_method": "gptq", "bits": 4})(tmp_path)
    check_weights(str(tmp_path))
    configure(vocab_size=12_000_000)(tmp_path)
    with pytest.raises(CommandError, match=r"does not fit its config\.json"):
        check_weights(str(tmp_path))
