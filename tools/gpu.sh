#!/usr/bin/env bash
# Checks and times a wheel of latenta on this machine's GPU. It downloads nothing.
#
#   gpu.sh kernels | tests | models
#
# Each command stands alone, and ends within LIMIT seconds. It installs the wheels in the folder
# WHEELS, and leaves one archive in the folder OUT, also when it is stopped.
# DEVICE=cpu rehearses it without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} limit=${LIMIT:-510} command=${1:-}

# A stage's number is its share of the time. What it leaves goes to the later ones.
declare -A commands=(
  [kernels]="probes:1 doctor:1 headline:3 preprocess:1 prefill:1 hopper:3 tma:1"
  [tests]="cuda_tests:4 triton_tests:2 memcheck:1 racecheck:1 synccheck:1"
  [models]="enable:2 v4:2 sparse_and_grouped:1 graphs:1 processor_tests:2 threads:2"
)

bench=("$python" -m latenta bench --no-compile --rounds 5 --keep-partial)
pytest=("$python" -m pytest -q -p no:cacheprovider -m "not build" --hypothesis-profile=quick)
batch=$([[ $device == cuda ]] && echo 128 || echo 1)
chosen=$([[ $device == cuda ]] && echo cuda || echo portable)

timed() { "${bench[@]}" --device "$device" --json "$results/$stage.json" "$@"; }

# Runs a command once for each test file on standard input, on all cores.
for_each_file() {
  # shellcheck disable=SC2016
  OMP_NUM_THREADS=1 xargs -P "$(nproc)" -I{} bash -c '
    log=$1-${2//\//-}.log; "${@:3}" "$2" >"$log" 2>&1 || (($? == 5)) || failed=1
    echo "$2: $(tail -1 "$log")"; exit "${failed:-0}"' - "$results/$stage" {} "$@"
}

# Each has a process of its own, as a bad instruction leaves no working device.
probes() {
  local failed=0 build=(nvcc --expt-relaxed-constexpr --generate-code=arch=compute_90a,code=sm_90a)
  [[ $device == cuda ]] || build=(c++ -w -Itests/emulation{/include,} -xc++
    tests/emulation/{block,bulk_copies,fiber,runtime,tensor_cores,warpgroups}.cpp)
  "${build[@]}" -std=c++20 -Isrc -Iinclude tests/hopper/probes.cu -o "$results/../probes"
  for name in $("$results/../probes"); do
    echo -n "$name: " && timeout 20 "$results/../probes" "$name" "$results/$name.bin" || failed=1
  done
  return "$failed"
}

hopper() {
  export LATENTA_CUDA_KERNELS=hopper
  doctor && timed "H=64 L=4096" "H=128 L=4096 queries=2" "headline sparse"
}

tma() { LATENTA_CUDA_KERNELS=hopper_tma timed "dense bf16 B=$batch H="{64,128}; }

doctor() { "$python" -m latenta doctor; }
headline() { timed "headline dense" "headline sparse"; }
preprocess() { timed --exact "mla_preprocess V3 T="{1,128}; }
prefill() { timed "$([[ $device == cuda ]] && echo "varlen_attention H=128" || echo "L=2048 rounded")"; }

cuda_tests() {
  find tests/python/{backends/cuda,ops,layer,integrations} -name 'test_*.py' |
    for_each_file "${pytest[@]}" -k "$chosen"
}

triton_tests() {
  [[ $device == cuda ]] || export TRITON_INTERPRET=1
  ls tests/python/ops/test_{attention_edges,bmm_transpose,cache,merge_states,mla_decode}.py \
    tests/python/ops/test_{masks,paged_attention,sinks_and_windows,varlen_attention}.py \
    tests/python/ops/quantised/test_caches.py tests/python/backends/cuda/test_bad_indices.py |
    LATENTA_BACKEND=triton for_each_file "${pytest[@]}"
}

# PyTorch's caching allocator would hide the ends of tensors.
sanitize() {
  local tool=(compute-sanitizer --tool "$stage" --error-exitcode 1 --kernel-name kns=latenta)
  [[ $device == cuda ]] || tool=()
  ls tests/python/backends/cuda/test_{formats,bad_indices}.py \
    tests/python/ops/test_{cache,compress,merge_states,norm_rope,paged_attention}.py |
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 for_each_file "${tool[@]}" "${pytest[@]}" -k "$chosen"
}
memcheck() { sanitize; }
racecheck() { sanitize; }
synccheck() { sanitize; }

enable() { "$python" -m latenta demo --synthetic --device "$device"; }
sparse_and_grouped() { timed "headline sparse 584" "headline sparse fp8" "headline grouped"; }
v4() { timed "V4 sparse decode"; }
graphs() { "${pytest[@]}" tests/python/{backends/cuda/test_graphs,integrations/test_on_gpus}.py; }

# Without AMX, these are skipped, and say so.
processor_tests() { find tests/python/{ops,layer} -name 'test_*.py' | for_each_file "${pytest[@]}" -k amx; }

threads() {
  for count in 1 2 4 8 16; do
    ((count <= $(nproc))) || break
    OMP_NUM_THREADS=$count "${bench[@]}" --json "$results/$stage-$count.json" \
      "headline dense bf16 B=1 H=16" "headline grouped bf16" "headline sparse prefill"
  done
}

if [[ $command == --stage ]]; then
  stage=$2 results=$3
  "$stage"
  exit
fi

fail() { echo "gpu.sh: $1" >&2 && exit 2; }
[[ $command && -v commands[$command] ]] || fail "the command must be kernels, tests or models"
[[ $device != cuda ]] || "$python" -c 'import torch; exit(not torch.cuda.is_available())' ||
  fail "this PyTorch sees no GPU"
wheels=("${WHEELS:-dist}"/*.whl)
[[ -f ${wheels[0]} ]] || fail "WHEELS has no wheel; make wheel LATENTA_CUDA=ON builds one"

archive=$(realpath -m "${OUT:-build/gpu}")/$command.tar.gz
scratch=$(mktemp -d)
results=$scratch/$command
mkdir -p "$results" "${archive%/*}"

# It is also written after each stage, as SIGKILL gives no warning.
pack() { tar -czf "$archive.part" -C "$scratch" "$command" && mv "$archive.part" "$archive"; }
finish() {
  # shellcheck disable=SC2046
  kill $(jobs -p) 2>/dev/null || true
  wait
  pack
  rm -r "$scratch"
}
trap finish EXIT
trap 'echo "stopped in ${stage:-the installation}" >>"$results/summary.txt"; exit 143' INT TERM

"$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile \
  --target "$scratch/site" "${wheels[@]}"
export PYTHONUNBUFFERED=1 PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

shares=0 status=0
for each in ${commands[$command]}; do shares=$((shares + ${each#*:})); done
for each in ${commands[$command]}; do
  stage=${each%:*} start=$SECONDS code=0
  seconds=$(((limit - start) * ${each#*:} / shares)) shares=$((shares - ${each#*:}))
  timeout --kill-after=5 "$((seconds > 0 ? seconds : 1))" tools/gpu.sh --stage "$stage" "$results" \
    >"$results/$stage.log" 2>&1 &
  wait $! || code=$?
  tail -n 30 "$results/$stage.log"
  echo "$stage: exit $code after $((SECONDS - start)) s" | tee -a "$results/summary.txt"
  ((code == 0)) || status=1
  pack
done
exit "$status"
