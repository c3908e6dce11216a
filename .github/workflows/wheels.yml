# This workflow has not yet run on GitHub.
name: Wheels
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp310-cp310, cp311-cp311, cp312-cp312] # The last also serves all later ones.
        cuda: ["OFF", "ON"]
        include:
          - { runner: ubuntu-24.04, machine: x86_64 }
          - { runner: ubuntu-24.04-arm, machine: aarch64 }
    runs-on: ${{ matrix.runner }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    env:
      LATENTA_CUDA: ${{ matrix.cuda }}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        shell: bash
        run: |
          /opt/python/${{ matrix.python }}/bin/python -m venv .venv
          source .venv/bin/activate
          pip install auditwheel build cmake nanobind ninja patchelf scikit-build-core
          if [[ $LATENTA_CUDA == ON ]]; then source .ci/nvcc.sh; fi
          tools/wheel.sh dist
          python -m build --no-isolation --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.machine }}-${{ matrix.python }}-cuda-${{ matrix.cuda }}
          path: dist
