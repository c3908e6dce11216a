"""The paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import (
    VALUE_DTYPES,
    Renamed,
    allow,
    device_of,
    require,
    require_dtype,
    require_memory,
    require_number,
    require_one_device,
    require_size,
    require_value_dtype,
    shape_of,
)
from latenta.cache.entries import (
    FLASH_MLA,
    QUANTS,
    EntryLayout,
    label,
    layout_of_bytes,
    refuse_labelled,
    stored_dtype,
)
from latenta.cache.parts import RowPart, check_parts, parts_named
from latenta.cache.strips import by_strip, check_strips


@dataclass(frozen=True, eq=False, repr=False)
class LatentCache:
    """Views `latent` [pages, page_size, C] and `rope` [pages, page_size, R], with any strides.

    Slot s is row `s % page_size` of page `s // page_size`.

    A latent of float8_e4m3fn or int8 stands for `latent * scale[group]`, with a float32 `scale`
    [pages, page_size, groups] whose groups split C evenly. Writes compute the scale; with
    `static_scale` they read it and saturate, and it may have any shape that broadcasts to that.

    With `parts`, both tensors are only bytes; see `from_parts`.

    With `nz`, both have dense pages in Ascend's NZ layout: rows are cut into strips of 32 bytes,
    and all rows' first strips come first.
    """

    latent: Tensor
    rope: Tensor
    scale: Tensor | None = None
    _: KW_ONLY
    static_scale: bool = False
    parts: tuple[RowPart, ...] = ()
    nz: bool = False
    # The bytes of which all three are views. torch.compile cannot write through such views.
    _entries: tuple[Tensor, EntryLayout] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        latent, rope = self.latent, self.rope
        require("LatentCache", Tensor, latent=latent, rope=rope)
        require("LatentCache", bool, static_scale=self.static_scale, nz=self.nz)
        allow("LatentCache", Tensor, scale=self.scale)
        require_one_device("LatentCache", latent=latent, rope=rope, scale=self.scale)
        if not isinstance(self.parts, tuple) or self.parts:
            check_parts("LatentCache", self.parts)
            object.__setattr__(self, "parts", tuple(self.parts))  # A list could change later.
        quantised = latent.dtype in QUANTS.values()
        fits = (
            latent.dtype == torch.uint8 if self.parts else quantised or latent.dtype == rope.dtype
        )
        if rope.dtype not in VALUE_DTYPES or not fits:
            raise TypeError(
                "LatentCache: latent and rope must both be float32, bfloat16 or float16, unless "
                f"latent is float8_e4m3fn or int8, got {latent.dtype} and {rope.dtype}"
            )
        if latent.dim() != 3 or rope.dim() != 3 or latent.shape[:2] != rope.shape[:2]:
            raise ValueError(
                "LatentCache: latent and rope must have shapes [pages, page_size, C] and "
                f"[pages, page_size, R], got {list(latent.shape)} and {list(rope.shape)}"
            )
        if self.nz:
            self._check_nz()
        if quantised:
            self._check_scale()
        elif self.scale is not None or self.static_scale:
            name = "static_scale" if self.scale is None else "scale"
            raise ValueError(
                f"LatentCache: {name} must be left out with a latent of {latent.dtype}"
            )

    def _check_nz(self) -> None:
        if self.parts:
            raise ValueError("LatentCache: nz must be False with parts")
        check_strips("LatentCache", "latent", self.latent)
        check_strips("LatentCache", "rope", self.rope)

    def _check_scale(self) -> None:
        op, scale, rows = "LatentCache", self.scale, self.latent.shape[:2]
        if scale is None:
            raise ValueError(f"{op}: scale must be given with a latent of {self.latent.dtype}")
        if scale.dtype != torch.float32:
            raise TypeError(f"{op}: scale must be float32, got {scale.dtype}")
        shape = [1] * (3 - scale.dim()) * self.static_scale + list(scale.shape)
        fits = len(shape) == 3 and all(
            size == full or (size == 1 and self.static_scale)
            for size, full in zip(shape, rows, strict=False)
        )
        if not fits or shape[2] == 0 or self.latent_dim % shape[2]:
            raise ValueError(
                f"{op}: scale must {'broadcast to' if self.static_scale else 'have'} shape "
                f"[{rows[0]}, {rows[1]}, groups], with groups that split C={self.latent_dim} "
                f"evenly, got {list(scale.shape)}"
            )

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        *,
        latent_dim: int = 512,
        rope_dim: int = 64,
        dtype: torch.dtype = torch.bfloat16,
        quant: str | None = None,
        groups: int | None = None,
        static_scale: Tensor | float | None = None,
        device: torch.device | str = "cpu",
        nz: bool = False,
    ) -> LatentCache:
        """A cache of zeros, for activations of `dtype`.

        Args:
            quant: "fp8" or "int8", for a latent of 8 bits.
            groups: Its scales for each token; by default one for 128 values.
            static_scale: A positive scale to use in their place: one value, or one for each group.
            nz: In Ascend's layout. Latent, rope and scales are then stored apart.
        """
        op = "LatentCache.allocate"
        require_size(op, 0, pages=pages, latent_dim=latent_dim, rope_dim=rope_dim)
        require_size(op, 1, page_size=page_size)
        require_value_dtype(op, "dtype", dtype)
        require(op, bool, nz=nz)
        device = device_of(op, device)
        row = latent_dim * (dtype.itemsize if quant is None else 1) + rope_dim * dtype.itemsize
        widths = {"latent_dim": latent_dim, "rope_dim": rope_dim}
        require_memory(
            op, device, pages * page_size * row, pages=pages, page_size=page_size, **widths
        )

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return versioned_zeros(pages, page_size, width, dtype=dtype, device=device)

        if quant is None:
            _refuse_any(op, "without quant", groups=groups, static_scale=static_scale)
            if nz:
                return cls(zeros(latent_dim, dtype), zeros(rope_dim, dtype), nz=nz)
            return cls.from_packed(zeros(latent_dim + rope_dim, dtype), latent_dim=latent_dim)
        stored = stored_dtype(op, "quant", quant)
        if static_scale is None:
            layout = EntryLayout.of(op, stored, latent_dim, groups, dtype, rope_dim)
            if nz:
                scales = zeros(layout.groups, torch.float32)
                return cls(zeros(latent_dim, stored), zeros(rope_dim, dtype), scales, nz=nz)
            return cls.from_entries(label(zeros(layout.size, torch.uint8), layout), layout)
        _refuse_any(op, "beside static_scale", groups=groups)
        scale = _static_scale(op, static_scale, device)
        return cls(
            zeros(latent_dim, stored), zeros(rope_dim, dtype), scale, static_scale=True, nz=nz
        )

    @classmethod
    def from_packed(
        cls,
        tensor: Tensor,
        *,
        latent_dim: int = 512,
        format: str | None = None,
        rope_dim: int | None = None,
        groups: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> LatentCache:
        """Views of `tensor` [pages, page_size, C + R], or of entries of bytes; nothing is copied.

        Args:
            format: "fp8" or "int8", for bytes. FlashMLA's entry of 656 bytes needs none, and
                neither do the `entries` of a cache from `allocate`.
            rope_dim, groups, dtype: Of such entries, as in `allocate`. By default, bfloat16 rope
                fills the entry.
        """
        op = "LatentCache.from_packed"
        require(op, Tensor, tensor=tensor)
        require_size(op, 0, latent_dim=latent_dim)
        is_bytes = tensor.dtype in (torch.uint8, *QUANTS.values())
        if not is_bytes and tensor.dtype not in VALUE_DTYPES:
            raise TypeError(
                f"{op}: tensor must be float32, bfloat16 or float16, or bytes, got {tensor.dtype}"
            )
        if tensor.dim() != 3 or tensor.shape[2] < latent_dim:
            raise ValueError(
                f"{op}: tensor must have shape [pages, page_size, C + R] with latent_dim "
                f"C={latent_dim}, got {list(tensor.shape)}"
            )
        if not is_bytes:
            unused = {"format": format, "rope_dim": rope_dim, "groups": groups, "dtype": dtype}
            _refuse_any(op, f"for a tensor of {tensor.dtype}", **unused)
            if tensor.stride(2) != 1 and tensor.shape[2] > 1 and tensor.numel():
                raise ValueError(
                    f"{op}: tensor must have dense rows, got strides {tensor.stride()}"
                )
            return cls(tensor[..., :latent_dim], tensor[..., latent_dim:])

        layout = layout_of_bytes(op, tensor, latent_dim, format, rope_dim, groups, dtype)
        layout.check_places(op, "tensor", tensor)
        return cls.from_entries(tensor.view(torch.uint8), layout)

    @classmethod
    def from_planar(cls, tensor: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> LatentCache:
        """Views of vLLM's indexer cache, uint8 [pages, page_size, D + 4], for keys of `dtype`.

        A page holds page_size * D fp8 codes, then page_size float32 scales.
        """
        op = "LatentCache.from_planar"
        require(op, Tensor, tensor=tensor)
        require_value_dtype(op, "dtype", dtype)
        if tensor.dtype != torch.uint8:
            raise TypeError(f"{op}: tensor must be uint8, got {tensor.dtype}")
        if (
            tensor.dim() != 3
            or tensor.shape[2] < 4
            or not tensor[:1].is_contiguous()
            or any(x % 4 for x in (tensor.shape[2], tensor.stride(0), tensor.storage_offset()))
        ):
            raise ValueError(
                f"{op}: tensor must have dense pages [page_size, D + 4] of whole 4-byte words, "
                f"got shape {list(tensor.shape)} and strides {tensor.stride()}"
            )
        layout = EntryLayout(QUANTS["fp8"], tensor.shape[2] - 4, 1, dtype, 0, planar=True)
        refuse_labelled(op, "tensor", tensor, layout)
        return cls.from_entries(tensor, layout)

    @classmethod
    def from_entries(cls, entries: Tensor, layout: EntryLayout) -> LatentCache:
        """Views of `entries`, uint8 [pages, page_size, layout.size]."""
        op = "LatentCache.from_entries"
        require(op, EntryLayout, layout=layout)
        layout.check(op)
        shape_of(op, "entries", entries, "pages, page_size, size", None, None, layout.size)
        require_dtype(op, (torch.uint8, torch.int8), entries=entries)
        layout.check_places(op, "entries", entries)
        refuse_labelled(op, "entries", entries, layout)
        entries = entries if entries.dtype == torch.uint8 else entries.view(torch.uint8)
        cache = cls(*layout.views(entries))
        object.__setattr__(cache, "_entries", (entries, layout))
        return cache

    @classmethod
    def from_parts(
        cls,
        tensor: Tensor,
        parts: str | Sequence[RowPart],
        *,
        dtype: torch.dtype = torch.bfloat16,
        rope: Tensor | None = None,
        rope_dim: int = 0,
    ) -> LatentCache:
        """Pages of any byte format; nothing is copied.

        Args:
            tensor: [pages, page_size, any width], of any dtype. Its pages must be dense if the
                format has several planes.
            parts: Those of a row, or the name of one of FlashMLA's formats: "584", "528", "288",
                "352", "528-planar" or "288-planar"; or of ggml's: "q8_0" or "q4_0".
            dtype: The cache's. Activations have it, or float32.
            rope: The pages of the rope parts, in `dtype`, if they are not in `tensor`.
            rope_dim: With ggml's formats, how many of a row's last channels are the rope's.
        """
        op = "LatentCache.from_parts"
        require(op, Tensor, tensor=tensor)
        allow(op, Tensor, rope=rope)
        require_value_dtype(op, "dtype", dtype)
        require_size(op, 0, rope_dim=rope_dim)
        if rope is not None and rope_dim:
            raise ValueError(f"{op}: rope_dim must be 0 if rope is given, got {rope_dim}")
        if tensor.dim() != 3 or not tensor[:1, :1].is_contiguous():
            raise ValueError(
                f"{op}: tensor must be [pages, page_size, width] with dense rows, got shape "
                f"{list(tensor.shape)} and strides {tensor.stride()}"
            )
        if rope is not None and rope.dtype != dtype:
            raise TypeError(f"{op}: rope must be {dtype} like dtype, got {rope.dtype}")
        refuse_labelled(op, "tensor", tensor, None)
        if tensor.itemsize > 1 and tensor.stride(2) != 1:
            raise ValueError(f"{op}: tensor must have dense rows, got strides {tensor.stride()}")
        tensor = tensor.view(torch.uint8)
        rope = tensor.new_empty(*tensor.shape[:2], 0, dtype=dtype) if rope is None else rope
        return cls(tensor, rope, parts=parts_named(op, parts, tensor.shape[2], rope_dim))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of entries is made of their bytes: torch.save refuses views in several dtypes."""
        if self._entries is None:
            return super().__reduce_ex__(protocol)
        return LatentCache.from_entries, self._entries

    @property
    def entries(self) -> Tensor | None:
        """The bytes [pages, page_size, entry size] of a cache that is made of entries.

        They are uint8, but int8 where entries of another layout have the size of FlashMLA's. So
        `from_packed` does not take a copy of those for FlashMLA's, and asks for their `format`.
        """
        if self._entries is None:
            return None
        entries, layout = self._entries
        is_lookalike = layout.size == FLASH_MLA.size and layout != FLASH_MLA and not layout.planar
        return entries.view(torch.int8) if is_lookalike else entries

    @property
    def quant(self) -> str | None:
        return next((name for name, dtype in QUANTS.items() if dtype == self.latent.dtype), None)

    def rows(self) -> tuple[Tensor, Tensor]:
        """Views of latent and rope that a page and a row index. In NZ, a row has two axes."""
        if self.nz:
            return by_strip(self.latent), by_strip(self.rope)
        return self.latent, self.rope

    @property
    def groups(self) -> int:
        """Scales for each token."""
        return 0 if self.scale is None else (1, *self.scale.shape)[-1]

    @property
    def pages(self) -> int:
        return self.latent.shape[0]

    @property
    def page_size(self) -> int:
        return self.latent.shape[1]

    @property
    def latent_dim(self) -> int:
        if self.parts:
            return sum(part.width for part in self.parts if not part.is_rope)
        return self.latent.shape[2]

    @property
    def rope_dim(self) -> int:
        if self.parts:
            return sum(part.width for part in self.parts if part.is_rope)
        return self.rope.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its plain values. Activations have it, or float32."""
        return self.rope.dtype

    def __repr__(self) -> str:
        return (
            f"LatentCache(pages={self.pages}, page_size={self.page_size}, "
            f"latent_dim={self.latent_dim}, rope_dim={self.rope_dim}, dtype={self.dtype}"
            + (f", {len(self.parts)} parts" if self.parts else "")
            + (", nz=True" if self.nz else "")
            + (")" if self.quant is None else f", quant={self.quant!r})")
        )


def buffers_of(cache: LatentCache) -> tuple[Tensor | None, ...]:
    """Returns the tensors that a write to the cache changes."""
    if cache._entries is not None:
        return cache._entries[:1]
    return cache.latent, cache.rope, None if cache.static_scale else cache.scale


def scales_by_row(cache: LatentCache) -> Tensor | None:
    """Returns the scales as [pages, page_size, groups], also where they are static."""
    if cache.scale is None or not cache.static_scale:
        return cache.scale
    return cache.scale.expand(cache.pages, cache.page_size, cache.groups)


def versioned_zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Never an inference tensor, which has no version to show a layer that the caller filled it."""
    if torch.compiler.is_compiling():
        return torch.zeros(shape, dtype=dtype, device=device)
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device)


