"""Each call of Ascend and AITER, beside the operator under it on the same memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import latenta
from latenta.bench.case import Call, Case, Race, copies_of, rotating
from latenta.integrations import aiter, ascend
from latenta.models.synthetic import LayerShape, Random

TOKENS, KEYS, PAGE, SCALE = 128, 4096, 128, 0.07


def _race(call: Call, operator: Call) -> Race:
    return Race(call, {}, None, beside={"the operator": operator})


def preprocess() -> Race:
    """DeepSeek-V3's weights for 16 heads, in int8."""
    random, places = Random(), torch.arange(TOKENS)
    plain = random.weights(LayerShape(hidden=7168, query_rank=1536, heads=16), pairing="halves")
    weights: Any = plain.quantize("int8").with_parts({"kv_up": plain.kv_up})
    hidden, table = random.normal(TOKENS, 7168), latenta.rope_table(TOKENS, 64).bfloat16()
    cache = latenta.LatentCache.allocate(1, PAGE, nz=True)
    q, q_rope = random.normal(TOKENS, 16, 512), random.normal(TOKENS, 16, 64)
    first = [torch.cat(x) for x in zip(weights.kv_down[:2], weights.q_down[:2], strict=True)]
    given: list[Any] = [hidden, ascend.to_nz(first[0]), first[1], weights.q_norm.weight, None]
    given += [ascend.to_nz(weights.q_up.weight), weights.q_up.scale, weights.kv_norm.weight]
    given += [*(x.repeat(1, 2) for x in table.chunk(2, 1)), plain.w_uk.contiguous()]
    given += [cache.latent, cache.rope, places, *[None] * 8, "nzcache", None, False]
    given += [q, cache.latent, q_rope, cache.rope, hidden]
    prepared = latenta.PreparedWeights(weights).release()
    operator = partial(latenta.mla_preprocess, hidden, prepared, table, places, cache, places)
    return _race(lambda: ascend.mla_preprocess(*given)[0], lambda: operator(q=q, q_rope=q_rope).q)


def matmul() -> Race:
    random = Random()
    a, b, c = (
        random.normal(TOKENS, 16, 512),
        random.normal(16, 512, 128),
        random.normal(TOKENS, 16, 128),
    )
    strips = torch.stack(b.split(16, 2), 1)

    def call() -> Tensor:
        ascend.batch_matmul_transpose(a, strips, c, "NZ")
        return c

    return _race(call, lambda: latenta.bmm_transpose(a, b, out=c))


def mrope() -> Race:
    """The call returns new tensors, so the operator runs on copies."""
    random, table = Random(), latenta.rope_table(KEYS, 128).bfloat16()
    q, k = random.normal(TOKENS, 28, 128), random.normal(TOKENS, 4, 128)
    positions, sections = random.permutation(3 * TOKENS).view(3, -1), [16, 24, 24]

    def operator() -> Tensor:
        latenta.mrope(turned := q.clone(), k.clone(), positions, table, sections=sections)
        return turned

    inputs = positions, q.flatten(1), k.flatten(1), table, 128
    return _race(lambda: ascend.npu_mrope(*inputs, mrope_section=sections)[0], operator)


def prefill(of_aiter: bool) -> Race:
    q, k, v = (Random(seed=i).normal(TOKENS, 16, width) for i, width in enumerate((192, 192, 128)))
    offsets = torch.tensor([0, TOKENS], dtype=torch.int32)
    inputs = q, k, v, offsets, offsets
    options: dict[str, Any] = {"num_heads": 16, "scale": SCALE, "input_layout": "TND"}
    options |= {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu(1)}
    options |= {"actual_seq_lengths": [TOKENS], "actual_seq_lengths_kv": [TOKENS]}

    def call() -> Any:
        if of_aiter:
            return aiter.flash_attn_varlen_func(
                *inputs, TOKENS, TOKENS, softmax_scale=SCALE, causal=True
            )
        return ascend.npu_fused_infer_attention_score(q, k, v, **options)[0]

    return _race(
        call, lambda: latenta.varlen_attention(*inputs, scale=SCALE, round_probabilities=True).out
    )


