"""A byte format as data: the parts that a cache's rows are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from latenta._core.arguments import VALUE_DTYPES, require, require_items, require_size

E4M3, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
_STORED = *VALUE_DTYPES, torch.int8, INT4, E4M3, E8M0, E2M1
BLOCK = 32  # The channels that share a float16 scale


class BytePlace(NamedTuple):
    """A run of each row's bytes starts at `plane * page_size + row * pitch + offset` in its page.

    A page is a series of planes, each with `pitch` bytes of every row. `plane` counts the bytes
    that a row has in earlier ones. Codes that reach past the pitch go on in the planes that follow.
    """

    plane: int = 0
    pitch: int = 0
    offset: int = 0


class RowPart(NamedTuple):
    """Consecutive channels that are stored alike: `value = code * scale[group]`.

    Attributes:
        storage: A value dtype, float8_e4m3fn, int8, int4 or float4_e2m1fn_x2. An int4 code is a
            nibble minus 8, and a group's first half is in the low nibbles.
        groups: Scales of a row, which split `width` evenly; 0 for none.
        scale: float32, float8_e8m0fnu or float8_e4m3fn; or float16 for ggml's blocks, which are
            groups of 32 int8 or int4 codes.
        scale_interleave: With n, the scales are stored in the order 0, n, 2n, ..., 1, n + 1, ...
        is_rope: Otherwise the channels are the latent's, which come first.
        group_pitch: With float16 scales, the bytes from one group's codes, and from its scale, to
            the next group's; 0 if both are dense.
    """

    width: int
    storage: torch.dtype
    codes: BytePlace
    groups: int = 0
    scale: torch.dtype = torch.float32
    scales: BytePlace = BytePlace()
    scale_interleave: int = 1
    is_rope: bool = False
    group_pitch: int = 0


# FlashMLA's, by the bytes of a token.
FORMATS = {
    "584": (
        RowPart(448, E4M3, BytePlace(0, 576), 7, E8M0, BytePlace(576, 8)),
        RowPart(64, torch.bfloat16, BytePlace(0, 576, 448)),
    ),
    "528": (RowPart(512, E4M3, BytePlace(0, 528), 16, E8M0, BytePlace(0, 528, 512)),),
    "528-planar": (RowPart(512, E4M3, BytePlace(0, 512), 16, E8M0, BytePlace(512, 16)),),
    "288": (RowPart(512, E2M1, BytePlace(0, 288), 32, E4M3, BytePlace(0, 288, 256)),),
    "288-planar": (RowPart(512, E2M1, BytePlace(0, 256), 32, E4M3, BytePlace(256, 32)),),
    "352": (
        RowPart(512, E2M1, BytePlace(0, 352), 32, E4M3, BytePlace(0, 352, 320), 4),
        RowPart(64, E4M3, BytePlace(0, 352, 256), is_rope=True),
    ),
}

# ggml's, with their codes and the bytes of a block, which starts with its scale.
_BLOCKS = {"q8_0": (torch.int8, 34), "q4_0": (INT4, 18)}


def _block_parts(op: str, name: str, size: int, rope_dim: int) -> tuple[RowPart, ...]:
    storage, pitch = _BLOCKS[name]
    if size == 0 or size % pitch:
        raise ValueError(f"{op}: tensor must have a multiple of {pitch} bytes a token, got {size}")
    width = size // pitch * BLOCK
    if rope_dim % BLOCK or rope_dim >= width:
        raise ValueError(
            f"{op}: rope_dim must be a multiple of {BLOCK} below a row's {width}, got {rope_dim}"
        )

    def part(first: int, count: int) -> RowPart:
        start = first // BLOCK * pitch
        codes, scales = BytePlace(0, size, start + 2), BytePlace(0, size, start)
        return RowPart(
            count, storage, codes, count // BLOCK, torch.float16, scales, 1, first > 0, pitch
        )

    latent = part(0, width - rope_dim)
    return (latent, part(latent.width, rope_dim)) if rope_dim else (latent,)


def parts_named(
    op: str, parts: str | Sequence[RowPart], size: int, rope_dim: int
) -> tuple[RowPart, ...]:
    """A named format must be one of rows of `size` bytes."""
    if isinstance(parts, str) and parts in _BLOCKS:
        return _block_parts(op, parts, size, rope_dim)
    if rope_dim:
        raise ValueError(f"{op}: rope_dim must be 0 unless parts is q8_0 or q4_0, got {rope_dim}")
    if isinstance(parts, str):
        if parts not in FORMATS:
            names = ", ".join([*FORMATS, *_BLOCKS])
            raise ValueError(f"{op}: parts must be one of {names}, got {parts!r}")
        if size != int(parts[:3]):
            raise ValueError(f"{op}: tensor must have {parts[:3]} bytes a token, got {size}")
        return FORMATS[parts]
    if isinstance(parts, RowPart) or not isinstance(parts, (tuple, list)) or not parts:
        raise TypeError(f"{op}: parts must be a format's name or a list of RowPart, got {parts!r}")
    return tuple(parts)


def check_parts(op: str, parts: Sequence[RowPart]) -> None:
    """Checks their types. Each operator checks that they fit the rows."""
    if any(parts is known for known in FORMATS.values()):
        return
    require_items(op, "parts", parts, RowPart)
    for i, part in enumerate(parts):
        for name, value in part._asdict().items():
            _check_member(op, f"parts[{i}].{name}", value, RowPart.__annotations__[name])


def _check_member(op: str, name: str, value: object, kind: type) -> None:
    require(op, kind, **{name: value})
    if isinstance(value, BytePlace):
        require_size(op, 0, **{f"{name}.{x}": n for x, n in value._asdict().items()})
    if kind is int:
        require_size(op, 0, **{name: value})
    if kind is torch.dtype and value not in _STORED:
        raise TypeError(f"{op}: {name} must be a dtype that a cache can hold, got {value}")
