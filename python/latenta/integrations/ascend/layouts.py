"""The layouts of torch_npu's attention, as views with latenta's axes."""

from typing import NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import shape_of
from latenta.cache.strips import pages_of_strips

OP = "npu_fused_infer_attention_score"

# The inputs' layout, and after "_" the output's. Here N is heads, S tokens, and H is N * D.
LAYOUTS = {
    name: (name.split("_")[0], name.split("_")[-1])
    for name in (
        *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
        *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
    )
}
_AXES = {x: ", ".join(x) for pair in LAYOUTS.values() for x in pair}
_PLACES = {x: tuple(map("BSNDTH".index, x)) for x in (*_AXES, "TN", "BNS")}


class Sizes(NamedTuple):
    B: int  # 1 in a packed layout
    S: int
    N: int
    D: int

    def of(self, layout: str) -> list[int]:
        sizes = *self, self.S, self.N * self.D
        return [sizes[place] for place in _PLACES[layout]]


def as_bsnd(name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """A layout without B gives [S, N, D], as each view costs several microseconds."""
    shape = shape_of(OP, name, x, _AXES[layout])
    if layout == "BSH":
        if shape[2] % heads:
            raise ValueError(
                f"{OP}: {name} must have the {heads} heads that num_heads and num_key_value_heads "
                f"give it, of one width, got {list(shape)}"
            )
        return torch.unflatten(x, 2, (heads, shape[2] // heads))
    if (found := shape[layout.index("N")]) != heads:
        raise ValueError(
            f"{OP}: {name} must have the {heads} heads that num_heads and num_key_value_heads give "
            f"it in {layout}, got {found} in {list(shape)}"
        )
    if layout in ("BSND", "TND"):
        return x
    if layout == "BNSD":
        return x.transpose(1, 2)
    if layout == "NBSD":
        return x.permute(1, 2, 0, 3)
    return x.transpose(0, 1)


def sizes_of(x: Tensor) -> Sizes:
    """Takes a result of `as_bsnd`."""
    return Sizes._make((1, *x.shape)[-4:])


def first_rows(x: Tensor, count: int) -> Tensor:
    """Returns [count, N, D] of such a result. That is a copy unless the rows are evenly spaced."""
    rows = x.flatten(0, 1) if x.dim() == 4 else x
    return rows if rows.shape[0] == count else rows[:count]


def as_pages(name: str, x: Tensor, heads: int, page_size: int) -> Tensor:
    """[pages, P, heads, D]; in the NZ layout if `x` has five axes."""
    pages, axes = None, x.dim() if isinstance(x, Tensor) else 0
    if axes == 5:
        pages = pages_of_strips(OP, name, x)
    elif axes == 4:
        pages = x.transpose(1, 2)
    elif axes == 3 and x.shape[2] % heads == 0:
        pages = x.unflatten(2, (heads, x.shape[2] // heads))
    if pages is None or pages.shape[1:3] != (page_size, heads):
        raise ValueError(
            f"{OP}: {name} must have shape [pages, P, N * D], [pages, N, P, D] or [pages, N, "
            f"strips, P, 32 bytes], with block_size P={page_size} and num_key_value_heads "
            f"N={heads}, got {list(x.shape) if axes else type(x).__name__}"
        )
    return pages


def value_width(value: Tensor, layout: str, heads: int, is_paged: bool) -> int:
    if is_paged and value.dim() == 5:
        return value.shape[2] * value.shape[4]
    has_all_heads = value.dim() == 3 if is_paged else layout == "BSH"
    return value.shape[-1] // heads if has_all_heads else value.shape[-1]
