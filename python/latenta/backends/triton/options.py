"""Everything that a launch takes from the chip's architecture."""

from typing import Literal, NamedTuple


class Tile(NamedTuple):
    rows: int  # Queries times heads, or tokens of a product
    columns: int  # Keys, or outputs of a product
    width: int  # The most channels that are held at once
    warps: int = 4
    stages: int = 1


class Options(NamedTuple):
    narrow: Tile  # Attention in 16 bits, with heads of up to its width
    wide: Tile  # With wider ones
    exact: Tile = Tile(16, 16, 128)  # In float32, and from an 8-bit cache
    product: Tile = Tile(64, 64, 64)
    merge: int = 2048  # Values in a tile of a merge
    # The operands of fp8 products. NVIDIA's fp8 tensor cores keep too few bits of a sum for
    # latenta's accuracy, and float16 holds every code exactly.
    fp8: Literal["e4m3fn", "e4m3fnuz", "float16"] = "float16"
    compiler: tuple[tuple[str, int], ...] = ()  # Options that only this architecture takes
    # Whether it runs any grid, address and mask well. If not, the grid is its cores, a tile's rows
    # lie at one stride, its keys in one page, and its offsets in 32 bits.
    gathers: bool = True


# gfx950 takes no kpack but 1.
ARCHITECTURES = {
    "gfx942": Options(
        Tile(128, 64, 128),
        Tile(32, 32, 512),
        Tile(16, 16, 512),
        fp8="e4m3fnuz",
        compiler=(("kpack", 2), ("matrix_instr_nonkdim", 16)),
    ),
    "gfx950": Options(
        Tile(128, 64, 128, stages=2),
        Tile(32, 32, 512, stages=2),
        Tile(16, 16, 512),
        Tile(64, 64, 128, stages=2),
        fp8="e4m3fn",
        compiler=(("matrix_instr_nonkdim", 16),),
    ),
    "sm_80": Options(
        Tile(128, 64, 128, 8, 2),
        Tile(32, 32, 512, 8, 2),
        product=Tile(64, 64, 64, stages=3),
    ),
    "sm_90": Options(
        Tile(128, 64, 128, 8, 3),
        Tile(64, 32, 512, 8, 2),  # `wgmma` needs 64 rows.
        product=Tile(64, 64, 64, stages=3),
    ),
    # Within 192 KiB of unified buffer, on the 910B, the A3 and the 950.
    "Ascend": Options(
        Tile(64, 64, 128),
        Tile(16, 64, 512),
        Tile(16, 32, 128),
        Tile(32, 64, 32),
        gathers=False,
    ),
    # It pays by the step, whatever its size.
    "interpreter": Options(
        Tile(128, 512, 128),
        Tile(128, 512, 256),
        Tile(128, 512, 256),
        Tile(128, 128, 256),
        1 << 16,
        "e4m3fnuz",
    ),
}
# Within the 48 KiB of shared memory that any GPU has.
SAFE = Options(Tile(32, 32, 128), Tile(16, 16, 256))


def options_for(architecture: str) -> Options:
    return ARCHITECTURES.get("Ascend" if architecture.startswith("Ascend") else architecture, SAFE)
