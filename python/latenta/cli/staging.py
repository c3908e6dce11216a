"""Writes a folder's files so that they all appear, or none does."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from latenta.cli.common import CommandError


def require_empty(out: Path, apart_from: Path | None = None) -> None:
    if os.path.lexists(out) and not out.is_dir():
        raise CommandError(f"OUT must be a new or empty folder, but {out} is no folder")
    for entry in out.iterdir() if out.exists() else ():
        if entry != apart_from:
            raise CommandError(f"OUT must be a new or empty folder, but {out} holds {entry.name}")


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default these signals end the process at once, so that nothing is cleaned up."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, signal.SIGHUP] if is_main else []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]

    def leave(number: int, _: object) -> None:
        for each in numbers:  # A second signal must not cut the cleaning short.
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _quietly_remove(folder: Path) -> None:
    with suppress(OSError):  # Another program may have put something there.
        folder.rmdir()


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files become those of `out` if the block succeeds.

    An existing `out` stays the same folder, with its mode and owner; it may be a mount point or a
    shell's working directory.
    """
    require_empty(out)
    with _exiting_on_signals(), ExitStack() as undo:
        for parent in reversed(out.parents):
            if not parent.exists():
                undo.callback(_quietly_remove, parent)
                parent.mkdir(exist_ok=True)
        home = out if out.exists() else out.parent
        with tempfile.TemporaryDirectory(prefix=".latenta-", dir=home) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            yield folder
            require_empty(out, apart_from=Path(scratch))
            if not out.exists():
                folder.rename(out)
            else:
                with ExitStack() as moves:
                    # Without config.json, nothing takes the other files for a model.
                    for entry in sorted(folder.iterdir(), key=lambda x: x.name == "config.json"):
                        moves.callback(entry.rename(out / entry.name).rename, entry)
                    moves.pop_all()
        undo.pop_all()
