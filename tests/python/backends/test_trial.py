"""On Ascend a kernel is used only once it has agreed. test_choice.py runs this, interpreted."""

from collections import Counter

import pytest
import torch

import gpus
import latenta
from calls import valid_call, written
from latenta.backends.triton import attention_kernel, cache, merge, products, trial
from latenta.backends.triton.options import ARCHITECTURES, options_for

pytestmark = pytest.mark.skipif(not gpus.TRITON, reason="runs within test_choice.py")

KERNELS = {
    **dict.fromkeys(
        ("mla_decode", "varlen_attention", "paged_attention"), attention_kernel.attention_kernel
    ),
    **dict.fromkeys(("bmm_transpose", "bmm_transpose_fp8"), products.product_kernel),
    **dict.fromkeys(("write_cache", "mla_preprocess"), cache.write_cache_kernel),
    "merge_states": merge.merge_kernel,
}


@pytest.fixture(autouse=True)
def on_ascend(gpu, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "interpreter", options_for("Ascend910B4"))
    monkeypatch.setattr(trial, "verdicts", {})


def watched(monkeypatch, op, after=lambda arguments: None):
    """Counts launches, and lets `after` spoil each."""
    launches, launch = Counter(), KERNELS[op].run

    def run(**arguments):
        launches[op] += 1
        launch(**arguments)
        after(arguments)

    monkeypatch.setattr(KERNELS[op], "run", run)
    return launches


def results(op, **changes):
    arguments = valid_call(op) | changes
    getattr(latenta, op)(**arguments)
    return written(op, arguments)


def assert_as_in_pytorch(op, got):
    with latenta.backends.choice.chosen("pytorch"):
        torch.testing.assert_close(got, results(op), equal_nan=True)


@pytest.mark.parametrize("op", KERNELS)
def test_a_kernel_that_agrees_is_used_from_then_on(monkeypatch, op):
    seen = []
    launches = watched(monkeypatch, op, lambda arguments: seen.append(dict(trial.verdicts)))
    for _ in range(3):
        assert_as_in_pytorch(op, results(op))
    assert launches[op] == 3
    assert [list(each.values()) for each in seen] == [[], [True], [True]]


def wrong(arguments):
    arguments.get("out", arguments.get("latents"))[-1] += 1


def broken(arguments):
    raise RuntimeError("ub overflow")


@pytest.mark.parametrize("op", KERNELS)
@pytest.mark.parametrize(
    ("fault", "reason"), [(wrong, "disagreed"), (broken, "did not compile or run .ub overflow")]
)
def test_one_that_does_not_never_reaches_a_result(monkeypatch, op, fault, reason):
    launches = watched(monkeypatch, op, fault)
    with pytest.warns(UserWarning, match=f"a Triton kernel {reason}") as seen:
        got = [results(op), results(op)]
    assert [each.category for each in seen].count(UserWarning) == launches[op] == 1
    for each in got:
        assert_as_in_pytorch(op, each)


def test_zeros_prove_nothing_and_each_build_is_tried():
    results("bmm_transpose", a=torch.zeros(3, 2, 8), bias=None)
    assert not trial.verdicts
    results("bmm_transpose", bias=None)
    results("bmm_transpose")
    assert list(trial.verdicts.values()) == [True, True]
