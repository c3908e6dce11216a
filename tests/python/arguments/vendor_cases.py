"""Valid calls of the functions that have another library's signature."""

import torch

import latenta
from arguments.cases import Case, add, case, floats, ints, zero_bytes
from ascend_calls import preprocess_call
from latenta.integrations import aiter, ascend, deep_gemm, flash_mla
from latenta.models.synthetic import Random

E4M3 = torch.float8_e4m3fn
fused = flash_mla.fused_norm_rope_attn_rope_cast


def vendor(module, name, free=(), only=(), **arguments):
    path = module.__name__.removeprefix("latenta.integrations.")

    def build():
        own = {key: x.clone() if torch.is_tensor(x) else x for key, x in arguments.items()}
        return Case(getattr(module, name), own, free=free, only=only)

    add(f"{path}.{name}", build)


normal, halves = floats().normal, Random().normal
PAGES, SUMS = ints(0, 1, 2, 3).view(2, 2), ints(0, 2, 5)

# FlashMLA

METADATA = {"tile_scheduler_metadata": None, "free": ("tile_scheduler_metadata",)}
INDICES = ints(0, 5, 2, 1).view(2, 1, 2)
vendor(
    flash_mla,
    "flash_mla_with_kvcache",
    q=normal(2, 2, 4, 12),
    k_cache=normal(4, 4, 2, 12),
    block_table=PAGES,
    cache_seqlens=ints(7, 3),
    head_dim_v=8,
    attn_sink=normal(4),
    out=normal(2, 2, 4, 8),
    softmax_scale=0.3,
    **METADATA | {"free": ("tile_scheduler_metadata", "out")},
)
vendor(
    flash_mla,
    "flash_mla_with_kvcache",
    q=halves(2, 1, 2, 512),
    k_cache=zero_bytes(2, 4, 1, 584),
    block_table=None,
    cache_seqlens=None,
    head_dim_v=512,
    indices=INDICES,
    topk_length=ints(2, 1),
    extra_k_cache=zero_bytes(2, 4, 1, 288),
    extra_indices_in_kvcache=INDICES,
    extra_topk_length=ints(1, 2),
    only=(
        "q",
        "k_cache",
        "indices",
        "topk_length",
        "extra_k_cache",
        "extra_indices_in_kvcache",
        "extra_topk_length",
    ),
    **METADATA,
)
SPARSE = {"indices": INDICES, "sm_scale": 0.3, "attn_sink": normal(2), "topk_length": ints(2, 1)}
vendor(
    flash_mla,
    "flash_mla_sparse_fwd",
    q=normal(2, 2, 12),
    kv=normal(6, 1, 12),
    d_v=8,
    out=normal(2, 2, 8),
    **SPARSE,
)
LENGTHS = {"cu_seqlens_qo": SUMS, "cu_seqlens_kv": SUMS, "max_seqlen_qo": 3.0, "max_seqlen_kv": 3.0}
QKV = {"q": normal(5, 2, 8), "k": normal(5, 2, 8), "v": normal(5, 2, 6)}
vendor(flash_mla, "flash_attn_varlen_func", **QKV, **LENGTHS)
vendor(
    flash_mla,
    "flash_attn_varlen_kvpacked_func",
    q=QKV["q"],
    kv=normal(5, 2, 14),
    head_dim_qk=8,
    **LENGTHS,
)
vendor(
    flash_mla,
    "flash_attn_varlen_qkvpacked_func",
    qkv=normal(5, 2, 22),
    cu_seqlens=SUMS,
    max_seqlen=3.0,
    head_dim_qk=8,
)
AROUND = {"enable_q_norm": True, "rms_norm_eps": 1e-6, "token_positions": ints(3, 1)}
AROUND |= {"is_rope_neox_style": False, "rope_dim": 64, "cos_sin_cache": latenta.rope_table(4, 64)}
AROUND |= {"n_wv_group": 2, "num_per_channels": 32, "use_tma_aligned_col_major_sf": True}
AROUND |= {"round_sf": True, "use_packed_ue8m0": True, "q": halves(2, 2, 512)}
vendor(fused, "prefill", **AROUND, kv=halves(6, 1, 512), **SPARSE)
vendor(
    fused,
    "decode",
    **AROUND,
    k_cache=zero_bytes(2, 4, 1, 528),
    indices_in_kvcache=INDICES[:, 0],
    sm_scale=0.3,
    extra_k_cache=zero_bytes(2, 4, 1, 288),
    extra_indices_in_kvcache=INDICES[:, 0],
    topk_length=ints(2, 1),
)
vendor(
    fused,
    "permute_q_b_proj",
    weight_and_sf=(normal(64, 8).to(E4M3), torch.ones(64, 2).int()),
    h_q=2,
    d_q=32,
)
vendor(
    fused,
    "permute_wv_proj",
    weight_and_sf=(normal(2, 3, 128).to(E4M3), torch.ones(2, 3, 1).int()),
    wv_group_size=2,
    d_o=64,
)

