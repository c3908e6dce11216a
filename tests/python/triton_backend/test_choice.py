"""Choosing the Triton back end, and the common tests on it."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latenta
from calls import valid_call
from latenta import _backend
from latenta._registry import NATIVE

INTERPRETED = {"LATENTA_BACKEND": "triton", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}

# Two processes of about equal length, without the shapes that are large for an interpreter.
PARTS = [
    [
        "operators/test_attention_edges.py",
        "cuda/test_bad_indices.py",
        "quantised",
        "sparse",
        "triton_backend/test_interpreted.py",
        "layer/test_layer.py::test_one_batch_mixes_prefill_chunked_prefill_and_decode",
        "layer/test_sparse_layer.py::test_fp8_keys_choose_nearly_the_same_tokens",
        "layer/test_quantised_layer.py::test_fp8_bmm_enters_and_leaves_the_latent_space",
    ],
    [
        "operators",
        "--ignore=operators/test_attention_edges.py",
        "--ignore=operators/test_registration.py",
    ],
]
LARGE = "million or (same_bits_alone and not bf16-16) or (all_codes and fp)"


@pytest.mark.build
def test_the_common_tests_pass_in_the_interpreter(root, run):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--hypothesis-profile=quick"]

    def passed(paths):
        where = root / "tests/python"
        output = run(*command, "-k", f"not ({LARGE})", *paths, cwd=where, **INTERPRETED)
        assert "runs within test_choice.py" not in output
        return int(re.search(r"(\d+) passed", output)[1])

    with ThreadPoolExecutor() as pool:
        assert min(pool.map(passed, PARTS)) > 100


def test_every_operator_has_a_way():
    assert set(_backend.triton_backend().OPERATORS) == set(NATIVE)


@pytest.mark.parametrize(
    ("choice", "hip", "on_cpu", "on_gpu"),
    [
        ("", None, set(), set()),
        ("", "7.0", set(), set(NATIVE)),
        ("cpu", "7.0", set(), set()),
        ("triton", None, set(NATIVE), set(NATIVE)),
        ("triton-prefill", None, {"varlen_attention"}, {"varlen_attention"}),
        ("triton-prefill", "7.0", {"varlen_attention"}, set(NATIVE)),
    ],
)
def test_which_operators_go_there(monkeypatch, choice, hip, on_cpu, on_gpu):
    monkeypatch.setattr(torch.version, "hip", hip)
    with _backend.chosen(choice):
        for gpu, expected in ((False, on_cpu), (True, on_gpu)):
            assert {op for op in NATIVE if _backend.goes_to_triton(op, gpu)} == expected


def test_cpu_tensors_need_the_interpreter():
    with (
        _backend.chosen("triton"),
        pytest.raises(ValueError, match=r"^mla_decode: the tensors must be on a GPU"),
    ):
        latenta.mla_decode(**valid_call("mla_decode"))


def test_a_missing_triton_is_named(run):
    script = "import sys, latenta; sys.modules['triton'] = None; latenta._backend.triton_backend()"
    assert "needs the package triton" in run(sys.executable, "-c", script, fails=True)
