"""Runs a function of a test module on real processes."""

import runpy
from functools import partial

import pytest

from latenta.bench.ranks import run_ranks


def _call(path, name, args):
    try:
        return runpy.run_path(path)[name](*args)
    except pytest.fail.Exception as failure:
        raise AssertionError(failure) from failure


def on_ranks(ranks, function, *args, timeout=60):
    body = partial(_call, function.__code__.co_filename, function.__name__, args)
    return run_ranks(body, ranks, timeout=timeout, deadline=300)
