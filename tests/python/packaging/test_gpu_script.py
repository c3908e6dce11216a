"""tools/gpu.sh, as far as it goes without a GPU."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch

from latenta.bench import gpu_cases, headline_cases
from latenta.cli import bench, main


@pytest.fixture
def variables(tmp_path):
    """The wheel is empty, so the stages run on the latenta under test."""
    with zipfile.ZipFile(tmp_path / "empty-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("empty-1.dist-info/METADATA", "Name: empty\nVersion: 1\n")
        wheel.writestr("empty-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("empty-1.dist-info/RECORD", "")
    folders = {"WHEELS": str(tmp_path), "OUT": str(tmp_path / "out")}
    return {"PYTHON": sys.executable, "DEVICE": "cpu", **folders}


def summary_in(folder, command):
    assert [x.name for x in folder.iterdir()] == [f"{command}.tar.gz"]
    with tarfile.open(folder / f"{command}.tar.gz") as archive:
        return archive.extractfile(f"{command}/summary.txt").read().decode()


def test_it_names_what_it_lacks(root, run, variables):
    script = root / "tools/gpu.sh"
    assert "must be kernels, tests or models" in run(script, "warp", fails=True)
    assert "has no wheel" in run(script, "tests", fails=True, **variables | {"WHEELS": "none"})
    if not torch.cuda.is_available():
        assert "sees no GPU" in run(script, "tests", fails=True, PYTHON=sys.executable)


def test_a_command_that_is_stopped_leaves_one_archive(root, variables, tmp_path):
    command, environment = [root / "tools/gpu.sh", "kernels"], os.environ | variables
    with subprocess.Popen(command, env=environment | {"LIMIT": "0"}, stdout=subprocess.PIPE) as job:
        next(line for line in job.stdout if line.startswith(b"probes: exit"))
        job.terminate()
    summary = summary_in(tmp_path / "out", "kernels")
    assert summary.startswith("probes: exit 124")
    assert "stopped in" in summary


def test_the_cases_that_it_names_exist_on_a_gpu():
    names = [case.name for case in gpu_cases.CASES]
    assert {"mla_preprocess V3 T=1", "mla_preprocess V3 T=128"} <= set(names)
    starts = "headline dense bf16 B=128 H=64", "headline sparse 584", "varlen_attention H=128"
    for text in (*starts, "V4 sparse decode"):
        assert any(name.startswith(text) for name in names)


@pytest.mark.parametrize(("form", "top_k"), [("bf16", 0), ("fp8", 40), ("584", 40)])
def test_a_headline_case_runs_its_kernel(form, top_k, kernels, monkeypatch):
    monkeypatch.setattr(headline_cases, "copies_of", lambda first, *_: [first])
    out = headline_cases.latent(form, 2, 4, 128, 2, top_k, "cpu").latenta()
    assert out.shape == (4, 4, 512)
    assert out.isfinite().all()
    assert kernels["sparse_mla" if top_k else "mla_decode"] == 1


def test_a_benchmark_that_is_stopped_keeps_its_finished_cases(tmp_path, monkeypatch):
    def run_case(case, options):
        if (tmp_path / "b.json").exists():
            raise SystemExit
        return bench.Result(case.name)

    monkeypatch.setattr(bench, "_run_case", run_case)
    names = ["project T=1", "project T=8"]
    with pytest.raises(SystemExit):
        main(["bench", "--exact", "--keep-partial", "--json", str(tmp_path / "b.json"), *names])
    assert [x["name"] for x in json.loads((tmp_path / "b.json").read_text())["cases"]] == names[:1]
