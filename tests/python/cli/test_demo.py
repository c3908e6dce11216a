import json
import re

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from latenta.cli import main, sample
from models import COMMON, build, save_with_tokenizer

SHORT = ["--prompt", "Hello there", "--new-tokens", "4"]


def divergence(out):
    return float(re.search(r"KL divergence is (\S+)", out)[1])


def test_the_synthetic_model_is_said_to_be_random(capsys, kernels):
    assert main(["demo", "--synthetic", *SHORT]) == 0
    out = capsys.readouterr().out
    for text in ("are random", "11 tokens", "4 of 4 tokens", "first token", "tokens/s", "peak mem"):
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
    assert main(["demo", *question, "--new-tokens", "3"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Answer: .*Biscuit", out)
    assert "3 of 3 tokens" in out
    assert divergence(out) < 1e-8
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


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])


def drop_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.self_attn.kv_b_proj.weight"]
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")


def configure(**changes):
    def change(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


def make_llama(folder):
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **COMMON)).save_pretrained(
        folder
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, "cannot be loaded"),
        (drop_a_weight, "has no weight model.layers.1.self_attn.kv_b_proj.weight"),
        (configure(kv_lora_rank=48), "does not fit its config.json"),
        (configure(hidden_size="wide"), "hidden_size"),
        (lambda folder: (folder / "config.json").write_text("{"), "configuration of"),
        (lambda folder: (folder / "config.json").unlink(), "configuration of"),
        (lambda folder: (folder / "tokenizer.json").write_text(""), "the tokenizer of"),
        (lambda folder: [x.unlink() for x in folder.glob("tokenizer*")], "has no tokenizer"),
        (make_llama, "has no MLA attention"),
    ],
)
def test_a_broken_checkpoint_gets_a_short_error(spoil, message, tmp_path, capsys):
    save_with_tokenizer(build("youtu"), tmp_path)
    spoil(tmp_path)
    assert main(["demo", "--model", str(tmp_path)]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("latenta demo: ")
    assert message in last
