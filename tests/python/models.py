"""Small seeded transformers models of each supported family."""

from copy import deepcopy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Mistral4ForCausalLM,
    PreTrainedTokenizerFast,
)

from latenta.models import deepseek_v4
from latenta.models.families import FAMILIES, home_of
from latenta.models.synthetic import CompressedShape, Random, v4_model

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

LINEAR = ["linear_attention", "full_attention"] * 2
HY_V4 = SPARSE | {"indexer_types": ["full", "shared", "full"], "hc_mult": 2}
SLIDING = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "v_head_dim": 8}
SLIDING |= {"kv_lora_rank": 48, "head_dim": 28, "qk_nope_head_dim": 20}
DOTS = SPARSE | {f"swa_{name}": value for name, value in SLIDING.items()} | {"sliding_window": 9}
DOTS["layer_types"] = ["sliding_attention", "indexed_attention", "sliding_attention"]
DOTS["shared_experts_intermediate_size"] = 16
HYBRID = {"num_hidden_layers": 4, "layer_types": LINEAR, "q_lora_rank": None}
HYBRID |= {"linear_head_dim": 8, "linear_num_heads": 4}
LOCAL_EXPERTS = {"moe_intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
LOCAL_EXPERTS |= {"n_group": 1, "topk_group": 1}

# The layers with more than V3.2's.
WIDER_VARIANTS = {
    "axk2": ("axk2", SPARSE | {"rope_parameters": YARN, "attention_bias": True}),
    "bailing_hybrid": ("bailing_hybrid", LOCAL_EXPERTS | HYBRID | {"head_dim": 8}),
    "dots3_note": ("dots3_note_text", DOTS),
    "dots3_note dense": ("dots3_note_text", DOTS | {"use_dsa": False}),
    "glm5_next": (
        "glm5_next",
        SPARSE
        | HYBRID
        | {"q_lora_rank": 24, "qk_rope_head_dim": 0, "index_kpool": 4, "hc_mult": 2}
        | {"layer_types": [*LINEAR[:2], *LINEAR[1:2] * 2]}
        | {"indexer_types": ["full", "full", "shared", "full"]},
    ),
    "hy_v4": ("hy_v4", HY_V4),
    "hy_v4_vl": (
        "hy_v4_vl",
        HY_V4 | {"rope_parameters": {"rope_theta": 20.0, "mrope_section": [2, 1, 1]}},
    ),
    "kimi_linear": ("kimi_linear", LOCAL_EXPERTS | HYBRID),
    "mistral_large4": (
        "mistral_large4",
        SPARSE
        | {"num_hidden_layers": 5, "q_lora_rank": None, "rope_parameters": YARN}
        | {"no_rope_layers": [1, 0, 1, 0, 1], "kv_source_layers": [0, 1, 0, 1, 4]}
        | {"indexer_types": ["full", "shared", "full", "shared", "full"]},
    ),
}

IMAGE, VIDEO, START, END = range(93, 97)
PATCH = 4
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": PATCH}
_BLOCKS = {"num_hidden_layers": 1, "num_attention_heads": 2}
# What the configurations of models with a vision tower add to their text's.
WITH_TOWERS = {
    "kimi_k25": {"vision_config": _TOWER | _BLOCKS, "projection_hidden_size": 16},
    "glm5_next": {
        "vision_config": _TOWER
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "projection_intermediate_size": 16},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "video_start_token_id": START,
        "video_end_token_id": END,
    },
    "hy_v4_vl": {
        "vision_config": _TOWER | _BLOCKS | {"out_hidden_size": 64, "max_image_size": 32},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
    },
    "mistral_large4": {"vision_config": _TOWER | _BLOCKS | {"model_type": "pixtral"}},
}


def is_older_than(oldest):
    return tuple(map(int, transformers.__version__.split(".")[:2])) < oldest


def skip_unless_known(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    if (family := FAMILIES.get(home_of(model_type))) and is_older_than(family.oldest):
        pytest.skip(f"latenta refuses {model_type} in this release of transformers")


def build(variant, dtype=torch.float32, seed=0, attn_implementation=None, **overrides):
    model_type, extra = (VARIANTS | SPARSE_VARIANTS | WIDER_VARIANTS)[variant]
    skip_unless_known(model_type)
    settings = {
        k: dict(v) if isinstance(v, dict) else v for k, v in (COMMON | extra | overrides).items()
    }
    if model_type in WITH_TOWERS:
        whole = deepcopy(WITH_TOWERS[model_type]) | {"tie_word_embeddings": False}
        config = AutoConfig.for_model(model_type, text_config=settings, **whole)
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    elif model_type == "mistral4":  # No auto class knows it.
        model = Mistral4ForCausalLM(AutoConfig.for_model(model_type, **settings)).to(dtype)
    else:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **settings),
            dtype=dtype,
            attn_implementation=attn_implementation,
        )
    Random(dtype, seed).fill(model)
    return model.eval()


def build_v4(kinds, dtype=torch.float32):
    if is_older_than(deepseek_v4.OLDEST):
        pytest.skip("latenta refuses deepseek_v4 in this release of transformers")
    shape = CompressedShape(48, 24, 4, 32, 8, 2, 16, window=6, index_heads=24, index_head=16)
    return v4_model(shape, [f"{kind}_attention" for kind in kinds], dtype, index_topk=3)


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
