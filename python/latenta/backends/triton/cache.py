"""write_cache: a program for each token.

A piece of a row is a tile [strips, run]: one run in a plain cache, and runs of 32 bytes in NZ.
"""

import triton
import triton.language as tl
from torch import Tensor

from latenta.backends.flags import flag_of
from latenta.backends.pytorch import cache as plain
from latenta.backends.triton.launch import block, launch
from latenta.backends.triton.tiles import first_of, program_at, turns
from latenta.backends.triton.values import INF, largest, to_fp8, to_int8
from latenta.cache.paged import LatentCache, scales_by_row
from latenta.cache.strips import STRIP


@triton.jit
def _piece(
    first: tl.tensor, end: tl.tensor, step: tl.constexpr, run: tl.constexpr, page_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets from channel `first` on, and their mask. With a page size of 1 a row is plain."""
    offsets = tl.arange(0, step // run)[:, None] * (page_size * run) + tl.arange(0, run)[None, :]
    strips = first_of(step // run, tl.cdiv(end - first, run))
    return first * page_size + offsets, strips[:, None] & first_of(run, end - first)[None, :]


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    width: tl.constexpr,
    step: tl.constexpr,
    run: tl.constexpr,
    strip_rows: tl.constexpr,
) -> None:
    for first in range(0, width, step):
        own, wanted = _piece(first, width, step, run, 1)
        stored, _ = _piece(first, width, step, run, strip_rows)
        tl.store(target + stored, tl.load(source + own, wanted, 0), wanted)


@triton.jit
def _quantise(
    source: tl.tensor,
    target: tl.tensor,
    scale_at: tl.tensor,
    is_static: tl.constexpr,
    through_float16: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    run: tl.constexpr,
    strip_rows: tl.constexpr,
) -> None:
    is_int8: tl.constexpr = target.dtype.element_ty == tl.int8
    if is_static:
        scale = tl.load(scale_at + tl.arange(0, 1))
    else:
        top = tl.zeros([1], tl.int32)
        for first in range(0, width, step):
            channels, there = _piece(first, width, step, step, 1)
            top = largest(tl.load(source + channels, there, 0).to(tl.float32), top)
        scale = tl.div_rn(top.to(tl.float32, bitcast=True), 127.0 if is_int8 else 448.0)
        tl.store(scale_at + tl.arange(0, 1), scale)
    divisor = tl.broadcast_to(tl.where(scale == 0, INF, scale)[:, None], [step // run, run])
    for first in range(0, width, step):
        own, wanted = _piece(first, width, step, run, 1)
        stored, _ = _piece(first, width, step, run, strip_rows)
        x = tl.div_rn(tl.load(source + own, wanted, 0).to(tl.float32), divisor)
        if is_int8:
            codes = to_int8(x.to(tl.float16).to(tl.float32) if through_float16 else x)
        else:
            codes = to_fp8(x)
        tl.store(target + stored, codes, wanted)


@triton.jit(do_not_specialize=["programs"])
def write_cache_kernel(
    latent: tl.tensor,
    latent_0: tl.tensor,
    rope: tl.tensor,
    rope_0: tl.tensor,
    slots: tl.tensor,
    slots_0: tl.tensor,
    latents: tl.tensor,
    latents_0: tl.tensor,
    latents_1: tl.tensor,
    ropes: tl.tensor,
    ropes_0: tl.tensor,
    ropes_1: tl.tensor,
    scales: tl.tensor,
    scales_0: tl.tensor,
    scales_1: tl.tensor,
    scales_2: tl.tensor,
    flag: tl.tensor,
    bad_slot: tl.tensor,
    capacity: tl.tensor,
    page_size: tl.tensor,
    programs: tl.tensor,
    is_static: tl.constexpr,
    through_float16: tl.constexpr,
    groups: tl.constexpr,
    width: tl.constexpr,
    rope_width: tl.constexpr,
    step: tl.constexpr,
    latent_run: tl.constexpr,
    rope_run: tl.constexpr,
    strip_rows: tl.constexpr,
    looped: tl.constexpr,
) -> None:
    for turn in range(turns(programs, looped)):
        token = program_at(turn)
        slot = tl.load(slots + token * slots_0).to(tl.int64)
        if slot >= capacity:
            tl.store(flag, bad_slot)
        elif slot >= 0:
            page, row = slot // page_size, slot % page_size
            rope_at = ropes + page * ropes_0 + row * ropes_1
            _copy(rope + token * rope_0, rope_at, rope_width, step, rope_run, strip_rows)
            source, target = latent + token * latent_0, latents + page * latents_0 + row * latents_1
            if scales is None:
                _copy(source, target, width, step, latent_run, strip_rows)
            else:
                for group in range(groups):
                    _quantise(
                        source + group * width,
                        target + group * width * strip_rows,
                        scales + page * scales_0 + row * scales_1 + group * scales_2,
                        is_static,
                        through_float16,
                        width,
                        step,
                        latent_run,
                        strip_rows,
                    )


def write_rows(
    latent: Tensor,
    rope: Tensor,
    cache: LatentCache,
    slots: Tensor,
    bad_slot: int,
    through_float16: bool = False,
) -> None:
    width = cache.latent_dim // max(cache.groups, 1)
    if cache.nz and width * cache.latent.itemsize % STRIP:  # Groups that share a strip
        plain.write_rows(latent, rope, cache, slots, bad_slot, through_float16)
        return
    step, (latents, ropes) = block(width, 1024, STRIP), cache.rows()
    launch(
        write_cache_kernel,
        slots,
        len(slots),
        None,
        latent=latent,
        rope=rope,
        slots=slots,
        latents=latents,
        ropes=ropes,
        scales=scales_by_row(cache),
        flag=flag_of(slots),
        bad_slot=bad_slot,
        capacity=cache.pages * cache.page_size,
        page_size=cache.page_size,
        is_static=cache.static_scale,
        through_float16=through_float16,
        groups=cache.groups,
        width=width,
        rope_width=cache.rope_dim,
        step=step,
        latent_run=latents.shape[-1] if cache.nz else step,
        rope_run=ropes.shape[-1] if cache.nz else step,
        strip_rows=cache.page_size if cache.nz else 1,
    )
