"""Which releases of transformers have a model's code in the form that latenta knows."""

import sys
from importlib import import_module

from latenta._core.errors import UnsupportedError

OLDEST = (5, 17)


def require_release(op: str, oldest: tuple[int, int], of: str = "") -> None:
    # torch 2.11 cannot trace an import statement for a lazy module.
    is_loaded = "transformers" in sys.modules
    version = (
        sys.modules["transformers"] if is_loaded else import_module("transformers")
    ).__version__
    if tuple(map(int, version.split(".")[:2])) < oldest:
        raise UnsupportedError(
            f"{op}: transformers {version} is not supported{of and f' for {of}'}; it must be "
            f"{oldest[0]}.{oldest[1]}+"
        )