def _decode(
    caches: list[Tensor],
    call: Callable[..., tuple[Tensor, Tensor]],
    operator: Callable[..., Any],
    views: Callable[..., Any],
) -> Race:
    table, lengths = Random().permutation(KEYS // PAGE)[None].int(), torch.tensor([KEYS])
    copies = copies_of(caches, sum(x.nbytes for x in caches), lambda own: [x.clone() for x in own])
    options = {
        "block_table": table,
        "block_size": PAGE,
        "actual_seq_lengths_kv": [KEYS],
        "scale": SCALE,
    }
    return _race(
        rotating(lambda own: call(*own, **options)[0], copies),
        rotating(
            lambda own: operator(*own, table, lengths, scale=SCALE, round_probabilities=True).out,
            [views(*own) for own in copies],
        ),
    )


def latent_decode() -> Race:
    random = Random()
    q = random.normal(1, 16, 512), random.normal(1, 16, 64)
    options: dict[str, Any] = {
        "num_heads": 16,
        "num_key_value_heads": 1,
        "input_layout": "BSND_NBSD",
    }
    query, options["query_rope"] = (x[:, None] for x in q)

    def call(latent: Tensor, rope: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
        return ascend.npu_fused_infer_attention_score(
            query, latent, latent, key_rope=rope, **options, **more
        )

    def views(latent: Tensor, rope: Tensor) -> list[latenta.LatentCache]:
        return [latenta.LatentCache(latent.view(-1, PAGE, 512), rope.view(-1, PAGE, 64), nz=True)]

    caches = [random.normal(KEYS // PAGE, 1, strips, PAGE, 16) for strips in (32, 4)]
    return _decode(caches, call, partial(latenta.mla_decode, *q), views)


def grouped_decode() -> Race:
    random = Random()
    q, caches = random.normal(1, 28, 128), list(random.normal(2, KEYS // PAGE, PAGE, 512))
    options: dict[str, Any] = {"num_heads": 28, "num_key_value_heads": 4, "input_layout": "TND"}
    call = partial(ascend.npu_fused_infer_attention_score, q, actual_seq_lengths=[1], **options)
    return _decode(
        caches,
        call,
        partial(latenta.paged_attention, q),
        lambda *own: [x.unflatten(2, (4, 128)) for x in own],
    )


def update() -> Race:
    random = Random(torch.float32)
    outs, lses = list(random.normal(2, TOKENS, 128, 128)), list(random.normal(2, TOKENS, 128))
    flat = [x.flatten() for x in lses], [x.flatten(0, 1) for x in outs]
    return _race(
        lambda: ascend.npu_attention_update(*flat, 1)[0],
        lambda: latenta.merge_states(outs, lses).out,
    )


def product(stored: torch.dtype) -> Race:
    random, scale = Random(), torch.tensor([0.01])
    x, weights = random.normal(TOKENS, 16, 512), random.normal(16, 128, 512, std=30).to(stored)
    call = aiter.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant
    return _race(
        lambda: call(x, weights, scale, transpose_bm=True, transpose_bm_in=True),
        partial(latenta.bmm_transpose_fp8, x, weights.mT, scale),
    )


CASES = [
    Case("ascend mla_preprocess T=128", preprocess),
    Case("ascend batch_matmul_transpose NZ T=128", matmul),
    Case("ascend npu_mrope T=128", mrope),
    Case("ascend attention prefill T=128", partial(prefill, False)),
    Case("ascend attention MLA NZ L=4096", latent_decode),
    Case("ascend attention H=28/4 L=4096", grouped_decode),
    Case("ascend npu_attention_update T=128", update),
    Case("aiter flash_attn_varlen_func T=128", partial(prefill, True)),
    Case("aiter product e4m3fn T=128", partial(product, torch.float8_e4m3fn)),
    Case("aiter product e4m3fnuz T=128", partial(product, torch.float8_e4m3fnuz)),
    Case("aiter product int8 T=128", partial(product, torch.int8)),
]
