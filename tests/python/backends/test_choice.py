"""Choosing a back end, and the common tests on those that are written in Python."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

import latenta
import latenta.ops.mlp
from calls import valid_call
from latenta.backends import choice
from latenta.backends.interface import kind_of
from latenta.backends.native import NATIVE
from latenta.models.synthetic import LayerShape, Random

INTERPRETED = {"LATENTA_BACKEND": "triton", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}

# Two processes of about equal length, without the shapes that are large for an interpreter. What
# Triton leaves to plain PyTorch is tested there.
PARTS = [
    [
        "ops/test_attention_edges.py",
        "backends/cuda/test_bad_indices.py",
        "ops/quantised",
        "--ignore=ops/quantised/test_row_parts.py",
        "backends/test_interpreted.py",
        "backends/test_trial.py",
        "layer/test_layer.py::test_one_batch_mixes_prefill_chunked_prefill_and_decode",
        "layer/test_sparse_layer.py::test_fp8_keys_choose_nearly_the_same_tokens",
        "layer/test_quantised_layer.py::test_fp8_bmm_enters_and_leaves_the_latent_space",
    ],
    [
        "ops",
        "--ignore=ops/test_attention_edges.py",
        "--ignore=ops/quantised",
        "--ignore=ops/sparse",
        "--ignore=ops/test_registration.py",
        *(f"--ignore=ops/test_{x}.py" for x in ("mla_preprocess", "mrope", "packed_weights")),
    ],
]
# As the kernels are shaped for Ascend, where each tile of keys lies in one page.
FOR_ASCEND = [
    *(f"ops/test_{x}.py" for x in ("paged_attention", "masks", "varlen_attention", "merge_states")),
    "ops/test_one_attention.py::test_keys_and_values_in_different_formats",
    *(f"ops/test_{x}.py::test_any_shape_and_strides" for x in ("mla_decode", "bmm_transpose")),
    "ops/test_sinks_and_windows.py::test_any_window_and_sink",
    "ops/quantised/test_other_codes.py",
    "ops/quantised/test_nz.py",
    "backends/cuda/test_bad_indices.py",
]
LARGE = "million or (same_bits_alone and not bf16-16) or (all_codes and fp)"


@pytest.mark.build
def test_the_common_tests_pass_in_the_interpreter(root, run):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--hypothesis-profile=quick"]

    def passed(paths):
        where, shaped = root / "tests/python", {"SHAPED_FOR_ASCEND": "1" * (paths is FOR_ASCEND)}
        output = run(*command, "-k", f"not ({LARGE})", *paths, cwd=where, **INTERPRETED, **shaped)
        assert "runs within test_choice.py" not in output
        return int(re.search(r"(\d+) passed", output)[1])

    with ThreadPoolExecutor() as pool:
        assert min(pool.map(passed, [*PARTS, FOR_ASCEND])) > 100


@pytest.mark.build
def test_the_common_tests_pass_in_plain_pytorch(root, run):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--hypothesis-profile=quick"]
    chosen = f"not ({LARGE} or bounded_number)"  # That bound is the native layer's.
    paths = ["ops", "layer/test_layer.py", "layer/test_sparse_layer.py", "-k", chosen]
    paths[:0] = (
        "integrations/test_wider_families.py::test_each_back_end",
        "layer/test_variations.py",
    )
    variables = {"LATENTA_BACKEND": "pytorch", "OMP_NUM_THREADS": "1"}
    where = root / "tests/python"
    output = run(*command, *paths, "--ignore=ops/test_registration.py", cwd=where, **variables)
    assert int(re.search(r"(\d+) passed", output)[1]) > 300


SAMPLE = ("mla_decode", "varlen_attention", "sparse_mla", "mla_layer")


@pytest.mark.parametrize(
    ("forced", "kind", "expected"),
    [
        ("", "cpu", "native native native native"),
        ("", "cuda", "native native native native"),
        ("", "rocm", "Triton Triton PyTorch composed"),
        ("cpu", "rocm", "native native native native"),  # Which refuses it by name
        ("pytorch", "cuda", "PyTorch PyTorch PyTorch composed"),
        ("triton", "cpu", "Triton Triton PyTorch composed"),
        ("triton-prefill", "cuda", "native Triton native composed"),
        ("triton-prefill", "rocm", "Triton Triton PyTorch composed"),
    ],
)
def test_which_operators_go_where(forced, kind, expected):
    with choice.chosen(forced):
        assert [choice.choose(op, kind).name for op in SAMPLE] == expected.split()


def test_any_other_device_gets_every_operator_with_one_warning():
    with pytest.warns(UserWarning, match="no kernels for xpu") as seen:
        chosen = {choice.choose(op, "xpu").name for op in NATIVE.keys() - choice.CPU_ONLY}
    assert chosen == {"PyTorch", "composed"}
    assert len(seen) == 1


def test_an_npu_without_ascends_triton_gets_plain_pytorch():
    with pytest.warns(UserWarning, match="no kernels for npu"):
        assert choice.choose("mla_decode", "npu").name == "PyTorch"


def test_rocm_is_not_cuda(monkeypatch):
    assert kind_of(torch.device("cuda")) == "cuda"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert [kind_of(torch.device(x)) for x in ("cuda", "cpu")] == ["rocm", "cpu"]


def test_cpu_tensors_need_the_interpreter():
    with (
        choice.chosen("triton"),
        pytest.raises(ValueError, match=r"^mla_decode: the tensors must be on a GPU"),
    ):
        latenta.mla_decode(**valid_call("mla_decode"))


def test_a_missing_triton_is_named(run):
    script = "import sys, latenta; sys.modules['triton'] = None\n"
    script += "latenta.backends.in_python.triton_backend()"
    assert "needs the package triton" in run(sys.executable, "-c", script, fails=True)


@pytest.mark.parametrize("form", ["fp8", "int8"])
def test_8_bit_products_in_python_copy_nothing_from_the_host(form):
    """A captured graph could not."""
    seen = set()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(function.__name__)
            return function(*args, **(kwargs or {}))

    random = Random()
    projection = random.weights(LayerShape(64, None, 2, 32, 8, 16, 8)).quantize(form).q_up
    x = random.normal(3, 64)
    out = x.new_empty(3, 1, len(projection.weight))
    with Spy():
        choice.PYTORCH.operators["project"](x[:, None], projection, out)
    assert "mul" in seen or "mul_" in seen
    assert not seen & {"new_tensor", "tensor", "item", "tolist"}
