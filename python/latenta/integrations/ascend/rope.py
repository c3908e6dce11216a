"""torch_npu's M-RoPE."""

from collections.abc import Sequence

import torch
from torch import Tensor

from latenta._core.arguments import (
    VALUE_DTYPES,
    Renamed,
    require_choice,
    require_dtype,
    require_items,
    require_one_device,
    require_size,
    shape_of,
)
from latenta.backends.dispatch import ENTRIES

_DENSE = torch.contiguous_format


def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    """Returns rotated copies of `query` and `key`, which are [T, heads * head_size].

    Args:
        positions: [T] without sections, or with sections of 0; else a row for each section.
        cos_sin_cache: [positions, R]: R / 2 cosines, then R / 2 sines.
        mrope_section: Three or four counts of frequencies, which add up to R / 2.
        rotary_mode: "half" turns channels i and i + R / 2, and "interleave" 2i and 2i + 1.
        cache_mode: "default" for sections in chunks; "interleave" for three that take turns.
    """
    op = "npu_mrope"
    require_choice(op, "rotary_mode", rotary_mode, (None, "half", "interleave"))
    require_choice(op, "cache_mode", cache_mode, (None, "default", "interleave"))
    require_size(op, 1, head_size=head_size)
    tokens = shape_of(op, "query", query, "T, heads * head_size")[0]
    shape_of(op, "key", key, "T, heads * head_size", tokens)
    require_dtype(op, VALUE_DTYPES, query=query)
    require_dtype(op, query.dtype, key=key)
    width = shape_of(op, "cos_sin_cache", cos_sin_cache, "positions, R")[1]
    if query.shape[1] % head_size or key.shape[1] % head_size or width > head_size:
        raise ValueError(
            f"{op}: head_size must divide query's {query.shape[1]} and key's {key.shape[1]} "
            f"channels, and be at least R={width}, got {head_size}"
        )
    require_one_device(op, query=query, key=key, positions=positions, cos_sin_cache=cos_sin_cache)
    counts, take_turns, axes = _order(
        op, positions, mrope_section, width // 2, cache_mode == "interleave"
    )
    query, key = query.clone(memory_format=_DENSE), key.clone(memory_format=_DENSE)
    q = query.view(tokens, query.shape[1] // head_size, head_size)
    k = key.view(tokens, key.shape[1] // head_size, head_size)
    with Renamed(op, {"q": "query", "k": "key", "cos_sin": "cos_sin_cache"}):
        ENTRIES["mrope"](
            (q, k),
            q=q,
            k=k,
            positions=positions,
            cos_sin=cos_sin_cache,
            sections=counts,
            interleave_sections=take_turns,
            pairing="adjacent" if rotary_mode == "interleave" else "halves",
            axes=axes,
        )
    return query, key


def _order(
    op: str, positions: Tensor, sections: Sequence[int] | None, pairs: int, take_turns: bool
) -> tuple[tuple[int, ...] | None, bool, Tensor | None]:
    """`mrope`'s sections and whether they take turns; then its axes, if those do not say it."""
    if sections is not None:
        require_items(op, "mrope_section", sections, int)
    if sections is None or not any(sections):
        shape_of(op, "positions", positions, "T")
        return None, False, None
    count = len(sections)
    if count not in ((3,) if take_turns else (3, 4)) or min(sections) < 0 or sum(sections) != pairs:
        raise ValueError(
            f"{op}: mrope_section must be three counts, or four if cache_mode is 'default', that "
            f"add up to R / 2 = {pairs}, got {list(sections)}"
        )
    shape_of(op, "positions", positions, "sections, T", count)
    if count == 3 and (not take_turns or sections[1] == sections[2]):
        return tuple(sections), take_turns, None
    if take_turns:  # The second section bounds the third too.
        rows = [i % 3 if i < 3 * sections[1] else 0 for i in range(pairs)]
    else:
        rows = [row for row, size in enumerate(sections) for _ in range(size)]
    return None, False, torch.tensor(rows, device=positions.device)
