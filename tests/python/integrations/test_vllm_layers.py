"""Runs tests/vllm/test_layers.py in a process of its own, since importing vLLM changes PyTorch."""

import re
import sys


def test_the_plugin_in_the_official_layers(root, run, missing):
    folder = root / "build/vllm-classes"
    if not (folder / "stamp").exists():
        missing("vLLM's layers are not installed: make vllm-classes")
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/vllm/test_layers.py"
    variables = {"VLLM_TARGET_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    output = run(*command, cwd=root, PYTHONPATH=str(folder), TRITON_INTERPRET="1", **variables)
    assert re.search(r"^[1-9]\d+ passed(, \d+ warnings?)? in", output, re.MULTILINE)