def _static_scale(op: str, given: Any, device: torch.device) -> Tensor:
    if isinstance(given, Tensor):
        require(op, Tensor, static_scale=given)
        if given.dtype == torch.bool or given.is_complex() or given.is_meta:
            raise TypeError(f"{op}: static_scale must hold real numbers, got {given!r:.80}")
    else:
        for value in given if isinstance(given, (tuple, list)) else (given,):
            require_number(op, "static_scale", value)
    scale = torch.as_tensor(given, dtype=torch.float32, device=device)
    if not scale.is_meta and not ((scale > 0) & scale.isfinite()).all():
        raise ValueError(f"{op}: static_scale must be positive and finite, got {given}")
    return scale


def _refuse_any(op: str, when: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{op}: {name} must be left out {when}, got {value!r}")


def as_key_cache(op: str, keys: LatentCache | Tensor, dtype: torch.dtype) -> LatentCache:
    if not isinstance(keys, Tensor):
        require(op, LatentCache, key_cache=keys)
        return keys
    require(op, Tensor, key_cache=keys)
    if keys.dim() != 3:
        raise ValueError(
            f"{op}: key_cache must have shape [pages, page_size, D], got {list(keys.shape)}"
        )
    require_dtype(op, (*VALUE_DTYPES, torch.uint8), key_cache=keys)
    if keys.dtype != torch.uint8:
        return LatentCache(keys, keys[..., :0])
    with Renamed(op, {"tensor": "key_cache", "dtype": "q"}):
        return LatentCache.from_planar(keys, dtype=dtype)
