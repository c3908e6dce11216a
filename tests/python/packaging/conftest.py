import sys

import pytest


@pytest.fixture(scope="session")
def sanitized(root, run):
    """Builds a target under ASan and UBSan, and returns the build folder."""

    def build(target, option):
        folder = root / "build/sanitize"
        options = ["-DLATENTA_SANITIZE=ON", "-DLATENTA_CUDA=OFF", f"-D{option}=ON"]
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
