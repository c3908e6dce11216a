"""The oldest transformers that works."""

from latenta._core.errors import UnsupportedError

_OLDEST = (5, 17)


def require_transformers(op: str) -> None:
    import transformers

    version = transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(f"{op}: transformers {version} is not supported; it must be 5.17+")
