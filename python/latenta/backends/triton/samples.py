"""Small calls on the CPU, with made-up inputs, that need the same kernels as a real call.

They keep its dtypes, its widths and the order of its axes in memory, and read none of its values.
So a warm-up on zeros or on padding checks a kernel as well as any other call does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache, scales_by_row

Named = dict[str, Any]


class Sample:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def fill(self, x: Tensor, size: float = 1) -> Tensor:
        """With numbers of either sign. 8-bit codes are about 50."""
        numbers = torch.rand(x.shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return x.copy_((2 * numbers - 1) * (100 if x.itemsize == 1 else size))

    def fill_scales(self, x: Tensor) -> Tensor:
        return self.fill(x, 0.005).add_(0.01)

    def values(self, like: Tensor | None, *sizes: int | None) -> Any:
        """`sizes` replace those of the first axes; None keeps one."""
        return None if like is None else self.fill(blank(like, *sizes))

    def scales(self, like: Tensor | None, *sizes: int | None) -> Any:
        return None if like is None else self.fill_scales(blank(like, *sizes))


def blank(like: Tensor, *sizes: int | None) -> Tensor:
    """Dense zeros, with the later axes in the order that they have in memory."""
    shape = [own if new is None else new for own, new in zip(like.shape, sizes, strict=False)]
    shape += like.shape[len(sizes) :]
    # An axis that is broadcast goes outside, so that the dense one stays last.
    strides = like.stride()
    order = sorted(range(1, like.dim()), key=lambda axis: -(strides[axis] or math.inf))
    if like.dim() > 1 and like.shape[-1] <= 1:
        order.sort(key=lambda axis: axis == like.dim() - 1)
    return torch.empty_permuted(shape, (0, *order), dtype=like.dtype, device="cpu").zero_()


def _blank_cache(
    cache: LatentCache, pages: int, sample: Sample, device: torch.device
) -> LatentCache:
    if (scale := scales_by_row(cache)) is not None:
        scale = (sample.scales if cache.static_scale else blank)(scale, pages).to(device)
    latent, rope = (blank(x, pages).to(device) for x in (cache.latent, cache.rope))
    return LatentCache(latent, rope, scale, static_scale=cache.static_scale, nz=cache.nz)


def _indices(like: Tensor | None, entries: Sequence[Any]) -> Tensor | None:
    return None if like is None else torch.tensor(entries, dtype=like.dtype, device="cpu")


def _result(like: Tensor, *sizes: int) -> Tensor:
    return blank(like, *sizes).fill_(math.nan)


class _Batch:
    """Two sequences, whose queries give the kernel's tile the height that it has in `launch`."""

    def __init__(self, real: Named, launch: Named) -> None:
        order, height, group = (launch.get(name) for name in ("order", "height", "group"))
        queries = 1
        if real["cu_seqlens_q"] is not None and height and group:
            queries = {"both": max(height // group, 1), "one head": height}.get(str(order), 1)
            queries = max(queries, group + 1) if order == "one head" else queries
        self.real, self.tokens = real, 2 * queries
        self.offsets = [0, self.tokens - max(queries // 2, 1), self.tokens]
        # The first has two tiles of keys in each of two splits.
        self.lengths = [3 * launch.get("across", 64) + 9 + self.tokens, 37 + queries]

    def pages(self, page_size: int) -> tuple[int, Named]:
        """How many pages the cache needs, and the arguments that point to them."""
        count = -(-self.lengths[0] // page_size)
        table = [list(reversed(range(count))), list(range(count))]
        return count, {
            "block_table": _indices(self.real["block_table"], table),
            "seq_lens": _indices(self.real["seq_lens"], self.lengths),
        }

    def arguments(self, sample: Sample, query: str) -> Named:
        """Those that all attention operators have."""
        real, tokens, longest = self.real, self.tokens, self.lengths[0]
        places, hide = range(tokens), real.get("hide")
        if hide is not None:
            hide = sample.fill(torch.empty(2, tokens, longest, device="cpu")).gt(0.7).to(hide.dtype)
        return real | {
            **{name: sample.values(real.get(name), tokens) for name in (query, "q_rope")},
            **{name: _result(real[name], tokens) for name in ("out", "lse")},
            "cu_seqlens_q": _indices(real["cu_seqlens_q"], self.offsets),
            "scale": 4 / math.sqrt(max(real[query].shape[2], 16)),
            "visible": _indices(real.get("visible"), [19 if t % 2 else longest for t in places]),
            "first_visible": _indices(real.get("first_visible"), [2 + t % 5 for t in places]),
            "sink": sample.values(real.get("sink")),
            "window": real.get("window") and longest - tokens - 3,
            "hide": hide,
        }


def _mla_decode(real: Named, launch: Named, sample: Sample) -> Named:
    batch = _Batch(real, launch)
    pages, named = batch.pages(real["cache"].page_size)
    named["cache"] = cache = _blank_cache(real["cache"], pages, sample, torch.device("cpu"))
    sample.fill(cache.latent)
    sample.fill(cache.rope)
    if cache.scale is not None:
        sample.fill_scales(cache.scale)
    named |= {
        "q_scale": sample.scales(real.get("q_scale"), batch.tokens),
        "integer_products": False,
    }
    return batch.arguments(sample, "q_latent") | named


def _paged_attention(real: Named, launch: Named, sample: Sample) -> Named:
    batch = _Batch(real, launch)
    pages, named = batch.pages(real["k_cache"].shape[1])
    named |= {x: sample.values(real.get(x), pages) for x in ("k_cache", "v_cache", "rope_cache")}
    if real["v_cache"] is real["k_cache"]:
        named["v_cache"] = named["k_cache"]
    return batch.arguments(sample, "q") | named


def _varlen_attention(real: Named, launch: Named, sample: Sample) -> Named:
    batch = _Batch(real, launch)
    longest, total = batch.lengths[0], sum(batch.lengths)
    sizes = (total,) if real.get("k_lens") is None else (2, None, longest + 3)
    return batch.arguments(sample, "q") | {
        **{name: sample.values(real.get(name), *sizes) for name in ("k", "v", "k_rope")},
        "cu_seqlens_k": _indices(real.get("cu_seqlens_k"), [0, longest, total]),
        "k_lens": _indices(real.get("k_lens"), batch.lengths),
        "k_starts": _indices(real.get("k_starts"), [3, 1]),
    }


def _merge_states(real: Named, launch: Named, sample: Sample) -> Named:
    sizes = launch["height"] + 1, 2
    # From the third on, states are one stack of any length.
    places = [*range(len(real["outs"])), *[-1] * (len(real["outs"]) == 3)]
    return {
        **{x: [sample.values(real[x][i], *sizes) for i in places] for x in ("outs", "lses")},
        **{name: _result(real[name], *sizes) for name in ("out", "lse")},
        "sink": sample.values(real.get("sink"), 2),
    }


def _product(real: Named, launch: Named, sample: Sample) -> Named:
    tokens, height = len(real["a"]), launch["height"]
    sizes = height + 3 * (tokens > height), min(real["a"].shape[1], 2)
    named = real | {
        "a": sample.values(real["a"], *sizes),
        "b": sample.values(real["b"], sizes[1]),
        "bias": sample.values(real["bias"], sizes[1]),
        "out": _result(real["out"], *sizes),
    }
    if "b_scale" in real:
        named["b_scale"] = sample.scales(real["b_scale"], sizes[1])
    return named


# Each takes the real call's arguments, and those of its launch. It gives the sample's arguments.
SAMPLES: dict[str, Callable[[Named, Named, Sample], Named]] = {
    "mla_decode": _mla_decode,
    "paged_attention": _paged_attention,
    "varlen_attention": _varlen_attention,
    "merge_states": _merge_states,
    "bmm_transpose": _product,
    "bmm_transpose_fp8": _product,
}


def rounding_of(real: Named) -> torch.dtype | None:
    """The dtype to which a kernel may round on the way to its result."""
    dtype: torch.dtype | None = None
    if real.get("round_probabilities"):
        dtype = real["q" if "q" in real else "q_rope"].dtype
    if real.get("round_to_bias") and real["bias"] is not None:
        dtype = real["bias"].dtype
    return dtype


def rows_to_write(
    latent: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, device: torch.device
) -> tuple[Tensor, Tensor, LatentCache, Tensor]:
    """Into empty pages, with gaps between the slots, so that a stray write shows."""
    sample, pages = Sample(), max(-(-12 // cache.page_size), 2)
    target = _blank_cache(cache, pages, sample, device)
    own = torch.tensor([6, -1, 0, pages * cache.page_size - 1, 3], dtype=slots.dtype, device=device)
    return sample.values(latent, 5).to(device), sample.values(rope, 5).to(device), target, own
