#!/usr/bin/env bash
# Builds a wheel of the working tree for the active Python, and repairs it into the folder given.
set -euo pipefail
target=$(realpath -m "${1:?usage: wheel.sh DIR}")
cd "$(dirname "$0")/.."
raw=$(mktemp -d)
trap 'rm -r "$raw"' EXIT

python -m build --no-isolation --wheel --outdir "$raw" -Cbuild-dir=build/wheel \
  -Ccmake.define.LATENTA_WERROR="$([[ -n ${CI:-} ]] && echo ON || echo OFF)"
# A copy of OpenMP in the wheel would start threads of its own, beside PyTorch's.
python -m auditwheel repair --exclude 'libgomp.so*' --wheel-dir "$target" "$raw"/*.whl
