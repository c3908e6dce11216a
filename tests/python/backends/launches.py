"""Calls that launch each Triton kernel in each of its forms, to be compiled for absent chips."""

import torch

import latenta
from latenta.models.synthetic import Random, quantised
from support import offsets


def decode(dtype, quant=None):
    random = Random(dtype)
    cache, table = random.paged([1024, 64], 64)
    q = random.normal(2, 128, 576).split(512, 2)
    cache = quantised(cache, quant) if quant else cache
    latenta.mla_decode(
        *q,
        cache,
        table,
        torch.tensor([1024, 64]),
        scale=0.1,
        sink=torch.zeros(128) if quant else None,
    )


def nz_decode(quant=None):
    random, options = Random(), {"scale": 0.1, "cu_seqlens_q": offsets([2, 1])}
    cache = latenta.LatentCache.allocate(4, 128, quant=quant, static_scale=quant and 0.1, nz=True)
    q, q_rope = random.normal(3, 16, 512), random.normal(3, 16, 64)
    if quant:
        q, options["q_scale"] = q.to(torch.int8), torch.ones(3, 16)
    latenta.mla_decode(
        q, q_rope, cache, torch.arange(4).view(2, 2), torch.tensor([200, 9]), **options
    )


def paged(queries):
    """Qwen's heads. Many queries also get a band and a mask."""
    random, options = Random(), {"scale": 0.1, "round_probabilities": True}
    if queries > 1:
        options |= {"cu_seqlens_q": offsets([queries]), "first_visible": torch.arange(queries)}
        options |= {"hide": torch.zeros(1, queries, 256, dtype=torch.bool)}
    pages = torch.arange(2, dtype=torch.int32)[None], torch.tensor([256])
    latenta.paged_attention(
        random.normal(queries, 28, 128), *random.normal(2, 2, 128, 4, 128), *pages, **options
    )


def biased(heads):
    """The widest tile, with a cap and a float32 bias for so many heads."""
    random, options = Random(), {"scale": 0.1, "softcap": 30.0, "bias_slopes": torch.ones(128)}
    q = random.normal(1, 128, 576).split(512, 2)
    pages = torch.arange(4)[None], torch.tensor([256])
    cache = latenta.LatentCache.allocate(4, 64)
    latenta.mla_decode(*q, cache, *pages, bias=torch.zeros(1, heads, 1, 256), **options)


def mixed_formats():
    """Float32 queries, over 16-bit keys and 8-bit values."""
    q, (k, v) = Random(torch.float32).normal(1, 28, 128), Random().normal(2, 2, 128, 4, 128)
    pages = torch.arange(2, dtype=torch.int32)[None], torch.tensor([256])
    latenta.paged_attention(q, k, v.to(torch.float8_e4m3fn), *pages, scale=0.1, v_scale=0.5)


def prefill(dtype):
    q, k, v = (Random(dtype).normal(256, 16, width) for width in (192, 192, 128))
    latenta.varlen_attention(q, k, v, offsets([256]), offsets([256]), scale=0.1)


def widest():
    """Keys and values that each fill the wide tile, with every optional input."""
    q, k, v, rope = (Random().normal(256, 2, width) for width in (640, 640, 512, 128))
    options = {"q_rope": rope, "k_rope": rope, "visible": torch.arange(256), "scale": 0.1}
    options |= {"sink": torch.zeros(2), "window": 100}
    lengths = torch.tensor([256])
    k, v, options["k_rope"] = (x.transpose(0, 1)[None] for x in (k, v, rope))
    latenta.varlen_attention(q, k, v, offsets([256]), None, k_lens=lengths, **options)


def product():
    random = Random()
    latenta.bmm_transpose(random.normal(128, 2, 512), random.normal(2, 512, 128))


def fp8_product(stored=torch.float8_e4m3fn):
    random = Random()
    weights, bias = random.normal(2, 128, 512).to(stored).mT, random.normal(2, 128)
    options = {} if stored == torch.float8_e4m3fn else {"bias": bias, "round_to_bias": True}
    latenta.bmm_transpose_fp8(random.normal(128, 2, 512), weights, 0.5, **options)


def widening_products():
    random = Random()
    a, b = random.normal(128, 2, 512), random.normal(2, 512, 128)
    latenta.bmm_transpose(a.float(), b)
    latenta.bmm_transpose_fp8(a, b.to(torch.float8_e4m3fn), 0.5, weight_only=True)


def small_kernels():
    random = Random()
    latenta.merge_states(
        random.normal(3, 9, 16, 128), random.normal(3, 9, 16).float(), sink=torch.zeros(16)
    )
    for quant, nz in ((None, False), (None, True), ("fp8", False), ("int8", True)):
        cache = latenta.LatentCache.allocate(2, 64, quant=quant, nz=nz)
        latenta.write_cache(*random.normal(3, 576).split(512, 1), cache, torch.arange(3))


# Between them they fill every tile of a row of the table.
CALLS = {
    "mixed formats": mixed_formats,
    "decode": lambda: decode(torch.bfloat16),
    "decode from fp8": lambda: decode(torch.bfloat16, "fp8"),
    "decode from NZ": nz_decode,
    "decode of int8 queries": lambda: nz_decode("int8"),
    "paged decode": lambda: paged(1),
    "paged prefill": lambda: paged(100),
    "prefill": lambda: prefill(torch.float16),
    "widest": widest,
    "biased": lambda: biased(128),
    "product": product,
    "widening products": widening_products,
    "fp8 product": fp8_product,
    "fnuz product": lambda: fp8_product(torch.float8_e4m3fnuz),
    "int8 product": lambda: fp8_product(torch.int8),
    "small kernels": small_kernels,
}
