#!/usr/bin/env bash
# Builds, checks and times latenta on this machine's GPU. It downloads nothing.
#
#   gpu.sh [STAGE...]   Runs those stages, or all of them. Each is stopped after LIMIT seconds.
#   gpu.sh --list       Names the stages.
#
# Results go to the folder OUT as they come. DEVICE=cpu rehearses the stages without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} limit=${LIMIT:-480}
out=$(realpath -m "${OUT:-build/gpu/results}")
stages=(build doctor headline tests triton memcheck racecheck synccheck bench-{1..4})

export PYTHONUNBUFFERED=1 PYTHONPATH=$PWD/build/gpu/site${PYTHONPATH:+:$PYTHONPATH}
chosen=$([[ $device == cuda ]] && echo cuda || echo portable)

build() {
  local cuda
  cuda=$([[ $device == cuda ]] && echo ON || echo OFF)
  LATENTA_CUDA=$cuda CUDAARCHS=${CUDAARCHS:-native} "$python" -m pip install --upgrade \
    --target build/gpu/site --no-build-isolation --no-deps \
    --config-settings=build-dir=build/gpu/objects --config-settings=cmake.define.LATENTA_ISAS=native .
}

doctor() { "$python" -m latenta doctor; }

# Runs a command once for each test file on standard input, on all cores, with a log for each.
for_each_file() {
  # shellcheck disable=SC2016
  OMP_NUM_THREADS=1 xargs -P "$(nproc)" -I{} bash -c '
    log=$1/${2//\//-}.log; "${@:3}" "$2" >"$log" 2>&1 || (($? == 5)) || failed=1
    echo "$2: $(tail -1 "$log")"; exit "${failed:-0}"' - "$out/$stage" {} "$@"
}

pytest=("$python" -m pytest -q -p no:cacheprovider -m "not build" --hypothesis-profile=quick)

tests() {
  find tests/python/{backends,integrations,layer,ops} -name 'test_*.py' |
    for_each_file "${pytest[@]}" -k "$chosen"
}

triton() {
  [[ $device == cuda ]] || export TRITON_INTERPRET=1
  export LATENTA_BACKEND=triton
  doctor
  ls tests/python/ops/test_{attention_edges,bmm_transpose,cache,merge_states,mla_decode}.py \
    tests/python/ops/test_{masks,paged_attention,sinks_and_windows,varlen_attention}.py \
    tests/python/ops/quantised/test_*.py \
    tests/python/backends/cuda/test_bad_indices.py | for_each_file "${pytest[@]}"
}

# PyTorch's caching allocator would hide the ends of tensors, but a graph cannot do without it.
sanitize() {
  local tool=(compute-sanitizer --tool "$stage" --error-exitcode 1 --kernel-name kns=latenta)
  [[ $device == cuda ]] || tool=()
  ls tests/python/backends/cuda/test_{tensor_cores,bad_indices}.py \
    tests/python/ops/test_{cache,compress,masks,merge_states,mrope,norm_rope}.py \
    tests/python/ops/test_{paged_attention,sinks_and_windows}.py \
    tests/python/ops/{quantised,sparse}/test_*.py tests/python/layer/test_{layer,sparse_layer}.py |
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 for_each_file "${tool[@]}" "${pytest[@]}" -k "$chosen"
}

bench=("$python" -m latenta bench --device "$device" --no-compile --rounds 7)

headline() {
  local cases=("H=16 L=" "H=128 L=" "varlen_attention" "mla_preprocess V3 T=1" "sparse_mla") text names=()
  local all
  all=$("${bench[@]}" --list)
  for text in "${cases[@]}"; do names+=("$(grep -m1 -F "$text" <<<"$all")"); done
  "${bench[@]}" --exact --json "$out/$stage/bench.json" --keep-partial "${names[@]}"
}

# Every fourth case, so that each part has its share of the slow ones.
bench_part() {
  local names
  mapfile -t names < <("${bench[@]}" --list | sed -n "${stage#bench-}~4p")
  "${bench[@]}" --exact --json "$out/$stage/bench.json" --keep-partial "${names[@]}"
}

if [[ ${1:-} == --list ]]; then
  printf '%s\n' "${stages[@]}"
elif [[ ${1:-} == --inside ]]; then
  stage=$2
  case $stage in
    *check) sanitize ;;
    bench-*) bench_part ;;
    *) "$stage" ;;
  esac
else
  (($#)) || set -- "${stages[@]}"
  for stage; do
    [[ " ${stages[*]} " == *" $stage "* ]] || { echo "gpu.sh: no stage $stage; see --list" >&2 && exit 2; }
  done
  [[ $device != cuda ]] || "$python" -c 'import sys, torch
torch.cuda.is_available() or sys.exit("gpu.sh: this PyTorch sees no GPU")'
  status=0
  for stage; do
    mkdir -p "$out/$stage"
    SECONDS=0 code=0
    timeout --kill-after=10 "$limit" tools/gpu.sh --inside "$stage" 2>&1 | tee "$out/$stage/log.txt" || code=$?
    echo "$stage: exit $code after $SECONDS s" | tee -a "$out/summary.txt"
    ((code == 0)) || status=1
    [[ $stage != build || $code == 0 ]] || break
  done
  exit "$status"
fi
