"""8-bit weights and caches, beside latenta's own bfloat16 path."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

import latenta
from latenta import LatentCache, MLAWeights
from latenta.bench.attention_cases import LATENT, ROPE, SCALE
from latenta.bench.case import Case, Race, Work, copies_of, rotating
from latenta.bench.projection_cases import preprocess_weights
from latenta.cache.entries import QUANTS
from latenta.models.synthetic import V2_LITE, V3, LayerShape, Random, quantised
from latenta.weights.mla import FORMS
from latenta.weights.quantization import quantize

OWN = "latenta bf16"


def decode(
    batch: int, heads: int, length: int, quant: str, device: str, integers: bool = False
) -> Race:
    random = Random(device=device)
    plain, table = random.paged([length] * batch, 64)
    cache = quantised(plain, quant)
    assert cache.entries is not None
    q = random.normal(batch, heads, LATENT + ROPE).split(LATENT, 2)
    lengths = table.new_full((batch,), length)

    def ours(each: LatentCache) -> Tensor:
        inputs = q[0], q[1], each, table, lengths
        rounds = integers and each.scale is not None
        return latenta.mla_decode(*inputs, scale=SCALE, integer_products=rounds).out

    pairs = batch * length * heads
    # Without integers, the scores take bfloat16's instructions and the values float32's.
    in_floats = 0 if integers else 2 * pairs * LATENT
    size = cache.entries.nbytes
    return Race(
        rotating(ours, copies_of(cache, size, deepcopy)),
        {OWN: rotating(ours, copies_of(plain, plain.latent.nbytes, deepcopy))},
        Work(2 * pairs * (2 * LATENT + ROPE), size, float32_flops=in_floats),
        dtype=torch.int8 if integers else torch.bfloat16,
        lossy=True,
    )


def preprocess(shape: LayerShape, tokens: int, form: str, device: str) -> Race:
    random = Random(device=device)
    plain, hidden = random.weights(shape._replace(value=0)), random.normal(tokens, shape.hidden)
    weights = plain.quantize(form, calibration=hidden if form == "int8_static" else None)
    cos_sin = latenta.rope_table(tokens, shape.rope, device=device)
    places = torch.arange(tokens, device=device)
    cache = LatentCache.allocate(-(-tokens // 64), 64, device=device)

    def ours(each: MLAWeights) -> Tensor:
        return latenta.mla_preprocess(hidden, each, cos_sin, places, cache, places).q

    def copies(first: MLAWeights, size: int) -> list[MLAWeights]:
        return copies_of(first, size, lambda each: each.map(Tensor.clone))

    count = preprocess_weights(plain)
    activations = tokens * (shape.hidden + (shape.heads + 1) * (shape.latent + shape.rope))
    in_floats = count if form == "fp8" else plain.w_uk.numel()
    return Race(
        rotating(ours, copies(weights, count)),
        {OWN: rotating(ours, copies(plain, 2 * count))},
        Work(2 * tokens * count, count + 2 * activations, float32_flops=2 * tokens * in_floats),
        dtype=torch.bfloat16 if form == "fp8" else torch.int8,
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
        {OWN: rotating(partial(latenta.bmm_transpose, a), copies_of(b, b.nbytes, Tensor.clone))},
        Work(flops, codes.nbytes + a.nbytes + a.nbytes // 4, float32_flops=flops),
        lossy=True,
    )


def cases(
    decodes: Sequence[tuple[int, int, int]],
    preprocess_tokens: Sequence[int],
    bmm_tokens: Sequence[int],
    device: str,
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
            Case(
                f"mla_preprocess {name} T={tokens} weights={form}",
                partial(preprocess, shape, tokens, form, device),
            )
            for name, shape in (("V3", V3), ("V2-Lite", V2_LITE))
            for form in FORMS
            for tokens in preprocess_tokens
        ),
        *(
            Case(f"bmm_transpose_fp8 T={tokens}", partial(bmm, tokens, device))
            for tokens in bmm_tokens
        ),
    ]


DECODES = [(1, 16, 4096), (1, 16, 32768), (1, 128, 4096)]
CASES = [
    *cases(DECODES, (1, 8, 128), (1, 32, 512), "cpu"),
    *(
        Case(
            f"mla_decode B={b} H={h} L={n} cache=int8 integers",
            partial(decode, b, h, n, "int8", "cpu", integers=True),
        )
        for b, h, n in DECODES
    ),
]
