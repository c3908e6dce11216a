"""The tests of the llama.cpp plug-in. `make test-llama` builds what they need."""

from pathlib import Path

import pytest

from llama.programs import BIN, SOURCE, run


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="of test-backend-ops, not a sample")


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Compiles a C program of this folder against a build of llama.cpp."""

    def compile_program(name, *libraries, source=SOURCE, binaries=BIN):
        program = tmp_path_factory.mktemp("programs") / name
        headers = [f"-I{source}/include", f"-I{source}/ggml/include"]
        linked = [f"-L{binaries}", f"-Wl,-rpath,{binaries}", *libraries, "-lggml", "-lggml-base"]
        run(["cc", Path(__file__).with_name(f"{name}.c"), "-o", program, *headers, *linked])
        for back_end in binaries.glob("libggml-cpu*"):  # ggml looks for it beside the program.
            program.with_name(back_end.name).symlink_to(back_end)
        return program

    return compile_program
