"""The Triton back end. Its functions take a `torch.ops.latenta` schema's arguments, checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
from torch import Tensor

from latenta._core.library import argument_names
from latenta.backends import pytorch
from latenta.backends.operands import cache_of
from latenta.backends.triton import attention, cache, launch, merge, options, products, trial
from latenta.cache.paged import LatentCache

__all__ = ["OPERATORS", "launch", "options", "triton"]

if launch.INTERPRETED:
    import_module("latenta.backends.triton.interpreter").correct()


def _guarded(op: str, kernel: Callable[..., None]) -> Callable[..., None]:
    """For an operator that writes only `out` and `lse`."""
    plain = pytorch.OPERATORS[op]

    def results(function: Callable[..., None], args: tuple[Any, ...]) -> list[Tensor]:
        named = dict(zip(argument_names(op), args, strict=True))
        fresh = {x: torch.full_like(named[x], torch.nan) for x in ("out", "lse") if x in named}
        function(*(named | fresh).values())
        return list(fresh.values())

    def run(*args: Any) -> None:
        def both() -> trial.Pairs:
            expected = results(plain, args)
            return list(zip(results(kernel, args), expected, strict=True))

        trial.guarded(op, partial(kernel, *args), partial(plain, *args), both)

    return run


def _write_rows(
    latent: Tensor, rope: Tensor, target: LatentCache, slots: Tensor, *rest: Any
) -> None:
    writers = cache.write_rows, pytorch.cache.write_rows

    def written(write: Callable[..., None]) -> list[Tensor]:
        """Two pages with every other slot written, so that a stray write shows."""
        pages = {name: getattr(target, name) for name in ("latent", "rope", "scale")}
        fresh: dict[str, Any] = {
            name: x if x is None else torch.zeros_like(x[:2], memory_format=torch.contiguous_format)
            for name, x in pages.items()
        }
        if target.static_scale:
            fresh["scale"] = pages["scale"].expand(target.pages, target.page_size, -1)[:2]
        own = torch.arange(len(slots), dtype=slots.dtype, device=slots.device) * 2
        own = own.where(own < min(target.pages, 2) * target.page_size, -1)
        write(latent, rope, replace(target, **fresh), own, *rest)
        return [x for x in fresh.values() if x is not None]

    kernel, plain = (partial(write, latent, rope, target, slots, *rest) for write in writers)
    trial.guarded(
        "write_cache", kernel, plain, lambda: list(zip(*map(written, writers), strict=True))
    )


def _write_cache(
    latent: Tensor, rope: Tensor, latents: Tensor, ropes: Tensor | None, slots: Tensor, *scales: Any
) -> None:
    _write_rows(latent, rope, cache_of(latents, ropes, *scales), slots, pytorch.cache.BAD_SLOT)


_KERNELS: dict[str, Callable[..., None]] = {
    "varlen_attention": attention.varlen_attention,
    "paged_attention": attention.paged_attention,
    "mla_decode": attention.mla_decode,
    "merge_states": merge.merge_states,
    "bmm_transpose": products.bmm_transpose,
    "bmm_transpose_fp8": products.bmm_transpose_fp8,
}
OPERATORS: dict[str, Callable[..., None]] = {
    **{op: _guarded(op, kernel) for op, kernel in _KERNELS.items()},
    "write_cache": _write_cache,
    # PyTorch multiplies.
    "mla_preprocess": partial(pytorch.dense.mla_preprocess, write=_write_rows),
}
