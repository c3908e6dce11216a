"""The witnesses of the Hopper kernel that need a compiler: ptxas, CuTe and the probes."""

import re
import shutil

import pytest

pytestmark = pytest.mark.build

PROBES = ["shared_scores", "held_scores", "values", "rounding", "codes", "boxes"]
FOR_HOPPER = "--generate-code=arch=compute_90a,code=sm_90a"


@pytest.fixture
def nvcc(root, run, missing):
    if not shutil.which("nvcc"):
        missing("nvcc is not installed")
    flags = "-std=c++20", "--expt-relaxed-constexpr", "-Isrc", "-Iinclude"
    return lambda *arguments: run("nvcc", *flags, *arguments, cwd=root)


def test_ptxas_neither_spills_nor_serialises_the_products(nvcc, tmp_path):
    """It reports a serialised pipeline as information, which no flag makes an error."""
    source = "src/cuda/hopper/latent_attention.cu"
    report = nvcc(FOR_HOPPER, "-O3", "-cubin", "-Xptxas=-v", source, "-o", tmp_path / "cubin")
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * 12
    assert not re.search(r"\(C75\d\d\)", report), report


def test_layouts_and_descriptors_are_those_of_cute(root, nvcc, run, missing, tmp_path):
    headers = root / "build/cute/cutlass_library/source/include"
    if not headers.exists():
        missing("CuTe is not installed: make cute")
    nvcc("-isystem", headers, "tests/hopper/against_cute.cu", "-o", tmp_path / "compare")
    assert re.search(r"^0 of \d{6} differ", run(tmp_path / "compare"), re.MULTILINE)


def test_the_probes_compile_for_a_gpu(nvcc, run, tmp_path):
    nvcc(FOR_HOPPER, "tests/hopper/probes.cu", "-o", tmp_path / "probes")
    assert run(tmp_path / "probes").split() == PROBES


@pytest.fixture(scope="module")
def emulated_outputs(root, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    parts = ("block", "bulk_copies", "fiber", "runtime", "tensor_cores", "warpgroups")
    sources = ["tests/hopper/probes.cu", *(f"tests/emulation/{x}.cpp" for x in parts)]
    headers = [f"-I{x}" for x in ("tests/emulation/include", "tests/emulation", "src", "include")]
    run("c++", "-std=c++20", "-w", *headers, "-xc++", *sources, "-o", folder / "probes", cwd=root)
    return {name: (run(folder / "probes", name, folder / name), folder / name) for name in PROBES}


@pytest.mark.parametrize("name", PROBES)
def test_an_emulated_probe_agrees_with_plain_arithmetic(emulated_outputs, name):
    assert emulated_outputs[name][0] == "0 values are wrong\n"


@pytest.mark.parametrize("name", PROBES)
def test_an_emulated_probe_gives_the_bits_of_hardware(root, emulated_outputs, name):
    saved = root / f"tests/hopper/saved/{name}.bin"
    if not saved.exists():
        pytest.skip("no GPU's output has been saved yet")
    assert emulated_outputs[name][1].read_bytes() == saved.read_bytes()
