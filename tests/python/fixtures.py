"""Fixtures for tests here and in tests/vllm."""

import gc
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from latenta.backends.interface import watching


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Collections skip the imported modules. Each would take half a second."""
    gc.freeze()
    yield
    gc.unfreeze()  # At exit, nanobind would report what is frozen as a leak.


@pytest.fixture
def kernels():
    """Counts the kernels that are launched, by operator, inside a layer's call too."""
    calls = Counter()
    with watching(lambda name: calls.update([name])):
        yield calls


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run():
    """Runs a command, with this environment's tools at hand, and returns what it printed."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("LATENTA_")
    }
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"

    def call(*command, cwd=None, fails=False, **variables):
        done = subprocess.run(
            [str(part) for part in command],
            cwd=cwd,
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert (done.returncode != 0) == fails, done.stdout[-6000:]
        return done.stdout

    return call


@pytest.fixture(scope="session")
def missing():
    """Skips for want of a system package; CI installs them all, so there it is a failure."""
    return lambda reason: (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """SmolLM2-135M-Instruct in float32, and a folder with its exact conversion."""
    from latenta.cli import main, sample
    from latenta.cli.checkpoints import UnreachableError, load_model

    try:
        source = load_model(sample.SOURCE, torch.float32)
    except UnreachableError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("smollm2")
    assert main(["convert", sample.SOURCE, str(folder), "--check-tokens", "64"]) == 0
    return source, str(folder)
