"""One valid call of each operator, by keyword, with every result owned by the caller."""

import torch

import latenta
from latenta import LatentCache, Projection, StaticInt8Projection
from latenta.models.synthetic import LayerShape, Random
from latenta.weights.quantization import to_int8
from support import offsets, quantised_like

SHAPE = LayerShape(hidden=24, query_rank=12, heads=2, latent=16, rope=4, nope=8, value=6)


def static_projection(random):
    """Built by hand, since quantising would launch a kernel, which tests count."""
    codes, scale, bias = to_int8(Projection(random.normal(5, 24), random.normal(5)))
    step, offset = torch.tensor([0.03]), torch.tensor([3.0])
    return StaticInt8Projection(codes, scale * step, step, offset, -3 * codes.sum(1).int(), bias)


def valid_call(op):
    random = Random(torch.float32)
    normal = random.normal
    cache, table = random.paged([7, 5], 4, 16, 4)
    slots = torch.tensor([5, 0, 9])
    state = {"out": normal(3, 2, 16), "lse": normal(3, 2)}
    rows = {"cache": cache, "slots": slots, "latent": normal(3, 16), "rope": normal(3, 4)}
    return {
        "write_cache": rows,
        "read_cache": rows,
        "slots_of": {
            "positions": torch.tensor([5, 6, 4]),
            "block_table": table,
            "page_size": 4,
            "cu_seqlens": offsets([2, 1]),
            "out": torch.zeros(3, dtype=torch.int64),
        },
        "mla_preprocess": {
            "hidden": normal(3, 24),
            "weights": random.weights(SHAPE, bias=True),
            "cos_sin": latenta.rope_table(8, 4),
            "positions": torch.tensor([5, 6, 4]),
            "cache": cache,
            "slots": slots,
            "query_scale": normal(3),
            "q": normal(3, 2, 16),
            "q_rope": normal(3, 2, 4),
            "q_inner": normal(3, 12),
        },
        "mla_decode": {
            "q_latent": normal(3, 2, 16),
            "q_rope": normal(3, 2, 4),
            "cache": cache,
            "block_table": table,
            "seq_lens": torch.tensor([7, 5]),
            "cu_seqlens_q": offsets([2, 1]),
            "scale": 0.3,
            **state,
        },
        "varlen_attention": {
            "q": normal(3, 2, 8),
            "k": normal(12, 2, 8),
            "v": normal(12, 2, 16),
            "cu_seqlens_q": offsets([2, 1]),
            "cu_seqlens_k": offsets([7, 5]),
            "q_rope": normal(3, 2, 4),
            "k_rope": normal(12, 1, 4),
            "scale": 0.3,
            **state,
        },
        "paged_attention": {
            "q": normal(3, 2, 8),
            "k_cache": normal(4, 4, 2, 8),
            "v_cache": normal(4, 4, 2, 16),
            "block_table": table,
            "seq_lens": torch.tensor([7, 5]),
            "cu_seqlens_q": offsets([2, 1]),
            "q_rope": normal(3, 2, 4),
            "rope_cache": normal(4, 4, 1, 4),
            "scale": 0.3,
            **state,
        },
        "merge_states": {
            "outs": [normal(3, 2, 16), normal(3, 2, 16)],
            "lses": [normal(3, 2), normal(3, 2)],
            **state,
        },
        "bmm_transpose": {
            "a": normal(3, 2, 8),
            "b": normal(2, 8, 16),
            "bias": normal(2, 16),
            "out": state["out"],
        },
        "bmm_transpose_fp8": {
            "a": normal(3, 2, 8),
            "b": normal(2, 8, 16).to(torch.float8_e4m3fn),
            "b_scale": 0.3,
            "out": state["out"],
        },
        "project": {
            "x": normal(3, 24),
            "projection": static_projection(random),
            "out": normal(3, 5),
        },
        "index_scores": {
            "q": normal(3, 2, 16),
            "head_weights": normal(3, 2),
            "key_cache": LatentCache(cache.latent.clone(), cache.rope[..., :0].clone()),
            "block_table": table,
            "seq_lens": torch.tensor([7, 8]),
            "cu_seqlens_q": offsets([2, 1]),
            "out": normal(3, 8),
        },
        "topk_indices": {
            "scores": normal(3, 8),
            "lengths": torch.tensor([8, 2, 5]),
            "k": 4,
            "out": torch.zeros(3, 4, dtype=torch.int32),
        },
        "sparse_mla": {
            "q_latent": normal(3, 2, 16),
            "q_rope": normal(3, 2, 4),
            "cache": cache,
            "indices": torch.tensor([[3, 9, 0], [15, -1, 2], [7, 7, 99]]),
            "counts": torch.tensor([3, 3, 2]),
            "sink": normal(2),
            "max_logits": normal(3, 2),
            "scale": 0.3,
            **state,
        },
        "mrope": {
            "q": normal(3, 2, 16),
            "k": normal(3, 1, 12),
            "positions": torch.tensor([[5, 6, 4], [0, 1, 2], [7, 7, 3]]),
            "cos_sin": latenta.rope_table(8, 12),
            "sections": (2, 3, 1),
        },
    }[op]


def quantised_call(op, form):
    """For an operator that takes a cache, with 8-bit weights too."""
    arguments = valid_call(op)
    cache = arguments["cache"]
    arguments["cache"] = quantised_like(cache, "fp8", 2, form, Random())
    if form != "entries":
        parts = (
            x.contiguous()
            for x in (arguments["cache"].latent, cache.rope, arguments["cache"].scale)
        )
        arguments["cache"] = LatentCache(*parts, static_scale=form == "static")
    if weights := arguments.get("weights"):
        arguments["weights"] = weights.quantize("int8_static", calibration=arguments["hidden"])
    return arguments


# The arguments that hold each operator's results, in the order in which it returns them.
# mrope changes its own in place, and returns nothing.
RESULTS = {
    "write_cache": [],
    "read_cache": ["latent", "rope"],
    "slots_of": ["out"],
    "mla_preprocess": ["q", "q_rope", "q_inner"],
    "mla_decode": ["out", "lse"],
    "varlen_attention": ["out", "lse"],
    "paged_attention": ["out", "lse"],
    "merge_states": ["out", "lse"],
    "bmm_transpose": ["out"],
    "bmm_transpose_fp8": ["out"],
    "project": ["out"],
    "mrope": ["q", "k"],
    "index_scores": ["out"],
    "topk_indices": ["out"],
    "sparse_mla": ["out", "lse"],
}


def written(op, arguments):
    """Copies of all that the call may write."""
    cache = arguments.get("cache")
    tensors = [arguments[name] for name in RESULTS[op]] + (
        [cache.latent, cache.rope] if cache else []
    )
    return [tensor.clone() for tensor in tensors]
