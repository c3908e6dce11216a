"""write_cache: a program for each token."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latenta.backends.flags import flag_of
from latenta.backends.operands import cache_of
from latenta.backends.pytorch.cache import BAD_SLOT
from latenta.backends.triton.launch import block, launch, strided
from latenta.backends.triton.values import INF, index_at, largest, span, to_fp8, to_int8
from latenta.cache.paged import LatentCache


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, width: tl.constexpr, step: tl.constexpr) -> None:
    for first in range(0, width, step):
        channels = span(first, step)
        tl.store(target + channels, tl.load(source + channels, channels < width), channels < width)


@triton.jit
def _quantise(
    source: tl.tensor,
    target: tl.tensor,
    scale_at: tl.tensor,
    is_static: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
) -> None:
    is_int8: tl.constexpr = target.dtype.element_ty == tl.int8
    if is_static:
        scale = tl.load(scale_at + tl.arange(0, 1))
    else:
        top = tl.zeros([1], tl.int32)
        for first in range(0, width, step):
            channels = span(first, step)[None, :]
            top = largest(tl.load(source + channels, channels < width, 0).to(tl.float32), top)
        scale = tl.div_rn(top.to(tl.float32, bitcast=True), 127.0 if is_int8 else 448.0)
        tl.store(scale_at + tl.arange(0, 1), scale)
    divisor = tl.broadcast_to(tl.where(scale == 0, INF, scale), [step])
    for first in range(0, width, step):
        places = span(first, step)
        x = tl.div_rn(tl.load(source + places, places < width, 0).to(tl.float32), divisor)
        tl.store(target + places, to_int8(x) if is_int8 else to_fp8(x), places < width)


@triton.jit
def write_cache_kernel(
    latent: tl.tuple,
    rope: tl.tuple,
    slots: tl.tuple,
    latents: tl.tuple,
    ropes: tl.tuple,
    scales: tl.tuple,
    flag: tl.tensor,
    bad_slot: tl.tensor,
    capacity: tl.tensor,
    page_size: tl.tensor,
    is_static: tl.constexpr,
    groups: tl.constexpr,
    width: tl.constexpr,
    rope_width: tl.constexpr,
    step: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = index_at(slots, token)
    tl.store(flag, bad_slot, slot >= capacity)
    if (slot >= 0) & (slot < capacity):
        page, row = slot // page_size, slot % page_size
        _copy(
            rope[0] + token * rope[1], ropes[0] + page * ropes[1] + row * ropes[2], rope_width, step
        )
        source = latent[0] + token * latent[1]
        target = latents[0] + page * latents[1] + row * latents[2]
        if scales is None:
            _copy(source, target, width, step)
        else:
            for group in range(groups):
                at = scales[0] + page * scales[1] + row * scales[2] + group * scales[3]
                _quantise(
                    source + group * width, target + group * width, at, is_static, width, step
                )


def write_rows(
    latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, bad_slot: int
) -> None:
    width = cache.latent_dim // max(cache.groups, 1)
    launch(
        write_cache_kernel,
        slots,
        len(slots),
        None,
        latent=strided(latent),
        rope=strided(rope),
        slots=strided(slots),
        latents=strided(cache.latent),
        ropes=strided(cache.rope),
        scales=strided(cache.scale),
        flag=flag_of(slots),
        bad_slot=bad_slot,
        capacity=cache.pages * cache.page_size,
        page_size=cache.page_size,
        is_static=cache.static_scale,
        groups=cache.groups,
        width=width,
        rope_width=cache.rope_dim,
        step=block(width, 1024),
    )


def write_cache(
    latent: Tensor, rope: Tensor, latents: Tensor, ropes: Tensor | None, slots: Tensor, *scales: Any
) -> None:
    write_rows(latent, rope, cache_of(latents, ropes, *scales), slots, BAD_SLOT)
