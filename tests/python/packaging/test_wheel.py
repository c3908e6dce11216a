import os
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

import latenta
from c_api.example import check_example

pytestmark = pytest.mark.build


@pytest.fixture(scope="module")
def wheel(root, run, tmp_path_factory):
    """What `make wheel` builds from the working tree; CPU-only."""
    folder = tmp_path_factory.mktemp("wheel")
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    run(root / "tools/wheel.sh", folder, LATENTA_CUDA="OFF", PATH=path)
    return next(folder.glob("latenta-*manylinux*.whl"))


@pytest.fixture(scope="module")
def home(wheel, run, tmp_path_factory):
    """A new environment. It borrows this one's packages, but not its editable latenta."""
    folder = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/python", "-m", "pip", "install", "--no-deps", "--no-compile", wheel)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def test_it_runs_outside_the_checkout(home, run):
    report = run(home / "bin/latenta", "doctor", cwd=home)
    assert "All operators agree" in report
    assert "this build is CPU-only" in report


def test_the_cpp_example_builds_against_it(root, home, run):
    script = """
import latenta
print(latenta.__file__, latenta._native.__file__, latenta.get_include(), latenta.get_cmake_dir())
print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}))
"""
    *paths, runtimes = run(home / "bin/python", "-c", script, cwd=home).split()
    assert [Path(x).is_relative_to(home) for x in paths] == [True] * 4
    assert runtimes == "1"
    assert Path(paths[2], "latenta/layer.hpp").exists()
    build = home / "example"
    run("cmake", "-S", root / "examples/cpp", "-B", build, "-GNinja", f"-Dlatenta_DIR={paths[3]}")
    run("cmake", "--build", build)
    assert "agrees with prefill" in run(build / "layer_step")


def test_the_c_example_builds_against_it(root, home, run, missing, tmp_path):
    script = "import latenta; print(latenta.get_pkg_config_dir())"
    folder = Path(run(home / "bin/python", "-c", script, cwd=home).strip())
    assert folder.is_relative_to(home)
    check_example(root, run, missing, folder, tmp_path)


def test_the_sdist_has_all_that_a_build_reads(root, run, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "-o", tmp_path, root)
    with tarfile.open(tmp_path / f"latenta-{latenta.__version__}.tar.gz") as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    folders = ("bindings", "cmake", "include", "src")
    read = {str(x.relative_to(root)) for y in folders for x in (root / y).rglob("*") if x.is_file()}
    assert read | {"CMakeLists.txt", "pyproject.toml", "python/latenta/__init__.py"} <= held
    assert not [name for name in held if name.startswith(("build/", ".venv/"))]


def test_the_wheel_is_tied_to_no_torch_and_shares_openmp(wheel, run, tmp_path):
    assert ("-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    with zipfile.ZipFile(wheel) as archive:
        assert "latenta/py.typed" in archive.namelist()
        module, shared = sorted(name for name in archive.namelist() if ".so" in name)
        assert shared == "latenta/lib/liblatenta.so"
        for library in (module, shared):
            needed = run("readelf", "--dynamic", archive.extract(library, tmp_path))
            assert "omp" in needed
            assert "libtorch" not in needed
            assert "libc10" not in needed
