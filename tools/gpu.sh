#!/usr/bin/env bash
# Builds latenta for this machine's GPU, then runs the tests, compute-sanitizer and the benchmarks.
# It downloads nothing. Arguments go to `latenta bench`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -c 'import sys, torch
torch.cuda.is_available() or sys.exit("make gpu: this PyTorch sees no GPU")'
LATENTA_CUDA=ON CUDAARCHS=${CUDAARCHS:-native} "$python" -m pip install \
  --no-build-isolation --no-deps --config-settings=build-dir=build/gpu .
"$python" -m latenta doctor
"$python" -m pytest -k cuda -m "not build"
if "$python" -c 'import triton' 2>/dev/null; then
  LATENTA_BACKEND=triton "$python" -m latenta doctor
  LATENTA_BACKEND=triton "$python" -m pytest --hypothesis-profile=quick \
    tests/python/{ops,layer,backends/cuda/test_bad_indices.py}
fi

# PyTorch's caching allocator would hide the ends of tensors, but a graph cannot do without it.
for tool in memcheck racecheck synccheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=latenta "$python" -m pytest -q --hypothesis-profile=quick -k cuda \
    tests/python/backends/cuda/test_{tensor_cores,bad_indices}.py \
    tests/python/ops/test_{cache,merge_states,mrope,sinks_and_windows}.py \
    tests/python/ops/{quantised,sparse} tests/python/layer/test_{layer,sparse_layer}.py
done

"$python" -m latenta bench --device cuda --json build/gpu/bench.json "$@"
