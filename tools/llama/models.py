"""Writes GGUF files: models of seeded random weights, and SmolLM2 by llama.cpp's converter."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama.programs import SOURCE, run

# A tensor's name and its shape, with the fastest axis last.
Tensors = Iterator[tuple[str, tuple[int, ...]]]

LATENT, ROPE, INDEXER_DIM = 512, 64, 128
STREAMS = 4  # DeepSeek-V4's residual streams
V4_RATIOS = (0, 4, 128)  # One layer of each kind


@dataclass(frozen=True)
class Shape:
    """The sizes of a model. The architecture is llama, deepseek2, deepseek32 or deepseek4."""

    architecture: str
    layers: int = 2
    hidden: int = 128
    vocabulary: int = 256
    heads: int = 16
    kv_heads: int = 1
    key_dim: int = 192
    value_dim: int = 128
    q_rank: int = 0
    mlp: int = 64
    experts: int = 0  # With none, the MLPs are dense.
    experts_used: int = 0
    shared_experts: int = 1
    indexer_heads: int = 0
    top_k: int = 0
    quantised: bool = False  # The matrices are Q4_0, and otherwise float32.


def _settings(shape: Shape) -> dict[str, Any]:
    settings = {
        "vocab_size": shape.vocabulary,
        "context_length": 32768,
        "block_count": shape.layers,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.mlp,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.key_dim,
        "attention.value_length": shape.value_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": ROPE,
    }
    if shape.architecture == "llama":
        return settings
    settings |= {
        "attention.q_lora_rank": shape.q_rank,
        "leading_dense_block_count": 0 if shape.experts else shape.layers,
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
        "expert_shared_count": shape.shared_experts,
        "expert_feed_forward_length": shape.mlp,
        "expert_gating_func": 1,  # Softmax
    }
    if shape.top_k:
        settings |= {
            "attention.indexer.head_count": shape.indexer_heads,
            "attention.indexer.key_length": INDEXER_DIM,
            "attention.indexer.top_k": shape.top_k,
        }
    if shape.architecture == "deepseek4":
        return settings | {
            "attention.sliding_window": 128,
            "attention.output_group_count": 1,
            "attention.output_lora_rank": shape.hidden,
            "attention.compress_ratios": list(V4_RATIOS),
            "attention.compress_rope_freq_base": 160000.0,
            "hyper_connection.count": STREAMS,
            "hyper_connection.sinkhorn_iterations": 4,
            "hyper_connection.epsilon": 1e-6,
            "hash_layer_count": 0,
            "swiglu_clamp_exp": 10.0,
            "expert_weights_scale": 1.0,
            "expert_weights_norm": True,
            "expert_gating_func": 4,  # The square root of softplus
        }
    return settings | {
        "attention.kv_lora_rank": LATENT,
        "attention.key_length": LATENT + ROPE,
        "attention.value_length": LATENT,
        "attention.key_length_mla": shape.key_dim,
        "attention.value_length_mla": shape.value_dim,
    }


def _queries(shape: Shape, layer: int) -> Tensors:
    if shape.q_rank:
        yield "attn_q_a.weight", (shape.q_rank, shape.hidden)
        yield "attn_q_a_norm.weight", (shape.q_rank,)
        yield "attn_q_b.weight", (shape.heads * shape.key_dim, shape.q_rank)
    else:
        yield "attn_q.weight", (shape.heads * shape.key_dim, shape.hidden)
    if shape.top_k and (shape.architecture != "deepseek4" or V4_RATIOS[layer] == 4):
        yield "indexer.proj.weight", (shape.indexer_heads, shape.hidden)
        yield "indexer.attn_q_b.weight", (shape.indexer_heads * INDEXER_DIM, shape.q_rank)


def _grouped_attention(shape: Shape, layer: int) -> Tensors:
    yield "attn_k.weight", (shape.kv_heads * shape.key_dim, shape.hidden)
    yield "attn_v.weight", (shape.kv_heads * shape.value_dim, shape.hidden)
    yield "attn_output.weight", (shape.hidden, shape.heads * shape.value_dim)


def _latent_attention(shape: Shape, layer: int) -> Tensors:
    yield "attn_kv_a_mqa.weight", (LATENT + ROPE, shape.hidden)
    yield "attn_kv_a_norm.weight", (LATENT,)
    yield "attn_k_b.weight", (shape.heads, LATENT, shape.key_dim - ROPE)
    yield "attn_v_b.weight", (shape.heads, shape.value_dim, LATENT)
    yield "attn_output.weight", (shape.hidden, shape.heads * shape.value_dim)
    if shape.top_k:
        yield "indexer.attn_k.weight", (INDEXER_DIM, shape.hidden)
        yield "indexer.k_norm.weight", (INDEXER_DIM,)
        yield "indexer.k_norm.bias", (INDEXER_DIM,)


def _compressor(name: str, hidden: int, ratio: int, width: int) -> Tensors:
    projected = 2 * width if ratio == 4 else width  # Groups of 4 tokens overlap.
    yield f"{name}_compressor_kv.weight", (projected, hidden)
    yield f"{name}_compressor_gate.weight", (projected, hidden)
    yield f"{name}_compressor_ape.weight", (ratio, projected)
    yield f"{name}_compressor_norm.weight", (width,)


def _mixer(name: str, hidden: int, outputs: int, scales: int) -> Tensors:
    yield f"{name}_fn.weight", (outputs, STREAMS * hidden)
    yield f"{name}_base.weight", (outputs,)
    yield f"{name}_scale.weight", (scales,)


def _compressed_attention(shape: Shape, layer: int) -> Tensors:
    yield "attn_sinks.weight", (shape.heads,)
    yield "attn_kv.weight", (shape.key_dim, shape.hidden)
    yield "attn_kv_a_norm.weight", (shape.key_dim,)
    yield "attn_output_a.weight", (shape.hidden, shape.heads * shape.key_dim)
    yield "attn_output_b.weight", (shape.hidden, shape.hidden)
    yield "exp_probs_b.bias", (shape.experts,)
    for name in ("hc_attn", "hc_ffn"):
        yield from _mixer(name, shape.hidden, (2 + STREAMS) * STREAMS, 3)
    if ratio := V4_RATIOS[layer]:
        yield from _compressor("attn", shape.hidden, ratio, shape.key_dim)
    if ratio == 4:
        yield from _compressor("indexer", shape.hidden, ratio, INDEXER_DIM)


def _mlp(suffix: str, hidden: int, width: int, *experts: int) -> Tensors:
    yield f"ffn_gate{suffix}.weight", (*experts, width, hidden)
    yield f"ffn_up{suffix}.weight", (*experts, width, hidden)
    yield f"ffn_down{suffix}.weight", (*experts, hidden, width)


def _layer(shape: Shape, layer: int) -> Tensors:
    attentions = {"llama": _grouped_attention, "deepseek4": _compressed_attention}
    yield "attn_norm.weight", (shape.hidden,)
    yield from _queries(shape, layer)
    yield from attentions.get(shape.architecture, _latent_attention)(shape, layer)
    yield "ffn_norm.weight", (shape.hidden,)
    if shape.experts:
        yield "ffn_gate_inp.weight", (shape.experts, shape.hidden)
        yield from _mlp("_exps", shape.hidden, shape.mlp, shape.experts)
        yield from _mlp("_shexp", shape.hidden, shape.mlp * shape.shared_experts)
    else:
        yield from _mlp("", shape.hidden, shape.mlp)


def _tensors(shape: Shape) -> Tensors:
    yield "token_embd.weight", (shape.vocabulary, shape.hidden)
    yield "output_norm.weight", (shape.hidden,)
    yield "output.weight", (shape.vocabulary, shape.hidden)
    if shape.architecture == "deepseek4":
        yield from _mixer("output_hc", shape.hidden, STREAMS, 1)
    for layer in range(shape.layers):
        yield from ((f"blk.{layer}.{name}", sizes) for name, sizes in _layer(shape, layer))


def _q4_0(random: np.random.Generator, sizes: tuple[int, ...]) -> NDArray[np.uint8]:
    """Blocks of a float16 scale and 32 random codes, in a matrix that keeps its input's norm."""
    count = math.prod(sizes) // 32
    blocks = np.frombuffer(bytearray(random.bytes(count * 18)), np.uint8).reshape(count, 18)
    scale = 1 / (4.6 * math.sqrt(sizes[-1]))  # The codes' standard deviation is 4.6.
    blocks.view(np.float16)[:, 0] = random.choice(np.array([-scale, scale], np.float16), count)
    return blocks.reshape(*sizes[:-1], -1)


