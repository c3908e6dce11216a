"""Runs tests/vllm's layer tests in a process of their own, as importing vLLM changes PyTorch."""

import re
import sys

import pytest

from latenta.integrations.vllm.releases import NEWEST, OLDEST

pytestmark = pytest.mark.build


@pytest.mark.parametrize("release", ["{}.{}.0".format(*x) for x in (OLDEST, NEWEST)])
def test_the_plugin_in_the_official_layers(root, run, missing, release):
    folder = root / "build/vllm-classes"
    if not (folder / release / "stamp").exists():
        missing("vLLM's layers are not installed: make vllm-classes")
    command = sys.executable, "-m", "pytest", "-q", "--tb=short"
    command += "tests/vllm/test_layers.py", "tests/vllm/test_v4_layers.py"
    variables = {"VLLM_TARGET_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    variables["PYTHONPATH"] = f"{folder / release}:{folder / 'needs'}"
    output = run(*command, cwd=root, TRITON_INTERPRET="1", **variables)
    assert re.search(r"^[1-9]\d+ passed(, 1 skipped)?(, \d+ warnings?)? in", output, re.MULTILINE)
