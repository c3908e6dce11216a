"""Tiny Llama-style models with seeded weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from latenta.models.synthetic import Random
from models import VOCABULARY, skip_unless_known

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 56,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
MIXED = {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}
PLAIN_VARIANTS = {
    "llama": ("llama", {"hidden_size": 48}),
    "llama with biases": ("llama", {"hidden_size": 48, "attention_bias": True, "mlp_bias": True}),
    "gemma": ("gemma", {}),
    "granite": ("granite", {"residual_multiplier": 0.5, "attention_multiplier": 0.2}),
    "ministral": ("ministral", MIXED),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen2_moe": ("qwen2_moe", {"shared_expert_intermediate_size": 28, **EXPERTS}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
}


def build_plain(variant, dtype=torch.float32, attn_implementation=None, **overrides):
    model_type, extra = PLAIN_VARIANTS[variant]
    skip_unless_known(model_type)
    config = AutoConfig.for_model(model_type, **SHAPE | extra | overrides)
    model = AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attn_implementation
    )
    Random(dtype).fill(model)
    return model.eval()
