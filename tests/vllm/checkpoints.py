"""Small seeded models in the widths that vLLM's own CPU kernel needs."""

import pytest
import torch
from transformers import Cache

from latenta.weights.quantization import quantize
from models import YARN, build

WIDTHS = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "hidden_size": 128,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 9,  # A router that rounds another way would hide everything else.
}
INDEXER = {"index_head_dim": 128, "index_topk": 24}


def model_of(variant, dtype, **overrides):
    """With YaRN, as DeepSeek's are: for plain RoPE, vLLM's CPU kernel turns only the first head."""
    overrides = {"rope_parameters": YARN} | overrides
    sparse = variant in ("deepseek_v32", "glm_moe_dsa")
    if variant == "glm_moe_dsa":
        overrides |= {"index_topk_pattern": "FSF", "indexer_rope_interleave": True}
        del overrides["rope_parameters"]
    return build(variant, dtype, **WIDTHS | (INDEXER if sparse else {}) | overrides)


@pytest.fixture
def fp8_indexer_keys(monkeypatch):
    """Makes transformers choose by the keys that vLLM's cache holds."""
    name = next(x for x in ("update_compressed_states", "update_indexer") if hasattr(Cache, x))
    update = getattr(Cache, name)

    def rounded(cache, keys, *others):
        codes, scale = quantize(keys, torch.float8_e4m3fn, (-1,))
        return update(cache, (codes.float() * scale).to(keys.dtype), *others)

    monkeypatch.setattr(Cache, name, rounded)
