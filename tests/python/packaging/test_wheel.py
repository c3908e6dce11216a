import sys
import sysconfig
import zipfile

import pytest

pytestmark = pytest.mark.build


@pytest.fixture(scope="module")
def wheel(root, run, tmp_path_factory):
    """Built by pip from the repository's git URL, in an environment that has no torch; CPU-only."""
    folder = tmp_path_factory.mktemp("wheel")
    source = f"git+{root.as_uri()}" if (root / ".git").exists() else root
    # With the folder and flags of CI's own build, ccache has every object already.
    alike = (
        [
            "--config-settings=build-dir=build/python",
            "--config-settings=cmake.define.LATENTA_WERROR=ON",
        ]
        if source != root
        else []
    )
    variables = {"LATENTA_CUDA": "OFF", "TMPDIR": str(folder), "CCACHE_BASEDIR": str(folder)}
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir"]
    run(*pip, *alike, "-w", folder, source, cwd=folder, **variables)
    return next(folder.glob("latenta-*.whl"))


def test_the_wheel_works_outside_the_checkout(wheel, run, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path)
    python = tmp_path / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", wheel)
    # Its dependencies are borrowed from this environment; the editable latenta here is not.
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(
        python,
        "-c",
        "import latenta; print(latenta.__file__, latenta._native.__file__)",
        cwd=tmp_path,
    )
    assert where.count(str(packages)) == 2
    report = run(tmp_path / "bin/latenta", "doctor", cwd=tmp_path)
    assert "All operators agree" in report
    assert "this build is CPU-only" in report


def test_the_wheel_is_tied_to_no_torch_and_shares_openmp(wheel, run, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        assert "latenta/py.typed" in archive.namelist()
        (library,) = (name for name in archive.namelist() if name.endswith(".so"))
        needed = run("readelf", "--dynamic", archive.extract(library, tmp_path))
    assert "omp" in needed
    assert "libtorch" not in needed
    assert "libc10" not in needed
