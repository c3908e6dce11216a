"""The header and the shared library, as this environment has installed them."""

import re
import sys

import latenta
from c_api.binding import FUNCTIONS
from c_api.example import check_example


def test_the_generated_files_are_those_of_the_cpp_headers(root, run):
    run(sys.executable, root / "tools/fields.py", "--check")


def test_the_library_exports_the_header_and_nothing_else(run):
    symbols = run("nm", "--dynamic", "--defined-only", latenta.get_library())
    assert {x.split()[-1] for x in symbols.splitlines()} == {f"latenta_{x}" for x in FUNCTIONS}
    dynamic = run("readelf", "--dynamic", latenta.get_library())
    assert "soname: [liblatenta.so]" in dynamic
    assert not re.search("NEEDED.*lib(cu|python|torch)", dynamic)


def test_the_example_runs(root, run, missing, tmp_path):
    check_example(root, run, missing, latenta.get_pkg_config_dir(), tmp_path)
