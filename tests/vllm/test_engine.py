"""The whole engine, with and without the plugin, against transformers. `make test-vllm` runs it."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from v4_checkpoints import save_v4, v4

from checkpoints import model_of
from models import save_with_tokenizer, tokens

SHARED = tokens(70, seed=9).tolist()
PROMPTS = [
    SHARED + tokens(130).tolist(),
    [5],
    tokens(33, seed=1).tolist(),
    tokens(90, seed=2).tolist(),
    SHARED + tokens(100, seed=3).tolist(),
]
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
DRAFTS["prompt_lookup_max"] = 2
WHOLE = {"mla_preprocess", "mla_decode", "varlen_attention", "project"}


def environment(folder):
    return os.environ | {
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "HF_HUB_OFFLINE": "1",
    }


@pytest.fixture
def generate(tmp_path):
    def run(model, switch, prompts=PROMPTS, **options):
        folder, result = tmp_path / "model", tmp_path / "result.json"
        if not folder.exists():
            is_v4 = model.config.model_type == "deepseek_v4"
            save_v4(model, folder) if is_v4 else model.save_pretrained(folder)
        settings = {"dtype": str(model.dtype).removeprefix("torch."), "max_num_seqs": 3} | options
        arguments = [folder, json.dumps(prompts), json.dumps(settings), result]
        ranks = str(int("tensor_parallel_size" in options))
        variables = {"LATENTA_VLLM": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": ranks}
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("engine.py"), *arguments],
            env=environment(tmp_path) | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout[-6000:]
        return json.loads(result.read_text()) | {"log": done.stdout}

    return run


@torch.no_grad()
def errors(model, result, prompts=PROMPTS):
    """Of each generated token's log-probability, against transformers in float32."""
    dtype, found = model.dtype, []
    for prompt, sequence in zip(prompts, result["sequences"], strict=True):
        ids = torch.tensor([prompt + sequence["tokens"]])
        exact = model.float()(input_ids=ids).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        found.append(
            exact.gather(1, ids[:, len(prompt) :].T)[:, 0] - torch.tensor(sequence["logprobs"])
        )
    model.to(dtype)
    return torch.cat(found).abs()


@pytest.mark.parametrize("variant", ["deepseek_v3", "deepseek_v2 lite"])
def test_log_probabilities_match_stock_vllm_and_transformers(generate, variant):
    model = model_of(variant, torch.float32)
    stock, ours = generate(model, ""), generate(model, "1")
    assert not stock["kernels"]
    assert "LatentaMLA" not in stock["classes"]
    assert {"LatentaMLA", "WholeAttention"} <= set(ours["classes"])
    assert set(ours["kernels"]) >= WHOLE
    assert ours["log"].count("latenta replaces MLA's decode, prefill") == 1
    for theirs, own in zip(stock["sequences"], ours["sequences"], strict=True):
        assert own["tokens"] == theirs["tokens"]
        assert own["logprobs"] == pytest.approx(theirs["logprobs"], abs=3e-4)
    assert errors(model, ours).max() < 3e-4


@pytest.mark.parametrize(
    ("switch", "kernels"),
    [("prefill", {"varlen_attention"}), ("decode", {"mla_decode", "write_cache", "bmm_transpose"})],
)
def test_prefill_and_decode_switch_separately(generate, switch, kernels):
    model = model_of("deepseek_v3", torch.float32)
    result = generate(model, switch)
    assert set(result["kernels"]) == kernels
    assert errors(model, result).max() < 3e-4


def test_chunked_prefill_prefix_caching_and_any_width(generate):
    model = model_of("deepseek_v3", torch.float32, kv_lora_rank=200, qk_rope_head_dim=24)
    result = generate(model, "1", max_num_batched_tokens=64, block_size=32)
    assert result["sequences"][4]["cached"] == 64
    assert result["kernels"]["merge_states"] > 0
    assert errors(model, result).max() < 3e-4


