"""What each release offered still works, and what it stored still opens. See record.py."""

import json
import pickle
import pickletools
import zipfile
from copy import deepcopy
from importlib import import_module
from typing import get_type_hints

import pytest
import torch

import latenta
from latenta._core.pickled import MOVED
from latenta.backends.segments import OPERATORS as ATTENTION
from latenta.reference import attention
from released import record

pytestmark = pytest.mark.usefixtures("no_grad")

RELEASES = {x: json.loads((record.HERE / f"{x}.json").read_text()) for x in ("0.1.0", "0.2.0")}


def each(part):
    return [(release, name) for release, known in RELEASES.items() for name in known.get(part, ())]


def stored(release, kind):
    return torch.load(record.HERE / f"{release}-{kind}.pt", weights_only=False)


def stored_by(first, later):
    """The names that every release stored, and those that all but the first did."""
    return [("0.1.0", name) for name in first] + [("0.2.0", name) for name in (*first, *later)]


def test_the_table_has_the_moved_names_of_the_stored_pickles_and_no_others():
    held = set()
    for file in record.HERE.glob("*.pt"):
        with zipfile.ZipFile(file) as archive:
            (name,) = (x for x in archive.namelist() if x.endswith("/data.pkl"))
            steps = pickletools.genops(archive.read(name))
            held |= {x for op, x, _ in steps if op.name == "GLOBAL" and x.startswith("latenta.")}
    moved = {
        f"{module}.{name}".removeprefix("latenta.")
        for module, name in map(str.split, held)
        if name not in vars(import_module(module))
    }
    assert moved == set(MOVED)


def test_a_new_pickle_names_each_public_class_as_users_do():
    state, batch, _ = stored("0.2.0", "layers")["sparse"]
    steps = pickletools.genops(pickle.dumps((state, batch), protocol=2))
    names = [x.split() for op, x, _ in steps if op.name == "GLOBAL" and x.startswith("latenta")]
    public = {name: module for module, name in names if name in latenta.__all__}
    assert {"MLAAttention", "MLAWeights", "LatentCache", "PageAllocator", "Batch"} <= set(public)
    assert set(public.values()) == {"latenta"}
    assert get_type_hints(latenta.LatentCache)["latent"] is torch.Tensor


def assert_extends(now, before):
    """Any call that bound to the old parameters binds to the new ones, with the same defaults."""
    positional = [x for x in before if "KEYWORD_ONLY" not in x and "VAR_KEYWORD" not in x]
    assert now[: len(positional)] == positional
    assert set(before) <= set(now)
    assert not [x for x in set(now) - set(before) if x.endswith(" required")]


def with_options_spelled_out(parameters):
    """The reference's four attention functions pass their `**options` on to these."""
    shared, own = (record.signatures_of(x)[""] for x in (attention.attention, latenta.Segment))
    options = [x.replace("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY") for x in shared[1:] + own]
    return [x for x in parameters + options if "VAR_KEYWORD" not in x]


@pytest.mark.parametrize(("release", "name"), each("signatures"))
def test_each_signature_only_gained_defaults(release, name):
    path, _, attribute = name.partition(":")
    if name == "latenta.integrations.ascend:forget":  # It went with the copies that it dropped.
        assert not hasattr(import_module(path), attribute)
        return
    now = record.signatures_of(getattr(import_module(path), attribute))
    for member, before in RELEASES[release]["signatures"][name].items():
        if member in ("operands", "refuse"):  # The manual showed neither.
            assert member not in now
            continue
        assert (now[member] is None) == (before is None)
        if attribute == "enable":  # It rounds as transformers does, with the same calls.
            before = [x.replace("False", "True") if "round_prob" in x else x for x in before]
        if attribute == "Segment" and before:  # Its keys may be tensors instead of a cache.
            before = [x.replace("required", "None") for x in before]
        if path == "latenta.reference" and attribute in ATTENTION:
            now[member] = with_options_spelled_out(now[member])
        assert_extends(now[member] or [], before or [])


@pytest.mark.parametrize("release", RELEASES)
def test_each_flag_remains(release):
    now = record.flags()
    for command, flags in RELEASES[release]["flags"].items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now[command][flag])


@pytest.mark.parametrize(("release", "page"), each("snippets"))
def test_the_python_of_its_manual_runs(release, page, kernels):
    exec(RELEASES[release]["snippets"][page], {})
    assert kernels


@pytest.mark.parametrize(
    ("release", "name"),
    stored_by(["plain", "fp8", "int8", "static", "sparse"], ["prepared", "checkpoint"]),
)
def test_a_stored_layer_goes_on_where_it_stopped(release, name, kernels):
    state, batch, expected = stored(release, "layers")[name]
    layer, cache, keys, _ = deepcopy(state)
    assert pickle.dumps(state[3])
    torch.testing.assert_close(record.step(*state, seed=1)[0], expected, atol=1e-4, rtol=0)
    assert layer(torch.ones(10, 16), latenta.rope_table(32, 4), cache, batch, keys).isfinite().all()
    assert layer.to(torch.float16).weights.dtype == torch.float16
    assert kernels["mla_preprocess"] == 2


@pytest.mark.parametrize("name", ["sparse", "heavy"])
def test_a_stored_compressed_layer_goes_on_where_it_stopped(name, kernels):
    state, batch, expected = stored("0.2.0", "compressed")[name]
    layer, caches, _ = deepcopy(state)
    out = record.compressed_step(*state, seed=1)[0]
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
    assert layer(torch.ones(23, 16), latenta.rope_table(128, 4), caches, batch).isfinite().all()
    assert kernels["sparse_mla"] == 2


@pytest.mark.parametrize(
    ("release", "name"),
    stored_by(["youtu", "deepseek_v32"], ["by name", "deepseek_v4", "qwen2_vl"]),
)
def test_a_stored_enabled_model_goes_on_and_can_be_disabled(release, name, kernels):
    model, cache, expected = stored(release, "models")[name]
    logits = model(torch.tensor([[5]]), past_key_values=deepcopy(cache)).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    own = {"deepseek_v4": "sparse_mla", "qwen2_vl": "mrope"}.get(name, "mla_preprocess")
    assert kernels[own] == 1
    latenta.disable(model)(torch.tensor([[5]]), past_key_values=cache)
    assert kernels[own] == 1


def test_the_first_releases_qwen_vl_reads_an_image_and_can_be_disabled(kernels):
    model, inputs, expected = stored("0.1.0", "qwen-vl")
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=0)
    assert kernels["mrope"] == 2
    torch.testing.assert_close(latenta.disable(model)(**inputs).logits, expected, atol=1e-4, rtol=0)
    assert kernels["mrope"] == 2
