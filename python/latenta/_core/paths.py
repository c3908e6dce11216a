"""Where the headers and libraries are, for programs that are built against an installed latenta."""

from pathlib import Path

from latenta._core.library import extension


def _installed(path: str) -> str:
    return str(Path(extension.__file__).parent / path)


def get_include() -> str:
    """The folder that holds `latenta/latenta.h` and the C++ headers."""
    return _installed("include")


def get_cmake_dir() -> str:
    """The value of `latenta_DIR` with which `find_package(latenta)` finds the libraries."""
    return _installed("lib/cmake/latenta")


def get_pkg_config_dir() -> str:
    """The folder to put in `PKG_CONFIG_PATH`, so that pkg-config finds the C API as `latenta`."""
    return _installed("lib/pkgconfig")


def get_library() -> str:
    """The path of `liblatenta.so`, the shared library of the C API."""
    return _installed("lib/liblatenta.so")
