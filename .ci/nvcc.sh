# Source this in the repository's root: it puts an nvcc on the PATH, if there is none.
if ! command -v nvcc >/dev/null; then
  .venv/bin/pip install --disable-pip-version-check --upgrade --target build/nvcc -r .ci/nvcc.txt
  toolkit=$PWD/build/nvcc/nvidia/cu13
  ln -sfn lib "$toolkit/lib64"
  ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
  export PATH=$toolkit/bin:$PATH
fi
