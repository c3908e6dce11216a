import os
import signal
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import latenta
from latenta.cli import convert as command
from latenta.cli import main, sample
from latenta.cli.common import open_console
from latenta.models.conversion import convert
from latenta.models.synthetic import Random
from models import VOCABULARY, assert_logits_close, save_with_tokenizer, tokens
from saved import add, configure, drop, edit_json, remove, tensors_in, truncate, write

pytestmark = pytest.mark.usefixtures("no_grad")

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}


def source(model_type="llama", heads=6, key_heads=2, dtype=torch.float32, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 256, "head_dim": 8}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **sizes | deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    Random(dtype).fill(model)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key_heads": 1},
        {"heads": 4, "key_heads": 4},
        {"heads": 10, "key_heads": 5, "head_dim": 22, "hidden_size": 50},
        {"heads": 3, "key_heads": 3, "head_dim": 80, "tie_word_embeddings": True},
        {"attention_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1},
        {"model_type": "qwen2"},
        {"model_type": "mistral", "sliding_window": None},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3, **SHORT}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, **SHORT}},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ],
    ids=str,
)
def test_the_result_computes_the_same(options, tmp_path, capsys, kernels):
    model, ids = source(dtype=torch.bfloat16, **options), tokens(2, 70)
    model.save_pretrained(tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "new" / "out")]) == 0
    assert "Largest logit error" in capsys.readouterr().out
    converted = AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "out")
    assert (converted.config.model_type, converted.dtype) == ("deepseek_v3", torch.bfloat16)
    expected = model.float()(ids).logits
    assert_logits_close(converted.float()(ids).logits, expected)
    assert_logits_close(latenta.enable(converted)(ids).logits, expected)
    assert kernels["mla_preprocess"] == 2
    assert [x.name for x in (tmp_path / "new").iterdir()] == ["out"]


@pytest.mark.parametrize("rope", [{}, {"rope_type": "yarn", "factor": 8.0, **SHORT}])
def test_moved_pairs_only_stop_turning(rope):
    model, ids = source("qwen2", rope_parameters={"rope_theta": 100.0} | rope), tokens(2, 70)
    converted = convert(model, nope_pairs=2)
    weights = latenta.MLAWeights.from_module(converted.model.layers[0].self_attn)
    assert weights.w_uk.count_nonzero() == 6 * 4
    assert (converted(ids).logits - model(ids).logits).abs().max() > 0.1
    model.model.rotary_emb.inv_freq[-2:] = 0
    assert_logits_close(converted(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"model_type": "qwen3"}, [], "model_type 'qwen3'"),
        ({"mlp_bias": True}, [], "mlp_bias"),
        ({"model_type": "mistral", "sliding_window": 16}, [], "sliding_window"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, [], "rope_type 'dynamic'"),
        ({}, ["--nope-pairs", "4"], "nope_pairs must be below a head's 4"),
    ],
)
def test_what_has_no_exact_form_is_named(options, flags, message, tmp_path, capsys):
    source(**options).save_pretrained(tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "out"), *flags]) == 1
    assert message in capsys.readouterr().err
    assert [x.name for x in tmp_path.iterdir()] == ["source"]


def test_nothing_is_written_over_or_left_half_done(tmp_path, capsys):
    model = source()
    model.model.layers[0].self_attn.v_proj.weight.mul_(1e4)  # No constant outweighs these.
    model.save_pretrained(tmp_path / "source")
    assert main(["convert", *[str(tmp_path / "source")] * 2]) == 1
    assert "OUT must be a new or empty folder" in capsys.readouterr().err
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "out")]) == 1
    assert "has no exact form" in capsys.readouterr().err
    assert [x.name for x in tmp_path.iterdir()] == ["source"]


@pytest.fixture
def saved(tmp_path):
    return Path(save_with_tokenizer(source(), tmp_path / "source"))


def run_convert(saved, out):
    return main(["convert", str(saved), str(out), "--check-tokens=16"])


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


