"""The choice of kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import latenta
from latenta.models.synthetic import Random

SETS = latenta.instruction_sets()
SCRIPT = """
import sys, torch, latenta
latenta.bmm_transpose(torch.ones(1, 1, 1), torch.ones(1, 1, 1))
assert "transformers" not in sys.modules
print(latenta.active_isa())
"""


def run_with(**variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("LATENTA_")}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.run(
        command, env=clean | variables, capture_output=True, text=True, check=False
    )


def test_the_fastest_set_that_can_run_is_the_default():
    assert run_with(LATENTA_BACKEND="cpu").stdout.strip() == next(
        x.name for x in SETS if x.supported
    )


def test_the_environment_forces_a_set():
    assert run_with(LATENTA_ISA="portable").stdout.strip() == "portable"


@pytest.mark.parametrize(("name", "value"), [("LATENTA_ISA", "mmx"), ("LATENTA_BACKEND", "tpu")])
def test_a_choice_that_cannot_run_fails_clearly(name, value):
    last_line = run_with(**{name: value}).stderr.splitlines()[-1]
    assert last_line.startswith(f"ValueError: {name} must be")
    assert last_line.endswith(f"got '{value}'")


def test_a_forced_gpu_refuses_cpu_tensors():
    last_line = run_with(LATENTA_BACKEND="cuda").stderr.splitlines()[-1]
    if latenta.cuda_architectures():
        assert last_line.endswith("must be on cuda, which LATENTA_BACKEND forces, got cpu")
    else:
        assert last_line.endswith("as this build was made without nvcc, got 'cuda'")


def test_selecting_an_unknown_set_changes_nothing():
    before = latenta.active_isa()
    with pytest.raises(ValueError, match=r"name must be one of .*portable, got 'mmx'"):
        latenta.select_isa("mmx")
    assert latenta.active_isa() == before


def test_each_set_runs_kernels_of_its_own():
    # Each sums in another order, which leaves its mark on the last bits. What these three add to
    # the set below them is for other products.
    alike = ("amx", "avx512_vnni", "neon")
    random, before = Random(), latenta.active_isa()
    a, b = random.normal(1, 1, 4096), random.normal(1, 64, 4096).mT
    names = [x.name for x in SETS if x.supported and x.name not in alike]
    results = set()
    for name in names:
        latenta.select_isa(name)
        results.add(latenta.bmm_transpose(a, b, out_dtype=torch.float32).numpy().tobytes())
    latenta.select_isa(before)
    assert len(results) == len(names)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_openmp_runtime_serves_pytorch_and_latenta():
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len([path for path in loaded if Path(path).name.startswith("libgomp.so")]) == 1


def test_a_forked_child_runs_on_one_thread(run):
    script = """
import os, signal, torch, latenta
torch.set_num_threads(2)
a, b = torch.ones(64, 8, 256), torch.ones(8, 256, 256)
latenta.bmm_transpose(a, b)
if os.fork() == 0:
    signal.alarm(60)
    torch.set_num_threads(1)
    os._exit(int(latenta.bmm_transpose(a, b)[0, 0, 0] != 256))
print("status", os.wait()[1])
"""
    assert "status 0" in run(sys.executable, "-c", script)
