"""8-bit caches and batched products, beside latenta's own bfloat16 path."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

import latenta
from latenta import LatentCache
from latenta.bench.attention_cases import LATENT, ROPE, SCALE
from latenta.bench.case import Case, Race, Work, copies_of, rotating
from latenta.bench.projection_cases import OWN
from latenta.cache.entries import QUANTS
from latenta.models.synthetic import Random, quantised
from latenta.weights.quantization import quantize


def _in_blocks(plain: LatentCache) -> LatentCache:
    pages = torch.zeros(*plain.latent.shape[:2], (LATENT + ROPE) // 32 * 34, dtype=torch.uint8)
    cache = LatentCache.from_parts(pages, "q8_0", rope_dim=ROPE)
    slots = torch.arange(pages.shape[:2].numel())
    latenta.write_cache(plain.latent.flatten(0, 1), plain.rope.flatten(0, 1), cache, slots)
    return cache


def decode(
    batch: int,
    heads: int,
    length: int,
    quant: str,
    device: str,
    integers: bool = False,
    rounded: bool = False,
) -> Race:
    random = Random(device=device)
    plain, table = random.paged([length] * batch, 64)
    cache = _in_blocks(plain) if quant == "q8_0" else quantised(plain, quant)
    q = random.normal(batch, heads, LATENT + ROPE).split(LATENT, 2)
    lengths = table.new_full((batch,), length)

    def ours(each: LatentCache) -> Tensor:
        inputs = q[0], q[1], each, table, lengths
        rounds = integers and (each.scale is not None or bool(each.parts))
        return latenta.mla_decode(
            *inputs, scale=SCALE, integer_products=rounds, round_probabilities=rounded
        ).out

    pairs = batch * length * heads
    size = cache.latent.nbytes if cache.entries is None else cache.entries.nbytes
    return Race(
        rotating(ours, copies_of(cache, size, deepcopy)),
        {},
        Work(2 * pairs * (2 * LATENT + ROPE), size),
        beside={OWN: rotating(ours, copies_of(plain, plain.latent.nbytes, deepcopy))},
        dtype=torch.int8 if integers else torch.bfloat16,
        lossy=True,
    )


def bmm(tokens: int, device: str) -> Race:
    random = Random(device=device)
    a, b = random.normal(tokens, 128, 512), random.normal(128, 128, 512).mT
    codes, scale = quantize(b, torch.float8_e4m3fn, (1, 2))
    flops = 2 * tokens * b.numel()
    return Race(
        rotating(
            lambda each: latenta.bmm_transpose_fp8(a, each, scale),
            copies_of(codes, codes.nbytes, Tensor.clone),
        ),
        {},
        Work(flops, codes.nbytes + a.nbytes + a.nbytes // 4),
        beside={
            OWN: rotating(partial(latenta.bmm_transpose, a), copies_of(b, b.nbytes, Tensor.clone))
        },
        lossy=True,
    )


def cases(
    decodes: Sequence[tuple[int, int, int]], bmm_tokens: Sequence[int], device: str
) -> list[Case]:
    return [
        *(
            Case(
                f"mla_decode B={b} H={h} L={n} cache={quant}",
                partial(decode, b, h, n, quant, device),
            )
            for b, h, n in decodes
            for quant in QUANTS
        ),
        *(
            Case(f"bmm_transpose_fp8 T={tokens}", partial(bmm, tokens, device))
            for tokens in bmm_tokens
        ),
    ]


DECODES = [(1, 16, 4096), (1, 16, 32768), (1, 128, 4096)]
CASES = [
    *cases(DECODES, (1, 32, 512), "cpu"),
    *(
        Case(
            f"mla_decode B={b} H={h} L={n} cache={quant} {how}",
            partial(decode, b, h, n, quant, "cpu", how == "integers", how == "rounded"),
        )
        for quant, how in [("int8", "integers"), ("fp8", "rounded"), ("int8", "rounded")]
        for b, h, n in DECODES
    ),
    *(
        Case(
            f"mla_decode B=1 H=16 L=32768 cache=q8_0{' integers' * integers}",
            partial(decode, 1, 16, 32768, "q8_0", "cpu", integers),
        )
        for integers in (False, True)
    ),
]
