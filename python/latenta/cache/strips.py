"""Rows in strips, as in Ascend's NZ layout.

A page stores the first 32 bytes of each of its rows, then the next 32.
"""

from torch import Tensor

STRIP = 32  # Bytes


def check_strips(op: str, name: str, pages: Tensor) -> None:
    """`pages` is [pages, page_size, width]."""
    if pages.shape[2] * pages.itemsize % STRIP or not pages[:1].is_contiguous():
        raise ValueError(
            f"{op}: {name} must have dense pages, and rows of whole {STRIP}-byte strips, in the NZ "
            f"layout; got shape {list(pages.shape)} and strides {pages.stride()} of {pages.dtype}"
        )


def by_strip(pages: Tensor) -> Tensor:
    """NZ pages [pages, page_size, ..., width], as a view [pages, page_size, ..., strip, value]."""
    (*shape, width), (outer, _, *inner, _) = pages.shape, pages.stride()
    run = STRIP // pages.itemsize
    strides = outer, run, *inner, shape[1] * run, 1
    return pages.as_strided((*shape, width // run, run), strides)


def pages_of_strips(op: str, name: str, strips: Tensor) -> Tensor:
    """[pages, heads, strips, page_size, values], declared as [pages, page_size, heads, D]."""
    if strips.dim() != 5:
        raise ValueError(
            f"{op}: {name} must have 5 axes in the NZ layout, got {list(strips.shape)}"
        )
    pages, heads, count, rows, run = strips.shape
    is_dense = strips.stride()[2:] == (rows * run, run, 1) or strips[:1, :1].is_contiguous()
    if run * strips.itemsize != STRIP or not is_dense:
        raise ValueError(
            f"{op}: {name} must end in dense axes [strips, page_size, {STRIP // strips.itemsize}] "
            f"in the NZ layout, got shape {list(strips.shape)} and strides {strips.stride()}"
        )
    return strips.view(pages, heads, rows, count * run).transpose(1, 2)