@pytest.mark.parametrize(
    ("stored", "norm", "stated", "expected"),
    [
        (torch.float32, torch.float32, "bfloat16", torch.float32),
        (torch.bfloat16, torch.float32, "bfloat16", torch.float32),
        (torch.bfloat16, torch.bfloat16, "float16", torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, "float32", torch.float32),
        (torch.float16, torch.bfloat16, None, torch.float32),
    ],
)
def test_no_weight_is_rounded_whatever_the_config_says(stored, norm, stated, expected, tmp_path):
    source(dtype=stored).save_pretrained(saved := tmp_path / "source")
    extra = {"model.norm.weight": torch.linspace(0.5, 1.5, 48).to(norm)}
    add(extra | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})(saved)
    configure(dtype=stated)(saved)
    assert run_convert(saved, tmp_path / "out") == 0
    converted = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert converted.dtype == expected
    exact, ids = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32), tokens(1, 20)
    assert torch.equal(converted.model.norm.weight.float(), extra["model.norm.weight"].float())
    assert_logits_close(converted.float()(ids).logits, exact(ids).logits)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (configure(num_hidden_layers=10**12), "config.json of"),
        (configure(vocab_size=10**12), "does not fit its config.json"),
        (configure(max_position_embeddings=-1), "max_position_embeddings must be at least 1"),
        (configure(num_key_value_heads=4), "num_key_value_heads must divide"),
        (configure(num_hidden_layers=3), "has no weight model.layers.2."),
        (configure(num_hidden_layers=1), "holds model.layers.1."),
        (add({"model.layers.0.self_attn.q_proj.bias": torch.ones(48)}), "q_proj.bias"),
        (
            add({"lm_head.weight": torch.ones(VOCABULARY, 48).char()}),
            "lm_head.weight in torch.int8",
        ),
        (add({"model.norm.weight": torch.full([48], torch.nan)}), "not finite"),
        (drop("lm_head.weight"), "has no weight lm_head.weight"),
        (write("generation_config.json", '{"eos_token_id": 5,}'), "generation_config.json of"),
        (write("adapter_config.json", "{}"), "PEFT adapter"),
    ],
)
def test_a_source_that_would_lose_something_is_refused(spoil, message, saved, capsys):
    spoil(saved)
    assert run_convert(saved, saved.parent / "new" / "out") == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert names_in(saved.parent) == ["source"]


def test_templates_and_generation_settings_carry_over(saved, tmp_path):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "w3"}
    AutoTokenizer.from_pretrained(saved, chat_template=templates).save_pretrained(saved)
    (saved / "chat_template.json").write_text('{"chat_template": "w4"}')
    edit_json(saved / "generation_config.json", temperature=0.6, eos_token_id=[5, 6])
    out = tmp_path / "out"
    assert run_convert(saved, out) == 0
    assert names_in(out) == names_in(saved)
    assert AutoTokenizer.from_pretrained(out).chat_template == templates
    settings = AutoModelForCausalLM.from_pretrained(out).generation_config
    assert (settings.temperature, settings.eos_token_id) == (0.6, [5, 6])


@pytest.mark.parametrize("name", [".", "../link"])
def test_an_empty_folder_stays_the_same_folder(name, saved, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    before = out.stat()
    assert run_convert(saved, name) == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert names_in(Path()) == names_in(tmp_path / "link") == names_in(saved)


@pytest.mark.parametrize("name", ["empty", "new/out"])
def test_nothing_is_left_after_sigterm(name, saved, tmp_path, monkeypatch):
    def terminate(_):
        assert list(tmp_path.rglob(".latenta-*/model/model.safetensors"))
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)

    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(command, "_sizes", terminate)
    with pytest.raises(SystemExit, match="143"):
        run_convert(saved, tmp_path / name)
    assert (names_in(tmp_path), names_in(tmp_path / "empty")) == (["empty", "source"], [])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_demos_model_is_made_once_and_again_if_damaged(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sample, "SOURCE", str(saved))
    monkeypatch.setattr(sample, "NOPE_PAIRS", 1)
    monkeypatch.setattr(sample, "model_folder", lambda: tmp_path / "cached")

    def made(_=None):
        with torch.no_grad():
            return tensors_in(command.sample_model(open_console()))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(made, range(2))
    torch.testing.assert_close(first, second)
    assert capsys.readouterr().out.count("Converting") == 1
    for spoil in (remove("*"), remove("tokenizer*"), truncate):
        spoil(tmp_path / "cached")
        torch.testing.assert_close(made(), first)
        assert "Converting" in capsys.readouterr().out


def test_the_trained_model_generates_its_own_tokens_on_latenta(trained, kernels):
    original, folder = trained
    model = latenta.enable(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    config, tokenizer = model.config, AutoTokenizer.from_pretrained(folder, padding_side="left")
    widths = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
    assert widths == (256, 192, 64)
    assert torch.equal(
        model.model.rotary_emb.inv_freq, original.model.rotary_emb.inv_freq.repeat(3)
    )
    questions = ["What is the capital of France?", "Explain in two sentences why the sky is blue."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    options = {**inputs, "max_new_tokens": 40, "do_sample": False}
    ours = model.generate(**options)
    assert torch.equal(ours, original.generate(**options))
    assert "Paris" in tokenizer.decode(ours[0])
    assert kernels["mla_decode"] >= 30 * 20
