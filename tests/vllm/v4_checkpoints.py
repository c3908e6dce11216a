"""Small seeded checkpoints of DeepSeek-V4 and V4.1, with the names and keys of published ones."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from latenta import Candidates, CompressorWeights
from latenta.models.synthetic import CompressedShape, Random, v4_model

SHAPE = CompressedShape(128, 128, 4, 512, 64, 2, 128, window=40, index_heads=24, index_head=128)
KINDS = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
TOP_K = 12
YARN = {"factor": 4.0, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}
QUANTISED = ("wq_a", "wq_b", "wkv", "wo_a", "wo_b", "indexer.wq_b")


def v4(dtype, rates=(0, 4, 128, 4)):
    settings = {"index_topk": TOP_K, "max_position_embeddings": 1024, "moe_intermediate_size": 64}
    settings["rope_parameters"] = YARN | {"rope_type": "yarn"}
    settings |= {"n_routed_experts": 4, "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"]}
    model = v4_model(SHAPE, [KINDS[x] for x in rates], dtype, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            parameter.detach().copy_(Random(seed=len(name)).normal(*parameter.shape))
    experts = torch.rand(256, 4, generator=Random().generator).topk(2).indices
    model.model.layers[0].mlp.gate.tid2eid.copy_(experts)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.copy_(torch.tensor([0.2, 0, -0.2, 0.1]))
    return model


def published_config(model):
    config = model.config.to_dict()
    rates = [config["compress_rates"].get(x, 0) for x in config["layer_types"]]
    for name in ("compress_rates", "layer_types", "mlp_layer_types", "rope_parameters"):
        del config[name]
    del config["partial_rotary_factor"]
    config |= {"compress_ratios": rates, "num_hash_layers": 1, "topk_method": "noaux_tc"}
    return config | {"rope_scaling": YARN | {"type": "yarn"}}


def save_v4(model, folder):
    model.save_pretrained(folder)
    tensors = {}
    for saved, tensor in load_file(folder / "model.safetensors").items():
        name = saved.removeprefix("model.").replace("hc_head.hc_", "hc_head_")
        tensors[name.replace("embed_tokens", "embed").replace(".attn.norm", ".attn.kv_norm")] = (
            tensor
        )
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(published_config(model)))
    return tensors


def in_blocks_of_fp8(tensors, block):
    """The same attention with scales that are powers of two, and the values that it then has."""
    stored, values = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if name.endswith(tuple(f".attn.{x}.weight" for x in QUANTISED)):
            blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
            shifts = torch.randint(4, blocks.shape[::2], generator=Random().generator)
            scale = (blocks.abs().amax((1, 3)) / 448).log2().ceil().add(shifts).exp2()
            codes = (blocks / scale[:, None, :, None]).to(torch.float8_e4m3fn)
            stored[name] = codes.view_as(weight)
            stored[name.removesuffix("weight") + "scale"] = scale.to(torch.float8_e8m0fnu)
            values[name] = (
                (codes.float() * scale[:, None, :, None]).view_as(weight).to(weight.dtype)
            )
    return stored, values


V4_1 = {
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1],
    "num_hidden_layers": 7,
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_block_size": 8,
    "candidate_topk_blocks": 3,
}


def v4_1_layers(dtype):
    """The layers that `V4_1` describes."""
    random = Random(dtype)

    def layer(rate, has_indexer=False, is_source=False, candidates=None):
        weights = random.compressed(SHAPE, rate, TOP_K if rate else None)
        indexer = weights.indexer._replace(compressor=None) if has_indexer else None
        compressor = None
        if is_source:
            gates = random.matrix(512, 128) if rate > 1 else None
            compressor = CompressorWeights(
                random.matrix(512, 128), gates, None, random.head_norm(512)
            )
            indexer = indexer._replace(k=random.matrix(128, 512), k_norm=random.head_norm(128))
        own = {"compressor": compressor, "indexer": indexer, "candidates": candidates}
        return replace(weights, head_eps=None, **own)

    first = [layer(0), layer(2, True, True), layer(2), layer(1, True, True, Candidates(8, 3, True))]
    return [*first, layer(1), layer(1, True, candidates=Candidates(8, 3)), layer(1)]


_NAMES = {"q_down": "wq_a", "q_up": "wq_b", "kv": "wkv", "out_down": "wo_a", "out_up": "wo_b"}
_NAMES |= {"compressor.values": "compressor.wkv", "compressor.gates": "compressor.wgate"}
_NAMES |= {"indexer.q": "indexer.wq_b", "indexer.k": "indexer.wk"}
_NAMES |= {"indexer.head_weights": "indexer.weights_proj"}


def tensors_of(layers):
    tensors = {}
    for number, weights in enumerate(layers):
        parts = weights.parts()
        tensors[f"layers.{number}.attn.attn_sink"] = parts.pop("sink")
        for name, part in parts.items():
            tensors[f"layers.{number}.attn.{_NAMES.get(name, name)}.weight"] = part.weight
    return tensors


def v4_1_config(dtype):
    text = published_config(v4(dtype, rates=[0])) | V4_1 | {"model_type": "deepseek_v41_text"}
    whole = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"}
    return whole | {"text_config": text | {"architectures": None}}
