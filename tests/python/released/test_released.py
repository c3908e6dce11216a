"""What version 0.1.0 offered still works, and what it stored still opens. See record.py."""

import json
import pickle
from copy import deepcopy
from importlib import import_module

import pytest
import torch

import latenta
from released import record

pytestmark = pytest.mark.usefixtures("no_grad")

RELEASED = json.loads((record.HERE / "0.1.0.json").read_text())


def stored(kind):
    return torch.load(record.HERE / f"0.1.0-{kind}.pt", weights_only=False)


@pytest.mark.parametrize("path", RELEASED["names"])
def test_each_import_path_has_its_names(path):
    scope = {}
    exec(f"import {path}; module = {path}", scope)
    assert scope["module"] is import_module(path)
    for name in set(RELEASED["names"][path]) - {"scale_schema"}:  # It built text for `register`.
        exec(f"from {path} import {name}", scope)


def assert_extends(now, before):
    """Any call that bound to the old parameters binds to the new ones, with the same defaults."""
    positional = [x for x in before if "KEYWORD_ONLY" not in x and "VAR_KEYWORD" not in x]
    assert now[: len(positional)] == positional
    assert set(before) <= set(now)
    assert not [x for x in set(now) - set(before) if x.endswith(" required")]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_each_signature_only_gained_defaults(name):
    path, _, attribute = name.partition(":")
    now = record.signatures_of(getattr(import_module(path), attribute))
    for member, before in RELEASED["signatures"][name].items():
        assert (now[member] is None) == (before is None)
        if attribute == "enable":  # It rounds as transformers does, with the same calls.
            before = [x.replace("False", "True") if "round_prob" in x else x for x in before]
        assert_extends(now[member] or [], before or [])


@pytest.mark.parametrize("text", RELEASED["schemas"], ids=lambda text: text.partition("(")[0])
def test_each_schema_only_gained_trailing_defaults(text):
    before = torch._C.parse_schema(text)
    now = getattr(torch.ops.latenta, before.name.partition("::")[2]).default._schema
    assert str(now).startswith(text.rpartition(") ->")[0])
    assert str(now).rpartition(") ->")[2] == text.rpartition(") ->")[2]
    assert all(x.has_default_value() for x in now.arguments[len(before.arguments) :])


def test_each_flag_remains():
    now = record.flags()
    for command, flags in RELEASED["flags"].items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now[command][flag])


@pytest.mark.parametrize("name", ["plain", "fp8", "int8", "static", "sparse"])
def test_a_stored_layer_goes_on_where_it_stopped(name, kernels):
    state, batch, expected = stored("layers")[name]
    layer, cache, keys, _ = deepcopy(state)
    assert pickle.dumps(state[3])
    torch.testing.assert_close(record.step(*state, seed=1)[0], expected, atol=1e-4, rtol=0)
    assert layer(torch.ones(10, 16), latenta.rope_table(32, 4), cache, batch, keys).isfinite().all()
    assert layer.to(torch.float16).weights.dtype == torch.float16
    assert kernels["mla_preprocess"] == 2


@pytest.mark.parametrize("name", ["youtu", "deepseek_v32"])
def test_a_stored_enabled_model_goes_on_and_can_be_disabled(name, kernels):
    model, cache, expected = stored("models")[name]
    logits = model(torch.tensor([[5]]), past_key_values=deepcopy(cache)).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert kernels["mla_preprocess"] == 1
    latenta.disable(model)(torch.tensor([[5]]), past_key_values=cache)
    assert kernels["mla_preprocess"] == 1
