"""Every kernel compiles for Ascend's chips, fits their buffer, and keeps its masks."""

import json
import sys

import pytest

from backends.launches import CALLS

pytestmark = pytest.mark.build

KERNELS = {"attention_kernel", "merge_kernel", "product_kernel", "write_cache_kernel"}


@pytest.fixture
def in_ascend_triton(root, run, missing):
    if sys.version_info >= (3, 12):
        pytest.skip("triton-ascend 3.2.0 has no wheel for Python 3.12 or later")
    if not (root / "build/ascend/stamp").exists():
        missing("Ascend's compiler is not installed: make ascend-compiler")
    paths = f"{root / 'build/ascend'}:{root / 'tests/python'}"
    return lambda *arguments: run(sys.executable, *arguments, PYTHONPATH=paths, OMP_NUM_THREADS="1")


@pytest.fixture
def compiled(in_ascend_triton):
    def for_chip(*arguments):
        lines = in_ascend_triton("-m", "backends.for_ascend", *arguments).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    return for_chip


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910_9391"], ids=["910B", "A3"])
def test_every_kernel_compiles_and_keeps_its_masks(compiled, chip):
    reports = compiled(chip)
    ours = [each for each in reports if each["call"] in CALLS]
    assert {each["call"] for each in ours} == set(CALLS)
    assert {each["kernel"] for each in ours} == KERNELS
    for each in ours:
        assert (each["complaints"], each["lost_masks"], each["row_loops"]) == ([], 0, 0), each
        assert each["masks"] > 0
        assert not each["wide"]
        assert each["grid"] == min(each["programs"], {"mix": 24, "aiv": 48}[each["cores"]])
    assert any(each["programs"] > each["grid"] for each in ours)

    faulty = {each["call"]: each for each in reports}
    assert "ub overflow" in " ".join(faulty["too large"]["complaints"])
    assert (faulty["divided mask"]["masks"], faulty["divided mask"]["lost_masks"]) == (2, 1)
    assert faulty["gathered rows"]["row_loops"] > 0


def test_the_950_as_it_comes(compiled):
    """This release of the compiler does not claim that chip."""
    reports = compiled("Ascend950PR_9599", "product", "decode")
    assert not any(each["lost_masks"] for each in reports)
    if failed := {
        each["kernel"]: each["complaints"][0][-60:] for each in reports if each["complaints"]
    }:
        pytest.xfail(f"on the 950: {failed}")


def test_an_npu_gets_these_kernels(in_ascend_triton):
    script = "from latenta.backends.choice import choose\n"
    script += (
        "print(*(choose(op, 'npu').name for op in ('mla_decode', 'paged_attention', 'mrope')))"
    )
    script += "\nfrom latenta.cli import doctor; doctor.CHECKS = {}; doctor.run(None)"
    output = in_ascend_triton("-c", script)
    assert "Triton Triton PyTorch" in output
    assert "On npu, Triton: bmm_transpose" in output
