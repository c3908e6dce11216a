"""The README's `pip install`, with the system's own tools, and with toolchains that fail."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import latenta

pytestmark = pytest.mark.build

OWN_TOOLS = Path(sys.executable).parent
SYSTEM_PATH = os.pathsep.join(x for x in os.get_exec_path() if Path(x) != OWN_TOOLS)


def test_pip_installs_it_from_a_git_url_into_a_new_environment(root, run, tmp_path):
    repository, home, scratch = tmp_path / "latenta.git", tmp_path / "home", tmp_path / "scratch"
    run("git", "init", "--bare", repository)
    git = ["git", f"--git-dir={repository}", f"--work-tree={root}"]
    run(*git, "add", "--all", cwd=root)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All")
    run(sys.executable, "-m", "venv", home)
    scratch.mkdir()
    system = {"PATH": f"{home / 'bin'}{os.pathsep}{SYSTEM_PATH}", "cwd": home}
    torch = re.search("^torch==.*", (root / "requirements.txt").read_text(), re.MULTILINE)[0]
    # With the folder and the flags of `make install`, ccache has most of the objects.
    like_make = ["--config-settings=build-dir=build/python"]
    strict = "ON" if os.environ.get("CI") else "OFF"
    like_make.append(f"--config-settings=cmake.define.LATENTA_WERROR={strict}")
    url = f"latenta[transformers] @ git+file://localhost{repository}"  # Old pips need a host.
    cached = {"TMPDIR": str(scratch), "CCACHE_BASEDIR": str(scratch)}
    run("pip", "install", "--no-compile", torch, url, *like_make, **system, **cached)

    report = run("latenta", "doctor", **system)
    assert "All operators agree" in report
    if latenta.cuda_architectures():
        assert "CUDA: built for architectures" in report
    assert "Agreement with" in run("latenta", "demo", "--synthetic", "--prompt-tokens=64", **system)
    assert ".[serve]" in run("latenta", "serve", fails=True, **system)
    shutil.rmtree(home)  # pytest would keep this gigabyte.


@pytest.fixture
def configure(root, run, tmp_path, missing):
    """Configures a build whose nvcc first runs some lines of shell."""
    if not (nvcc := shutil.which("nvcc")):
        missing("nvcc is not on the path")

    def call(*options, lines="", fails=False, **variables):
        wrapper = tmp_path / "nvcc"
        wrapper.write_text(f'#!/bin/sh\n{lines}\nexec "{nvcc}" "$@"\n')
        wrapper.chmod(0o755)
        variables |= {"CUDACXX": str(wrapper), "CUDAARCHS": "80", "CCACHE_DISABLE": "1"}
        command = ["cmake", "-S", root, "-B", tmp_path / "build", "-GNinja", *options]
        return " ".join(run(*command, fails=fails, **variables).split())

    return call


def failing_on(word, message):
    return f'case "$*" in *{word}*) echo "{message}" >&2; exit 1;; esac'


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("echo cicc: not found >&2; exit 127", "enable_language"),
        ('set -- -ccbin /bin/false "$@"', "enable_language"),
        (failing_on("trial.cu", "cuda_runtime.h: No such file"), "cuda_runtime.h: No such file"),
    ],
    ids=["a broken nvcc", "a host compiler that fails", "a missing header"],
)
def test_a_toolchain_that_cannot_build_cuda_gives_a_cpu_build(configure, tmp_path, lines, reason):
    said = configure(lines=lines)
    assert reason in said.partition("this build is CPU-only, as its toolchain")[2]
    rules = (tmp_path / "build/build.ninja").read_text()
    assert "absent.cpp" in rules
    assert ".cu.o" not in rules


def test_an_old_cmake_is_an_error_only_if_cuda_is_required(configure, tmp_path):
    toolchain = tmp_path / "old.cmake"
    toolchain.write_text("set(CMAKE_VERSION 3.25.1)")
    reason = "needs CMake 3.25.2 or later, got 3.25.1"
    assert reason in configure(f"-DCMAKE_TOOLCHAIN_FILE={toolchain}").partition("CPU-only")[2]
    assert reason in configure("-DLATENTA_CUDA=ON", fails=True)
