"""The plugin's entry point, which must need no vLLM. tests/vllm has the plugin at work."""

import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest

import latenta


@pytest.fixture
def register():
    return entry_points(group="vllm.general_plugins")["latenta"].load()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_it_is_inert_unless_switched_on(register, monkeypatch, value):
    monkeypatch.delenv("LATENTA_VLLM", raising=False)
    if value is not None:
        monkeypatch.setenv("LATENTA_VLLM", value)
    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would raise.
    register()
    assert "latenta.integrations.vllm.install" not in sys.modules


@pytest.mark.parametrize("value", ["yes", "decode,", "decode prefill"])
def test_a_bad_switch_is_named(register, monkeypatch, value):
    monkeypatch.setenv("LATENTA_VLLM", value)
    with pytest.raises(ValueError, match=f"LATENTA_VLLM must be 0, 1 or a list.*{value}"):
        register()


@pytest.mark.parametrize("version", ["0.31.1", "0.320.0", "1.0.0"])
def test_an_unknown_release_is_named(register, monkeypatch, version):
    monkeypatch.setenv("LATENTA_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(
        latenta.UnsupportedError, match=rf"vLLM 0\.32 to 0\.36, and this is {version}"
    ):
        register()