def test_a_compiled_model_does_not_take_the_stock_graph_from_the_cache(generate):
    model = model_of("deepseek_v3", torch.bfloat16)
    stock, ours = (generate(model, switch, enforce_eager=False) for switch in ("0", "1"))
    assert set(ours["kernels"]) >= WHOLE
    assert errors(model, ours).mean() < 1.5 * errors(model, stock).mean()


def test_tensor_parallel_ranks(generate):
    model = model_of("deepseek_v3", torch.float32)
    result = generate(model, "1", tensor_parallel_size=2)
    assert set(result["kernels"]) >= WHOLE
    assert errors(model, result).max() < 3e-4


def test_speculative_decoding(generate):
    model = model_of("deepseek_v3", torch.float32)
    result = generate(model, "1", speculative_config=DRAFTS)
    assert errors(model, result).max() < 3e-4


def test_the_fp8_cache(generate):
    model = model_of("deepseek_v3", torch.bfloat16)
    assert errors(model, generate(model, "1", kv_cache_dtype="fp8_ds_mla")).mean() < 0.08


@pytest.mark.parametrize("variant", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_models(generate, variant, fp8_indexer_keys):
    model = model_of(variant, torch.float32)
    result = generate(model, "1", max_num_batched_tokens=128)
    assert set(result["kernels"]) >= {"index_scores", "topk_indices", "sparse_mla"}
    assert errors(model, result).max() < 3e-4


# The last finds the first one's page in the cache, and the second closes a group as it decodes.
LONG = tokens(270, seed=4).tolist()
V4_PROMPTS = [LONG + SHARED, tokens(125).tolist(), [5], PROMPTS[3], LONG + PROMPTS[2]]


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 96},
        {"tensor_parallel_size": 2},
        {"enforce_eager": False},
        {"speculative_config": DRAFTS},
    ],
    ids=["chunked", "two ranks", "compiled", "speculative"],
)
def test_deepseek_v4(generate, options):
    model = v4(torch.float32)
    result = generate(model, "1", V4_PROMPTS, kv_cache_memory_bytes=256 << 20, **options)
    assert "LatentaCompressedAttention" in result["classes"]
    assert set(result["kernels"]) >= {"compress", "index_scores", "sparse_mla"}
    assert result["sequences"][4]["cached"] == 256
    assert errors(model, result, V4_PROMPTS).max() < 3e-4


def test_deepseek_v4_in_its_fp8_cache(generate):
    model = v4(torch.bfloat16)
    result = generate(model, "1", V4_PROMPTS, max_num_batched_tokens=96)
    assert "fp8_ds_mla" in result["log"]
    assert errors(model, result, V4_PROMPTS).median() < 0.15


def test_the_documented_server_answers_chats(tmp_path):
    model = model_of("deepseek_v3", torch.float32)
    folder, log = save_with_tokenizer(model, tmp_path / "model"), tmp_path / "log"
    Path(folder, "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    module = "vllm.entrypoints.openai.api_server"
    assert f"python -m {module} --model" in (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 --enforce-eager"
    flags += f" --kv-cache-memory-bytes {64 << 20} --gpu-memory-utilization 0.1"
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def words(ids):
        return " ".join(f"w{i}" for i in ids)

    def chat(prompt):
        messages = [{"role": "user", "content": words(prompt)}]
        options = {"model": folder, "temperature": 0, "max_tokens": 6}
        return client.chat.completions.create(messages=messages, **options).choices[0].message

    command = [sys.executable, "-m", module, "--model", folder, *flags.split()]
    variables = environment(tmp_path) | {"LATENTA_VLLM": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, env=variables, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in (text := log.read_text()):
            assert server.poll() is None, text[-6000:]
            assert time.monotonic() < deadline, text[-6000:]
            time.sleep(1)
        with ThreadPoolExecutor() as pool:
            answers = [x.content.split() for x in pool.map(chat, PROMPTS)]
    finally:
        server.terminate()
        server.wait()
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert answer == words(ids[0, len(prompt) :].tolist()).split()
    assert "latenta replaces MLA's decode, prefill" in text
    assert "to be disabled" not in text
