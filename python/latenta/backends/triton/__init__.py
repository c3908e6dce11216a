"""The Triton back end. Its functions take a checked call as keywords."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
from torch import Tensor

from latenta.backends import native, pytorch, segments
from latenta.backends.flattening import with_tensors
from latenta.backends.triton import (
    attention,
    cache,
    launch,
    merge,
    options,
    products,
    samples,
    trial,
)
from latenta.cache.paged import LatentCache

__all__ = ["OPERATORS", "launch", "options", "triton"]

if launch.INTERPRETED:
    import_module("latenta.backends.triton.interpreter").correct()


def _guarded(
    op: str, kernel: Callable[..., None], plain: Callable[..., None]
) -> Callable[..., None]:
    """For a kernel that writes only `samples.RESULTS`."""

    def both(real: samples.Named, waiting: samples.Named) -> tuple[trial.Pairs, Any]:
        expected = samples.SAMPLES[op](real, waiting, samples.Sample())
        got = with_tensors(expected, lambda x: x.to(real["out"].device, copy=True))
        native.run_portable(op, expected)
        kernel(**got)
        pairs = [
            (got[name].cpu(), expected[name])
            for name in samples.RESULTS
            if real.get(name) is not None
        ]
        return pairs, samples.rounding_of(real)

    def run(**call: Any) -> None:
        name = segments.operator_of(*call["segments"]) if op == "attention" else op
        trial.guarded(name, partial(kernel, **call), partial(plain, **call), partial(both, call))

    return run


def _write_rows(
    latent: Tensor, rope: Tensor, target: LatentCache, slots: Tensor, *rest: Any
) -> None:
    def written(write: Callable[..., None], device: torch.device) -> list[Tensor]:
        *rows, fresh, own = samples.rows_to_write(latent, rope, target, slots, device)
        write(*rows, fresh, own, *rest)
        return [x.cpu() for x in (fresh.latent, fresh.rope, fresh.scale) if x is not None]

    def both(waiting: samples.Named) -> tuple[trial.Pairs, None]:
        # No portable kernel writes alone with Ascend's rounding, so PyTorch does, on the CPU.
        expected = written(pytorch.cache.write_rows, torch.device("cpu"))
        return list(zip(written(cache.write_rows, slots.device), expected, strict=True)), None

    writers = cache.write_rows, pytorch.cache.write_rows
    kernel, plain = (partial(write, latent, rope, target, slots, *rest) for write in writers)
    trial.guarded("write_cache", kernel, plain, both)


def _write_cache(latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor) -> None:
    _write_rows(latent, rope, cache, slots, pytorch.cache.BAD_SLOT)


_checked_attention = _guarded("attention", attention.attention, pytorch.attention.attention)


def _attention(**call: Any) -> None:
    is_readable = attention.heads_of(call["segments"][0], call["q"], call["q_rope"]) is not None
    (_checked_attention if is_readable else pytorch.attention.attention)(**call)


_KERNELS: dict[str, Callable[..., None]] = {
    "merge_states": merge.merge_states,
    "bmm_transpose": products.bmm_transpose,
    "bmm_transpose_fp8": products.bmm_transpose_fp8,
}
_CHECKED = {op: _guarded(op, kernel, pytorch.OPERATORS[op]) for op, kernel in _KERNELS.items()}
OPERATORS: dict[str, Callable[..., None]] = {
    **_CHECKED,
    **dict.fromkeys(
        ("mla_decode", "paged_attention", "varlen_attention"),
        segments.attention_operator(_attention, _CHECKED["merge_states"]),
    ),
    "write_cache": _write_cache,
    # PyTorch multiplies.
    "mla_preprocess": partial(pytorch.dense.mla_preprocess, write=_write_rows),
}