def write_random(path: Path, shape: Shape) -> Path:
    """Writes a model that has no tokenizer. The same shape always gets the same weights."""
    sys.path.append(str(SOURCE / "gguf-py"))
    import gguf

    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, shape.architecture)
    writer.add_tokenizer_model("none")
    writer.add_token_list([f"<{token}>" for token in range(shape.vocabulary)])
    adders = {int: "add_uint32", float: "add_float32", bool: "add_bool", list: "add_array"}
    for key, value in _settings(shape).items():
        getattr(writer, adders[type(value)])(f"{shape.architecture}.{key}", value)

    random = np.random.default_rng(0)
    for name, sizes in _tensors(shape):
        # llama.cpp's quantiser leaves the router and the indexer's head weights in float32.
        if shape.quantised and len(sizes) > 1 and "gate_inp" not in name and ".proj" not in name:
            writer.add_tensor(name, _q4_0(random, sizes), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        else:
            values = random.standard_normal(sizes, np.float32)
            values /= 1 if name == "token_embd.weight" else math.sqrt(sizes[-1])
            writer.add_tensor(name, values + 1 if name.endswith("norm.weight") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)
    return path


def write_smollm2(path: Path, dtype: str) -> Path:
    """Converts SmolLM2-135M-Instruct from the hub, to `f32` or `q8_0`."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "merges.txt", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    unfinished = path.with_suffix(".part")
    converter = SOURCE / "convert_hf_to_gguf.py"
    run([sys.executable, converter, folder, "--outtype", dtype, "--outfile", unfinished])
    unfinished.replace(path)
    return path
