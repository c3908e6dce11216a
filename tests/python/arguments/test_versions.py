"""Every tensor that a call writes gets a new version, as from PyTorch's own in-place operators."""

from contextlib import nullcontext

import pytest
import torch

import latenta
from arguments import vendor_cases  # noqa: F401 - it adds its cases
from arguments.cases import CASES
from arguments.changes import contents_of
from ascend_calls import preprocess_call
from calls import valid_call
from latenta.backends import choice
from latenta.backends.flattening import flatten
from latenta.integrations import ascend
from latenta.models.synthetic import Random

WRITERS = [
    name
    for name in CASES
    if "context_parallel" not in name
    and not name[0].isupper()
    and name not in ("enable", "disable", "rope_table_for")
]
WAYS = {
    "direct": nullcontext,
    "dispatched": lambda: torch.device("cpu"),
    "pytorch": lambda: choice.chosen("pytorch"),
}


def written_by(call, arguments):
    """Checks that each tensor whose values changed has a new version, and counts those."""
    tensors = [x for x in contents_of(arguments) if isinstance(x, torch.Tensor)]
    before = [(x._version, x.clone()) for x in tensors]
    call()
    changed = 0
    for x, (version, values) in zip(tensors, before, strict=True):
        if not torch.equal(x.float(), values.float()):
            assert x._version > version
            changed += 1
    return changed


@pytest.mark.parametrize("way", WAYS)
def test_each_call_counts_its_writes(no_grad, way):
    writers = set()
    for name in [*WRITERS, "MLAAttention.forward", "CompressedAttention.forward"]:
        for build in CASES[name][: 2 if name == "MLAAttention.forward" else None]:
            case = build()
            with WAYS[way]():
                if written_by(lambda case=case: case.function(**case.arguments), case.arguments):
                    writers.add(name)
    assert {"mrope", "write_cache", "compress", "mla_decode", "MLAAttention.forward"} < writers
    assert {"CompressedAttention.forward", "ascend.mla_preprocess"} < writers


def test_the_registered_operators_count_theirs():
    ascend.register()
    given, _ = preprocess_call(Random(), None, "nzcache")
    assert written_by(lambda: torch.ops._C_ascend.mla_preprocess(**given), given) == 7
    a, b, _, out = valid_call("bmm_transpose").values()
    flat = flatten({"a": a, "b": b, "bias": None, "out": out}, [out])
    assert written_by(lambda: torch.ops.latenta.bmm_transpose(*flat), [out])
    assert written_by(lambda: torch.ops._C_ascend.batch_matmul_transpose(-a, b, out), [out])


def test_inputs_and_refused_results_keep_their_versions():
    a, b, bias, out = valid_call("bmm_transpose").values()
    before = [x._version for x in (a, b, out)]
    latenta.bmm_transpose(a, b)
    with pytest.raises(ValueError, match="bias"):
        latenta.bmm_transpose(a, b, bias=bias[:1], out=out)
    assert [x._version for x in (a, b, out)] == before


def test_autograd_refuses_values_that_were_rotated_since():
    arguments, weight = valid_call("mrope"), torch.ones(16, requires_grad=True)
    loss = (arguments["q"] * weight).sum()
    latenta.mrope(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_have_no_version_and_are_still_written():
    with torch.inference_mode():
        arguments = valid_call("bmm_transpose")
        assert torch.equal(latenta.bmm_transpose(**arguments), arguments["out"])
