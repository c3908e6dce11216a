"""tools/gpu.sh, as far as it goes without a GPU."""

import json
import sys

import pytest
import torch

from latenta.bench import gpu_cases
from latenta.cli import bench, main


def test_it_names_its_stages_and_refuses_another(root, run):
    stages = run(root / "tools/gpu.sh", "--list").split()
    assert stages[:4] == ["build", "doctor", "headline", "tests"]
    assert "no stage warp" in run(root / "tools/gpu.sh", "warp", fails=True)
    if not torch.cuda.is_available():
        refusal = run(root / "tools/gpu.sh", "doctor", fails=True, PYTHON=sys.executable)
        assert "sees no GPU" in refusal


def test_a_stage_that_is_stopped_leaves_its_record(root, run, tmp_path):
    variables = {"PYTHON": sys.executable, "DEVICE": "cpu", "LIMIT": "0.5", "OUT": str(tmp_path)}
    run(root / "tools/gpu.sh", "doctor", fails=True, **variables)
    assert (tmp_path / "summary.txt").read_text().startswith("doctor: exit 124")


def test_each_headline_names_a_case_of_the_gpu(root):
    line = (root / "tools/gpu.sh").read_text().partition("local cases=(")[2].partition(")")[0]
    assert len(texts := line.split('"')[1::2]) == 5
    assert all(any(text in case.name for case in gpu_cases.CASES) for text in texts)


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
