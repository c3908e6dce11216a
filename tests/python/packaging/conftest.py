import platform
import sys

import pytest


@pytest.fixture(scope="session")
def sanitized(root, run):
    """Builds a target under ASan and UBSan, and returns the build folder."""

    def build(target, option):
        folder = root / "build/sanitize"
        options = ["-DLATENTA_SANITIZE=ON", "-DLATENTA_CUDA=OFF", f"-D{option}=ON"]
        # Widths of 4, 8 and 16 lanes. A sanitizer sees into the model's loads, but not into AMX's.
        options += [
            f"-DLATENTA_ISAS={'avx2' if platform.machine() == 'x86_64' else ''}",
            "-DLATENTA_MODELLED_ISAS=avx512_bf16;amx",
        ]
        run(
            "cmake",
            "-S",
            root,
            "-B",
            folder,
            "-G",
            "Ninja",
            f"-DPython_EXECUTABLE={sys.executable}",
            *options,
        )
        run("cmake", "--build", folder, "--target", target)
        return folder

    return build
