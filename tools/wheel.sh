#!/usr/bin/env bash
# Builds a wheel of the working tree for the active Python, or for WHEEL_PYTHON, and repairs it into
# the folder given.
set -euo pipefail
target=$(realpath -m "${1:?usage: wheel.sh DIR}")
cd "$(dirname "$0")/.."
raw=$(mktemp -d)
trap 'rm -r "$raw"' EXIT

build=(python -m build --no-isolation --wheel --outdir "$raw" -Cbuild-dir=build/wheel)
[[ -z ${WHEEL_PYTHON:-} ]] ||
  build=("$WHEEL_PYTHON" -m pip wheel --no-deps --wheel-dir "$raw" -Cbuild-dir='build/wheel-{cache_tag}' .)
"${build[@]}" -Ccmake.define.LATENTA_WERROR="$([[ -n ${CI:-} ]] && echo ON || echo OFF)"
# A copy of OpenMP in the wheel would start threads of its own, beside PyTorch's.
python -m auditwheel repair --exclude 'libgomp.so*' --wheel-dir "$target" "$raw"/*.whl
