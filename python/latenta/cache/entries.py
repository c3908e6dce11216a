"""The bytes of one token in a quantised cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import require, require_choice, require_size, require_value_dtype

QUANTS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
GROUP_SIZE = 128


def stored_dtype(op: str, name: str, quant: object) -> torch.dtype:
    if not isinstance(quant, str) or quant not in QUANTS:
        raise ValueError(f"{op}: {name} must be 'fp8' or 'int8', got {quant!r}")
    return QUANTS[quant]


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class EntryLayout(NamedTuple):
    """The latent, float32 scales from a multiple of 4 bytes on, and rope from a multiple of 16,
    padded to another. If planar, a page holds all of its latents and then all of its scales."""

    stored: torch.dtype
    latent_dim: int
    groups: int
    dtype: torch.dtype
    rope_dim: int
    planar: bool = False

    @classmethod
    def of(
        cls,
        op: str,
        stored: torch.dtype,
        latent_dim: int,
        groups: int | None,
        dtype: torch.dtype,
        rope_dim: int,
    ) -> EntryLayout:
        """By default, the most groups that split the latent evenly, up to one for 128 values."""
        require_value_dtype(op, "dtype", dtype)
        if groups is None:
            most = max(-(-latent_dim // GROUP_SIZE), 1)
            groups = max(count for count in range(1, most + 1) if latent_dim % count == 0)
        require_size(op, 1, groups=groups)
        if latent_dim % groups:
            raise ValueError(
                f"{op}: groups must split latent_dim={latent_dim} evenly, got {groups}"
            )
        return cls(stored, latent_dim, groups, dtype, rope_dim)

    def check(self, op: str) -> None:
        require_choice(op, "layout.stored", self.stored, QUANTS.values())
        require_value_dtype(op, "layout.dtype", self.dtype)
        require_size(
            op, 0, **{"layout.latent_dim": self.latent_dim, "layout.rope_dim": self.rope_dim}
        )
        require_size(op, 1, **{"layout.groups": self.groups})
        require(op, bool, **{"layout.planar": self.planar})

    def check_places(self, op: str, name: str, entries: Tensor) -> None:
        """Checks that bytes [pages, page_size, size] can be viewed in this layout's dtypes."""
        steps = (*entries.stride()[:2], entries.storage_offset(), self.size)
        if entries.stride(2) != 1 or any(x % 4 for x in steps):
            raise ValueError(
                f"{op}: {name} must have dense entries at multiples of 4 bytes, got strides "
                f"{entries.stride()} from byte {entries.storage_offset()}"
            )

    @property
    def rope_offset(self) -> int:
        return _round_up(_round_up(self.latent_dim, 4) + 4 * self.groups, 16)

    @property
    def size(self) -> int:
        if self.planar:
            return self.latent_dim + 4 * self.groups
        return _round_up(self.rope_offset + self.rope_dim * self.dtype.itemsize, 16)

    def views(self, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The latent, rope and scales of `entries` [..., size]."""
        if self.planar:
            rows = entries.shape[1]
            codes, scales = entries.flatten(1).split(
                [rows * self.latent_dim, rows * 4 * self.groups], 1
            )
            return (
                codes.view(self.stored).unflatten(1, (rows, self.latent_dim)),
                entries.new_empty(len(entries), rows, 0, dtype=self.dtype),
                scales.view(torch.float32).unflatten(1, (rows, self.groups)),
            )

        def part(offset: int, dtype: torch.dtype, width: int) -> Tensor:
            return entries.view(dtype).narrow(-1, offset // dtype.itemsize, width)

        return (
            part(0, self.stored, self.latent_dim),
            part(self.rope_offset, self.dtype, self.rope_dim),
            part(_round_up(self.latent_dim, 4), torch.float32, self.groups),
        )


FLASH_MLA = EntryLayout(QUANTS["fp8"], 512, 4, torch.bfloat16, 64)

_LABEL = "_latenta_layout"  # An attribute of the storage, so that every view of it has it


def label(entries: Tensor, layout: EntryLayout) -> Tensor:
    """Records the layout on memory that was allocated for it, as bytes do not tell theirs."""
    if not torch.compiler.is_compiling():
        setattr(entries.untyped_storage(), _LABEL, layout)
    return entries


def _label_of(tensor: Tensor) -> EntryLayout | None:
    """Memory that has been viewed as rows of another size no longer counts as those entries."""
    if torch.compiler.is_compiling():
        return None
    own: EntryLayout | None = getattr(tensor.untyped_storage(), _LABEL, None)
    return own if own is not None and own.size == tensor.shape[2] * tensor.itemsize else None


def refuse_labelled(op: str, name: str, tensor: Tensor, layout: EntryLayout | None) -> None:
    """Refuses the entries of a cache that was allocated with another layout than `layout`."""
    if (own := _label_of(tensor)) is not None and own != layout:
        raise ValueError(
            f"{op}: {name} must have the format that it is read in, got the entries of a cache "
            f"with a latent of {own.stored}, latent_dim={own.latent_dim}, groups={own.groups}, "
            f"rope_dim={own.rope_dim} and dtype={own.dtype}"
        )


def layout_of_bytes(
    op: str,
    tensor: Tensor,
    latent_dim: int,
    format: str | None,
    rope_dim: int | None,
    groups: int | None,
    dtype: torch.dtype | None,
) -> EntryLayout:
    """Completes the arguments of `LatentCache.from_packed`, for a tensor of three axes."""
    size, own = tensor.shape[2], _label_of(tensor)
    is_unnamed = format is None and own is None and tensor.dtype != torch.int8
    if is_unnamed and (size, latent_dim) == (FLASH_MLA.size, FLASH_MLA.latent_dim):
        format = "fp8"
    stored = own.stored if own and format is None else stored_dtype(op, "format", format)
    if own is not None:
        rope_dim = own.rope_dim if rope_dim is None else rope_dim
        groups = own.groups if groups is None else groups
    if dtype is None:
        dtype = torch.bfloat16 if own is None else own.dtype
    layout = EntryLayout.of(op, stored, latent_dim, groups, dtype, 0)
    if rope_dim is None:
        rope_dim = max(size - layout.rope_offset, 0) // dtype.itemsize
    require_size(op, 0, rope_dim=rope_dim)
    layout = layout._replace(rope_dim=rope_dim)
    refuse_labelled(op, "tensor", tensor, layout)
    if size != layout.size:
        raise ValueError(f"{op}: tensor must have {layout.size} bytes a token, got {size}")
    return layout
