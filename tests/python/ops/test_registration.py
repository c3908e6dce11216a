"""The operators as PyTorch sees them."""

import re
from dataclasses import fields, is_dataclass

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpus
import latenta
from calls import RESULTS, quantised_call, valid_call, written
from latenta import _native
from latenta.backends import choice, native
from latenta.backends.flattening import KINDS
from support import assert_same_bits


def test_each_field_that_python_passes_is_a_member_in_cpp(root):
    """The binding passes over a dataclass's other attributes, so a new one must not go unread."""
    listed = re.findall(r"FIELDS\((\w+), ([^)]*)", (root / "src/api/fields.def").read_text())
    members = {name.lower(): set(re.findall(r"\w+", names)) for name, names in listed}
    members["mlaweights"] |= members["layerweights"] | {"position_scaling", "head_share"}
    members["headweights"] = members["mlaweights"] | {"value_dim"}  # The result's shape says it.
    members["indexersettings"] = members["indexerweights"]
    classes = [x for x in KINDS.values() if is_dataclass(x)]
    assert latenta.MLAWeights in classes
    for kind in classes:
        assert {x.name for x in fields(kind) if x.init} <= members[kind.__name__.lower()]


def test_a_member_that_is_unknown_or_of_the_wrong_type_is_refused_by_name():
    call = {"projection": {"weight": torch.ones(1, 1), "scales": torch.ones(1)}}
    with pytest.raises(TypeError, match=r"project: projection\.scales is not an argument"):
        _native.project(None, call)
    with pytest.raises(TypeError, match=r"head_rows\.first must be an int, got str"):
        _native.project(None, {"head_rows": {"first": "0"}})


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "latenta":
            self.call = op, args
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _fp8_compared_as_floats(monkeypatch):
    """opcheck looks for changed inputs with torch.allclose, which takes no fp8."""
    allclose = torch.allclose

    def widened(a, b, **options):
        return allclose(
            *(x.float() if x.dtype == torch.float8_e4m3fn else x for x in (a, b)), **options
        )

    monkeypatch.setattr(torch, "allclose", widened)


@pytest.mark.parametrize("op", RESULTS)
def test_opcheck(op):
    arguments = valid_call(op)
    if cache := arguments.get("cache"):
        arguments["cache"] = latenta.LatentCache(cache.latent.clone(), cache.rope.clone())
    with Recorder() as recorder:
        getattr(latenta, op)(**arguments)
    assert recorder.call[0] is getattr(torch.ops.latenta, op).default
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", RESULTS)
@pytest.mark.parametrize("owned", [False, True], ids=["new results", "given results"])
def test_a_compiled_call_gives_the_same_bits(op, owned, kernels):
    owned |= op == "mrope"
    function, eager, traced = getattr(latenta, op), valid_call(op), valid_call(op)
    function(**eager)
    given = {name: x for name, x in traced.items() if owned or name not in RESULTS[op]}
    torch.compiler.reset()
    results = torch.compile(lambda: function(**given), fullgraph=True)()
    if not owned and RESULTS[op]:
        results = [results] if torch.is_tensor(results) else results
        traced |= dict(zip(RESULTS[op], results, strict=True))
    assert kernels[op] == 2
    assert_same_bits(written(op, traced), written(op, eager))


@pytest.mark.parametrize(
    "op", ["write_cache", "read_cache", "mla_preprocess", "mla_decode", "sparse_mla"]
)
@pytest.mark.parametrize("form", ["entries", "apart", "static"])
def test_a_quantised_cache_is_checked_and_compiled(op, form, kernels):
    function, (eager, traced) = getattr(latenta, op), (quantised_call(op, form) for _ in range(2))
    with Recorder() as recorder:
        function(**quantised_call(op, form))
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}
    function(**eager)
    kernels.clear()
    torch.compiler.reset()
    torch.compile(lambda: function(**traced), fullgraph=True)()
    assert kernels == {op: 1}
    assert_same_bits(*([*written(op, x), x["cache"].scale] for x in (traced, eager)))


def test_compiled_mrope_writes_through_slices_of_one_tensor(kernels):
    arguments = valid_call("mrope")
    eager, traced = (arguments["q"].repeat(1, 2, 1) for _ in range(2))

    def rotate(fused):
        latenta.mrope(**arguments | {"q": fused[:, :2], "k": fused[:, 2:3]})
        return fused + 1

    assert_same_bits(
        [torch.compile(rotate, fullgraph=True)(traced), traced], [rotate(eager), eager]
    )
    assert kernels == {"mrope": 2}


@pytest.mark.skipif(gpus.TRITON, reason="the native kernels are switched off")
def test_tensors_with_only_the_older_dlpack_protocol_are_taken():
    class Older:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

    a, b, bias, out = (call := valid_call("bmm_transpose")).values()
    _native.bmm_transpose(native.cpu_resources(), {name: Older(x) for name, x in call.items()})
    assert_same_bits([out], [latenta.bmm_transpose(a, b, bias=bias)])


@pytest.mark.skipif(gpus.TRITON, reason="the Triton kernels are reached through the dispatcher")
class TestTheShortcutPastTheDispatcher:
    @pytest.fixture
    def dispatched(self, monkeypatch):
        calls, choose = [], choice.choose
        monkeypatch.setattr(choice, "choose", lambda op, kind: calls.append(op) or choose(op, kind))
        return calls

    def test_plain_tensors_take_it(self, dispatched, kernels):
        latenta.bmm_transpose(**valid_call("bmm_transpose"))
        assert (dispatched, kernels) == ([], {"bmm_transpose": 1})

    def test_a_profiler_sees_the_operator(self):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            latenta.bmm_transpose(**valid_call("bmm_transpose"))
        assert "latenta::bmm_transpose" in {event.name for event in profile.events()}

    def test_a_subclass_is_dispatched(self, dispatched):
        class Tagged(torch.Tensor):
            pass

        arguments = valid_call("bmm_transpose")
        latenta.bmm_transpose(**arguments | {"a": arguments["a"].as_subclass(Tagged)})
        assert dispatched == ["bmm_transpose"]

    def test_a_lazily_negated_view_counts_as_negated(self):
        a, b, *_ = valid_call("bmm_transpose").values()
        assert_same_bits([latenta.bmm_transpose(a._neg_view(), b)], [latenta.bmm_transpose(-a, b)])
