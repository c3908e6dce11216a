"""Fixtures for tests here and in tests/vllm."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import latenta


@pytest.fixture
def kernels(monkeypatch):
    """Counts the calls that reach the native library and return, by operator."""
    calls = Counter()
    for name, native in latenta._registry.NATIVE.items():

        def counted(*args, name=name, native=native):
            native(*args)
            calls[name] += 1

        monkeypatch.setitem(latenta._registry.NATIVE, name, counted)
    return calls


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
