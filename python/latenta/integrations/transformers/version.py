"""The oldest transformers that works."""

from latenta.models.releases import OLDEST, require_release


def require_transformers(op: str) -> None:
    require_release(op, OLDEST)
