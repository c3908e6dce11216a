"""Builds the CUDA kernels for the host, and runs the tests of every back end on them under ASan."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.build

# Two processes of about equal length.
PARTS = [
    [
        "backends/cuda",
        "ops/test_sinks_and_windows.py",
        "ops/test_attention_edges.py",
        "ops/test_bmm_transpose.py",
        "ops/test_errors.py",
        "ops/test_masks.py",
        "integrations/test_aiter.py",
        "integrations/test_deep_gemm.py",
        *(
            f"layer/test_compressed.py::test_{x}"
            for x in (
                "the_settings_of_v4_1",
                "a_batch_that_mixes_prefill_chunks_and_decode",
                "a_gpu_reports_a_bad_index_and_stays_in_bounds",
            )
        ),
        "layer/test_layer.py::test_one_batch_mixes_prefill_chunked_prefill_and_decode",
        "integrations/test_flash_mla.py",
        "integrations/test_families.py::test_16_bit_models_err_no_more_than_stock_ones",
        "integrations/test_qwen_vl.py::test_16_bit_models_err_no_more_than_stock_ones",
    ],
    [
        f"ops/test_{op}.py"
        for op in (
            "cache",
            "compress",
            "merge_states",
            "mla_decode",
            "mla_preprocess",
            "mrope",
            "norm_rope",
            "one_attention",
            "paged_attention",
            "varlen_attention",
        )
    ]
    + [
        "ops/quantised",
        "ops/sparse",
        "integrations/test_wider_families.py::test_each_back_end",
        "layer/test_variations.py",
        "layer/test_sparse_layer.py::test_a_mixed_batch_through_a_layer_and_one_that_shares_its_indices",
    ],
]


def test_the_cuda_kernels_pass_under_emulation(root, run, sanitized):
    (library,) = sanitized("emulated", "LATENTA_EMULATION").glob("tests/emulation/emulated*.so")
    runtimes = [run("c++", f"-print-file-name={x}").strip() for x in ("libasan.so", "libstdc++.so")]
    variables = {
        "EMULATED_LIBRARY": str(library),
        "PYTHONPATH": str(root / "tests/python"),
        "LD_PRELOAD": " ".join(runtimes),
        # Python keeps memory until it exits, and ASan's spare stacks know nothing of fibers.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
    }
    # A sanitizer ends the process, so its report must not be captured.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "emulated",
        "--capture=sys",
        "--tb=short",
    ]

    def passed(paths):
        output = run(*command, *paths, cwd=root / "tests/python", **variables)
        assert "runs within test_emulation.py" not in output
        return int(re.search(r"(\d+) passed", output)[1])

    with ThreadPoolExecutor() as pool:
        assert min(pool.map(passed, PARTS)) > 50