# DeepGEMM


def mx(*shape):
    """Heads of 64 in e2m1. The scales are bytes, as a changed int32 could hold that of NaN."""
    return torch.ones(*shape, 32, dtype=torch.int8), zero_bytes(*shape, 4) + 127


RANGES = {"weights": normal(2, 3), "cu_seq_len_k_start": ints(0, 2), "cu_seq_len_k_end": ints(2, 5)}
KEYS = normal(5, 16).to(E4M3), torch.ones(5)
vendor(deep_gemm, "fp8_mqa_logits", q=normal(2, 3, 16).to(E4M3), kv=KEYS, **RANGES)
vendor(deep_gemm, "fp8_fp4_mqa_logits", q=mx(2, 3), kv=mx(5), max_seqlen_k=4, **RANGES)
PAGED = {"weights": normal(2, 3), "block_table": PAGES, "max_context_len": 8}
PAGED |= {"schedule_meta": None, "free": ("schedule_meta",)}
vendor(
    deep_gemm,
    "fp8_paged_mqa_logits",
    q=normal(2, 1, 3, 16).to(E4M3),
    kv_cache=zero_bytes(4, 4, 1, 20),
    context_lens=ints(7, 3),
    **PAGED,
)
vendor(
    deep_gemm,
    "fp8_fp4_paged_mqa_logits",
    q=mx(2, 1, 3),
    kv_cache=zero_bytes(4, 4, 1, 36),
    context_lens=ints(7, 3)[:, None],
    **PAGED,
)
vendor(deep_gemm, "get_paged_mqa_logits_metadata", context_lens=ints(7, 3), block_kv=64, num_sms=8)

# AITER

vendor(
    aiter,
    "flash_attn_varlen_func",
    **QKV,
    cu_seqlens_q=SUMS,
    cu_seqlens_k=SUMS,
    max_seqlen_q=3.0,
    max_seqlen_k=3.0,
    window_size=(1, -1),
    return_lse=True,
    sink=normal(2),
    out=normal(5, 2, 6),
)
vendor(
    aiter,
    aiter.__all__[0],
    X=halves(2, 3, 8),
    WQ=normal(2, 5, 8).to(E4M3),
    w_scale=torch.ones(1),
    bias=halves(2, 1, 5),
    YQ=halves(2, 3, 5),
)

# Ascend

vendor(ascend, "to_nz", matrix=zero_bytes(3, 5))
vendor(
    ascend,
    "batch_matmul_transpose",
    tensor_a=normal(3, 2, 8),
    tensor_b=normal(2, 8, 5),
    tensor_c=normal(3, 2, 5),
)
vendor(
    ascend,
    "batch_matmul_transpose",
    tensor_a=normal(3, 2, 8),
    tensor_b=normal(2, 2, 8, 16),
    tensor_c=normal(3, 2, 32),
    format_mode="NZ",
)
vendor(
    ascend,
    "npu_mrope",
    positions=ints(*range(6)).view(3, 2),
    query=normal(2, 16),
    key=normal(2, 8),
    cos_sin_cache=latenta.rope_table(6, 8),
    head_size=8,
    mrope_section=[2, 1, 1],
)
vendor(
    ascend,
    "npu_attention_update",
    lse=list(normal(2, 3)),
    local_out=list(normal(2, 3, 4)),
    update_type=1,
)
ATTENTION = "npu_fused_infer_attention_score"
vendor(ascend, f"_{ATTENTION}_get_max_workspace", query=normal(2, 2))
vendor(
    ascend,
    ATTENTION,
    query=normal(2, 3, 16),
    key=normal(2, 4, 8),
    value=normal(2, 4, 8),
    num_heads=2,
    num_key_value_heads=1,
    atten_mask=torch.zeros(3, 4, dtype=torch.bool),
    actual_seq_lengths=[3, 2],
    actual_seq_lengths_kv=[4, 2],
)


@case(f"ascend.{ATTENTION}")
def _():
    latent, normal = floats().normal(4, 4, 8), floats().normal
    arguments = {"query": normal(3, 2, 8), "key": latent, "value": latent, "block_table": PAGES}
    arguments |= {"query_rope": normal(3, 2, 4), "key_rope": normal(4, 4, 4), "block_size": 4}
    arguments |= {"actual_seq_lengths": [2, 3], "actual_seq_lengths_kv": [7, 3], "num_heads": 2}
    arguments |= {"num_key_value_heads": 1, "input_layout": "TND", "softmax_lse_flag": True}
    arguments["out"] = [normal(3, 2, 8), normal(3, 2, 1)]
    return Case(getattr(ascend, ATTENTION), arguments, only=(*arguments,))


@case("ascend.mla_preprocess")
def _():
    arguments, _ = preprocess_call(Random(), "per_tensor_quant_asymm", "int8_nzcache", 3, hidden=32)
    return Case(ascend.mla_preprocess, arguments, free=("kv_cache", "kv_cache_rope"))
