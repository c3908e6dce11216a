"""Small seeded transformers models of each supported family."""

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Mistral4ForCausalLM,
    PreTrainedTokenizerFast,
)

from latenta.models.synthetic import Random

VOCABULARY = 97

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "max_position_embeddings": 640,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
V3 = EXPERTS | {"first_k_dense_replace": 1}

# By name: the model type, and what its configuration adds to COMMON.
VARIANTS = {
    "deepseek_v2": ("deepseek_v2", V3),
    "deepseek_v2 lite": ("deepseek_v2", V3 | {"q_lora_rank": None, "rope_parameters": YARN}),
    "deepseek_v3": ("deepseek_v3", V3),
    "deepseek_v3 yarn bias": (
        "deepseek_v3",
        V3 | {"rope_parameters": YARN, "attention_bias": True},
    ),
    "deepseek_v3 halves": ("deepseek_v3", V3 | {"rope_interleave": False}),
    "axk1": ("axk1", V3),
    "glm4_moe_lite": ("glm4_moe_lite", EXPERTS),
    "minicpm3": ("minicpm3", {"scale_emb": 1, "dim_model_base": 64}),
    "youtu": ("youtu", {}),
    "kimi_k25": ("kimi_k25", V3),
    "longcat_flash": (
        "longcat_flash",
        {
            "num_layers": 1,
            "head_dim": 8,
            "ffn_hidden_size": 32,
            "expert_ffn_hidden_size": 16,
            "n_routed_experts": 4,
            "zero_expert_num": 2,
            "moe_topk": 2,
        },
    ),
    "mistral4": ("mistral4", V3 | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
}


# With so many indexer heads, no two scores tie at zero, where transformers' choice is open.
SPARSE = EXPERTS | {
    "num_hidden_layers": 3,
    "index_topk": 12,
    "index_head_dim": 16,
    "index_n_heads": 24,
}
SPARSE_VARIANTS = {
    "deepseek_v32": ("deepseek_v32", SPARSE | {"rope_parameters": YARN}),
    "glm_moe_dsa": ("glm_moe_dsa", SPARSE | {"indexer_types": ["full", "shared", "full"]}),
}


def build(variant, dtype=torch.float32, seed=0, **overrides):
    model_type, extra = (VARIANTS | SPARSE_VARIANTS)[variant]
    settings = {
        k: dict(v) if isinstance(v, dict) else v for k, v in (COMMON | extra | overrides).items()
    }
    if model_type == "kimi_k25":
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = AutoConfig.for_model(
            model_type,
            text_config=settings,
            vision_config=vision,
            projection_hidden_size=16,
            tie_word_embeddings=False,
        )
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    elif model_type == "mistral4":  # No auto class knows it.
        model = Mistral4ForCausalLM(AutoConfig.for_model(model_type, **settings)).to(dtype)
    else:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **settings), dtype=dtype
        )
    Random(dtype, seed).fill(model)
    return model.eval()


def save_with_tokenizer(model, folder):
    """Token i is the word wi."""
    model.save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def tokens(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=Random(seed=seed).generator)


def padded(lengths, side="left"):
    places = torch.arange(max(lengths))
    mask = (places < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}


def cache_of(output):
    """transformers renamed this result."""
    return output["cache"] if "cache" in output else output["past_key_values"]


def assert_logits_close(ours, stock):
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=0)
