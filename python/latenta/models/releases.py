"""Which releases of transformers have a model's code in the form that latenta knows."""

from latenta._core.errors import UnsupportedError

OLDEST = (5, 17)


def require_release(op: str, oldest: tuple[int, int], of: str = "") -> None:
    import transformers

    version = transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < oldest:
        raise UnsupportedError(
            f"{op}: transformers {version} is not supported{of and f' for {of}'}; it must be "
            f"{oldest[0]}.{oldest[1]}+"
        )
