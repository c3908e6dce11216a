"""A small cache of each kind that tensor cores read, and a decode step from one."""

from functools import partial

import torch

from latenta import BytePlace, LatentCache, RowPart, reference
from latenta.models.synthetic import Random

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
PAGES, PAGE, LENGTH = 6, 16, 83


def named(name, size, dtype=BF16, page=PAGE, **options):
    pages = torch.zeros(PAGES * PAGE // page, page, size, dtype=torch.uint8)
    return LatentCache.from_parts(pages, name, dtype=dtype, **options)


def allocated(**options):
    return LatentCache.allocate(PAGES, PAGE, **options)


def int8_parts():
    scales = torch.float8_e8m0fnu, BytePlace(0, 272, 256)
    return named([RowPart(256, torch.int8, BytePlace(0, 272), 8, *scales)], 272)


CACHES = {
    "plain": allocated,
    "fp8": partial(allocated, quant="fp8"),
    "int8, float16": partial(allocated, quant="int8", dtype=FP16),
    "nz": partial(allocated, nz=True),
    "int8 nz": partial(allocated, quant="int8", static_scale=0.04, nz=True),
    "584": partial(named, "584", 584),
    "528": partial(named, "528", 528),
    "528-planar": partial(named, "528-planar", 528),
    "352": partial(named, "352", 352),
    "288": partial(named, "288", 288),
    "288-planar, float16": partial(named, "288-planar", 288, FP16),
    "int8 parts": int8_parts,
}


def decode_from(cache, heads):
    random, slots = Random(cache.dtype), torch.arange(PAGES * PAGE)
    widths = [cache.latent_dim, cache.rope_dim]
    # The channels differ in size, so that a scale in the wrong place shows.
    rows = random.normal(len(slots), sum(widths)) * (1 + torch.arange(sum(widths)) // 16 % 5) / 3
    reference.write_cache(*rows.split(widths, 1), cache, slots)
    q = random.normal(1, heads, sum(widths)).split(widths, 2)
    return *q, cache, random.permutation(cache.pages)[None], torch.tensor([LENGTH])
