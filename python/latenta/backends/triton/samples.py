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
from latenta.cache.segment import Segment, has_ranges, page_shape

Named = dict[str, Any]

RESULTS = "out", "lse", "max_logits"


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


def _queries_for(segment: Segment, launch: Named) -> int:
    """Returns how many queries give the kernel's tile the height that it has in `launch`."""
    order, height, group = (launch.get(name) for name in ("order", "height", "group"))
    if segment.cu_seqlens_q is None or not height or not group:
        return 1
    return int(
        {"both": max(height // group, 1), "one head": max(height, group + 1)}.get(str(order), 1)
    )


def _filled_cache(real: LatentCache | None, pages: int, sample: Sample) -> LatentCache | None:
    if real is None:
        return None
    cache = _blank_cache(real, pages, sample, torch.device("cpu"))
    sample.fill(cache.latent)
    sample.fill(cache.rope)
    if cache.scale is not None:
        sample.fill_scales(cache.scale)
    return cache


def _keys(real: Segment, lengths: list[int], sample: Sample) -> Segment:
    """Returns the keys and values of two sequences, with the members that name their rows."""
    pages, total = -(-lengths[0] // max(page_shape(real)[1], 1)), sum(lengths)
    sizes: tuple[int | None, ...] = (pages,)
    if has_ranges(real):
        sizes = (total,) if real.k_lens is None else (2, None, lengths[0] + 3)
    k, v, k_rope = (sample.values(x, *sizes) for x in (real.k, real.v, real.k_rope))

    def scales(codes: Tensor, like: Any) -> Tensor | None:
        if like is None:
            return None
        return sample.fill_scales(
            torch.empty(*codes.shape[:-1], (1, *like.shape)[-1], device="cpu")
        )

    k_scale, v_scale = scales(k, real.k_scale), scales(v, real.v_scale)
    if real.v is real.k and real.v_scale is real.k_scale:
        v, v_scale = k, k_scale
    table = [] if has_ranges(real) else [list(reversed(range(pages))), list(range(pages))]
    return real._replace(
        cache=_filled_cache(real.cache, pages, sample),
        value_cache=_filled_cache(real.value_cache, pages, sample),
        k=k,
        v=v,
        k_rope=k_rope,
        k_scale=k_scale,
        v_scale=v_scale,
        block_table=_indices(real.block_table, table),
        seq_lens=_indices(real.seq_lens, lengths),
        cu_seqlens_k=_indices(real.cu_seqlens_k, [0, lengths[0], total]),
        k_lens=_indices(real.k_lens, lengths),
        k_starts=_indices(real.k_starts, [3, 1]),
    )


def _attention(real: Named, launch: Named, sample: Sample) -> Named:
    (given,) = real["segments"]
    queries = _queries_for(given, launch)
    tokens, hide = 2 * queries, given.hide
    # The first of two sequences has two tiles of keys in each of two splits.
    longest = 3 * launch.get("across", 64) + 9 + tokens
    if hide is not None:
        hide = sample.fill(torch.empty(2, tokens, longest, device="cpu")).gt(0.7).to(hide.dtype)
    if (bias := given.bias) is not None:
        shape = 2, bias.shape[1], tokens, longest
        bias = sample.fill(torch.empty(shape, dtype=bias.dtype, device="cpu"), 2)
        bias.masked_fill_(bias < -1.5, -math.inf)
    segment = _keys(given, [longest, 37 + queries], sample)._replace(
        cu_seqlens_q=_indices(given.cu_seqlens_q, [0, tokens - max(queries // 2, 1), tokens]),
        visible=_indices(given.visible, [19 if t % 2 else longest for t in range(tokens)]),
        first_visible=_indices(given.first_visible, [2 + t % 5 for t in range(tokens)]),
        window=given.window and longest - tokens - 3,
        hide=hide,
        bias=bias,
        bias_slopes=sample.values(given.bias_slopes),
    )
    return real | {
        **{name: sample.values(real[name], tokens) for name in ("q", "q_rope")},
        **{name: _result(real[name], tokens) for name in RESULTS if real[name] is not None},
        "q_scale": sample.scales(real["q_scale"], tokens),
        "segments": [segment],
        "scale": 4 / math.sqrt(max(real["q"].shape[2], 16)),
        "softcap": real["softcap"] and 1.5,
        "sink": sample.values(real["sink"]),
        "integer_products": False,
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
    "attention": _attention,
    "merge_states": _merge_states,
    "bmm_transpose": _product,
    "bmm_transpose_fp8": _product,
}


def rounding_of(real: Named) -> torch.dtype | None:
    """The dtype to which a kernel may round on the way to its result."""
    dtype: torch.dtype | None = None
    if real.get("round_probabilities") and real["q"].itemsize > 1:
        dtype = real["q"].dtype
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
