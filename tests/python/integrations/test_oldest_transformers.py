"""Runs the tests that meet transformers' differences with the oldest release that latenta takes."""

import re
import sys

import pytest

from latenta.models.releases import OLDEST

pytestmark = pytest.mark.build

FILES = ["edits", "enable", "families", "on_gpus", "qwen_vl", "sparse_models", "unfinished_steps"]


def test_the_oldest_release(root, run, missing):
    folder = root / "build/oldest"
    if not (folder / "stamp").exists():
        missing("it is not installed: make oldest-transformers")
    (installed,) = folder.glob("transformers-*.dist-info")
    assert installed.name.startswith("transformers-{}.{}.".format(*OLDEST))
    files = [f"tests/python/integrations/test_{name}.py" for name in FILES]
    # That plugin belongs to a newer release of the hub's library.
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:huggingface_hub"
    output = run(*command, *files, cwd=root, PYTHONPATH=str(folder))
    assert "latenta refuses deepseek_v4 in this release" in output, "the old release was used"
    assert re.search(r"^[1-9]\d\d+ passed", output, re.MULTILINE)
