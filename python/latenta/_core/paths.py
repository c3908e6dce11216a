"""Where the C++ package lies, for programs that are built against an installed latenta."""

from pathlib import Path

from latenta._core.library import extension


def get_include() -> str:
    """The folder that holds `latenta/layer.hpp` and the other headers."""
    return str(Path(extension.__file__).with_name("include"))


def get_cmake_dir() -> str:
    """The value of `latenta_DIR` with which `find_package(latenta)` finds the static library."""
    return str(Path(extension.__file__).with_name("lib") / "cmake" / "latenta")
