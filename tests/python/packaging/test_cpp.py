"""The C and C++ libraries, built and used with CMake alone."""

import platform
import re
import shutil
from pathlib import Path

import pytest

from c_api.example import assert_agrees, check_example

pytestmark = pytest.mark.build

GOOGLETEST = "/usr/src/googletest"  # Where Debian's libgtest-dev puts it


@pytest.fixture(scope="module")
def installed(root, run, tmp_path_factory):
    """An installation that has been moved, so that no absolute path in it can work."""
    build, prefix = root / "build/release", tmp_path_factory.mktemp("prefix") / "first"
    options = ["-DLATENTA_WERROR=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    run("cmake", "-S", root, "-B", build, "-G", "Ninja", *options)
    run("cmake", "--build", build)
    run("cmake", "--install", build, "--prefix", prefix)
    return prefix.rename(prefix.with_name("moved"))


def built(run, source, installed, build, program="layer_step"):
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={installed}")
    run("cmake", "--build", build)
    return build / program


@pytest.fixture(scope="module")
def example(root, run, installed, tmp_path_factory):
    return built(run, root / "examples/cpp", installed, tmp_path_factory.mktemp("example"))


def test_the_example_finds_the_package_and_runs_a_layer(example, run):
    assert "agrees with prefill" in run(example)


def test_the_c_example_builds_with_pkg_config(root, run, missing, installed, tmp_path):
    (folder,) = installed.rglob("pkgconfig")
    check_example(root, run, missing, folder, tmp_path)
    assert "[liblatenta.so.0]" in run("readelf", "--dynamic", tmp_path / "paged_attention")


def test_the_c_example_builds_with_cmake_and_no_cpp_compiler(root, run, installed, tmp_path):
    assert_agrees(run(built(run, root / "examples/c", installed, tmp_path, "paged_attention")))


def test_the_example_of_the_first_release_still_builds_and_runs(root, run, installed, tmp_path):
    shutil.copy(root / "examples/cpp/CMakeLists.txt", tmp_path)
    shutil.copy(root / "tests/python/released/0.1.0-example.cpp", tmp_path / "layer_step.cpp")
    assert "agrees with plain loops" in run(built(run, tmp_path, installed, tmp_path / "build"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has several builds")
class TestOlderProcessors:
    @pytest.mark.parametrize(
        ("processor", "chosen"), [("Nehalem", "portable"), ("Haswell", "avx2")]
    )
    def test_they_get_kernels_that_they_can_run(self, example, run, missing, processor, chosen):
        if not shutil.which("qemu-x86_64"):
            missing("qemu-user is not installed")
        emulated = ("qemu-x86_64", "-cpu", processor, example)
        assert f"on the {chosen} kernels agrees with prefill" in run(*emulated)
        assert "'avx512', which cannot run here" in run(*emulated, fails=True, LATENTA_ISA="avx512")

    @pytest.mark.usefixtures("installed")
    @pytest.mark.parametrize("name", ["avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"])
    def test_no_wide_code_can_stand_in_for_a_shared_function(self, root, run, name):
        objects = list((root / f"build/release/src/CMakeFiles/latenta_{name}.dir").rglob("*.o"))
        symbols = run("nm", "--demangle", "--extern-only", "--defined-only", *objects)
        functions = re.findall(r" [TW] (.*)", symbols)
        assert functions
        assert [
            x for x in functions if f"::{name}::" not in x and x != "__clang_call_terminate"
        ] == []


def test_the_cpp_tests_pass_under_asan_and_ubsan(run, sanitized, missing, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(probe CXX)\nfind_package(GTest)"
    )
    if "Could NOT find GTest" in run(
        "cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja"
    ):
        missing("GoogleTest is not installed (Debian: libgtest-dev)")
    build = sanitized("latenta_tests", "LATENTA_TESTS")
    output = run(build / "tests/cpp/latenta_tests")
    assert {"portable", "avx512_bf16", "amx"} <= sets_that_passed(output)


def test_the_cpp_tests_pass_with_clang_and_without_openmp(root, run, missing):
    if not shutil.which("clang++-19"):
        missing("clang-19 is not installed")
    build = root / "build/clang"
    options = {
        "CMAKE_CXX_COMPILER": "clang++-19",
        "CMAKE_CXX_FLAGS_RELEASE": "-O0",  # The kernels keep their own level.
        "LATENTA_CUDA": "OFF",
        "LATENTA_ISAS": "",
        "LATENTA_OPENMP": "OFF",
        "LATENTA_TESTS": "ON",
        "LATENTA_WERROR": "ON",
    }
    run(
        "cmake", "-S", root, "-B", build, "-G", "Ninja", *(f"-D{k}={v}" for k, v in options.items())
    )
    run("cmake", "--build", build, "--target", "latenta_tests")
    assert "omp" not in run("ldd", build / "tests/cpp/latenta_tests")
    assert sets_that_passed(run(build / "tests/cpp/latenta_tests")) == {"portable"}


def sets_that_passed(output):
    return set(re.findall(r"\[       OK \] \S+DecodeMatchesPlainLoops/(\w+)_bfloat16", output))


# By this machine: the other architecture, the sets to test there, and what QEMU's processors get.
OTHER = {
    "x86_64": (
        "aarch64",
        ["neon", "neon_bf16"],
        {"cortex-a53": "portable", "neoverse-n1": "neon", "max": "neon_bf16"},
    ),
    "aarch64": ("x86_64", ["avx2"], {"Nehalem": "portable", "Haswell": "avx2"}),
}


def test_the_other_architecture_passes_under_qemu(root, run, missing):
    machine, sets, processors = OTHER[platform.machine()]
    compiler, qemu = f"{machine}-linux-gnu-g++", f"qemu-{machine}"
    if not (shutil.which(compiler) and shutil.which(qemu) and Path(GOOGLETEST).is_dir()):
        missing(f"{compiler}, qemu-user or GoogleTest's source is not installed")
    build = root / "build" / machine
    options = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": machine,
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_C_COMPILER": f"{machine}-linux-gnu-gcc",
        "CMAKE_CXX_FLAGS_RELEASE": "-O0",  # The kernels keep their own level.
        "LATENTA_CUDA": "OFF",
        "LATENTA_ISAS": ";".join(sets),
        "LATENTA_TESTS": "ON",
        "LATENTA_WERROR": "ON",
        "LATENTA_GOOGLETEST": GOOGLETEST,
    }
    run(
        "cmake", "-S", root, "-B", build, "-G", "Ninja", *(f"-D{k}={v}" for k, v in options.items())
    )
    run("cmake", "--build", build, "--target", "latenta_tests")

    def tests(processor, *arguments):
        emulated = qemu, "-L", f"/usr/{machine}-linux-gnu", "-cpu", processor
        return run(*emulated, build / "tests/cpp/latenta_tests", *arguments)

    assert sets_that_passed(tests("max", "--gtest_filter=Kernels/*")) == {"portable", *sets}
    for processor, chosen in processors.items():
        assert f"By default: {chosen}\n" in tests(processor, "--gtest_filter=SelfCheck.Every*")
