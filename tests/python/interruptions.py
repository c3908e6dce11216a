"""Presses Ctrl-C at a chosen point of a call."""

import linecache
import sys
from itertools import count

import pytest


def _traced(call, on_line):
    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if "/latenta/" not in name and not name.endswith("cache_utils.py"):
            return None
        # Python takes no signal between a block's end and its `__exit__`, but it traces that line.
        if event == "line" and not linecache.getline(name, frame.f_lineno).lstrip().startswith(
            "with "
        ):
            on_line()
        return trace

    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(None)


def lines_of(call):
    """How many lines of latenta and of transformers' caches it runs."""
    lines = count()
    _traced(call, lambda: next(lines))
    return next(lines)


def interrupt(call, line):
    lines = count()

    def on_line():
        if next(lines) == line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _traced(call, on_line)
