"""Every kernel compiles for every chip, with the options that it would get there."""

import pytest
from triton.runtime import JITFunction

from backends.compiling import CHIPS, compiling
from backends.launches import CALLS
from latenta.backends.triton import attention_kernel, cache, merge, options, products

KERNELS = {
    name
    for module in (attention_kernel, cache, merge, products)
    for name, value in vars(module).items()
    if isinstance(value, JITFunction) and name.endswith("_kernel")
}
FP8_INSTRUCTIONS = {"gfx942": "v_mfma_f32_16x16x32_fp8_fp8", "gfx950": "_f8f6f4"}
# On NVIDIA, whose compiler is the slowest, the CUDA back end takes these by default.
OF_OTHER_MAKERS = {"mixed formats", "decode from NZ", "decode of int8 queries", "fnuz product"}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, root):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(root / "build/triton"))


@pytest.mark.parametrize("chip", CHIPS)
def test_every_kernel_compiles_and_fits(chip):
    with compiling(chip) as kernels:
        for name, call in CALLS.items():
            if not (chip.startswith("sm_") and name in OF_OTHER_MAKERS):
                call()
    assert {kernel.name for kernel in kernels} == KERNELS
    assert all(kernel.kernel.startswith(b"\x7fELF") for kernel in kernels)


@pytest.mark.parametrize("chip", FP8_INSTRUCTIONS)
def test_amd_multiplies_in_its_own_fp8(chip):
    with compiling(chip) as kernels:
        CALLS["fp8 product"]()
    assert FP8_INSTRUCTIONS[chip] in kernels[0].asm["amdgcn"]
    assert ("f8E4M3FNUZ" in kernels[0].asm["ttir"]) == (chip == "gfx942")


def test_the_table_has_no_row_that_is_not_compiled():
    # test_ascend.py compiles the last.
    assert set(options.ARCHITECTURES) - set(CHIPS) == {"interpreter", "Ascend"}
    assert options.options_for("gfx1201") == options.options_for("gfx90a") == options.SAFE


def test_kpack_2_on_gfx950_is_caught(monkeypatch):
    row = options.ARCHITECTURES["gfx950"]._replace(compiler=(("kpack", 2),))
    monkeypatch.setitem(options.ARCHITECTURES, "gfx950", row)
    # Triton asserts, or in later releases warns and overrides.
    with (
        pytest.raises((AssertionError, UserWarning, ValueError), match="kpack"),
        compiling("gfx950"),
    ):
        CALLS["product"]()


def test_too_much_shared_memory_is_caught(monkeypatch):
    row = options.ARCHITECTURES["gfx942"]._replace(product=options.Tile(128, 128, 256, stages=2))
    monkeypatch.setitem(options.ARCHITECTURES, "gfx942", row)
    with pytest.raises(ValueError, match="bytes of gfx942's 65536"), compiling("gfx942"):
        CALLS["product"]()
