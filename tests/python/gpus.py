"""Ways to run GPU kernels under a test that is written with CPU tensors."""

import os
import sys
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, currently_in_test_context

import latenta
from latenta.backends import choice, interface, native
from latenta.backends.flattening import with_tensors
from latenta.backends.in_python import triton_backend

BACKENDS = ("cuda", "triton", "pytorch")
TRITON = choice.forced == "triton"
PYTORCH = choice.forced == "pytorch"
EMULATED = latenta.cuda_architectures() == ["emulated"]
emulator = sys.modules["emulator"] if EMULATED else None


def why_no_hardware():
    if EMULATED:
        return "the kernels are emulated in this run"
    if not latenta.cuda_architectures():
        return "this build is CPU-only"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU"


needs_hardware = pytest.mark.skipif(bool(why_no_hardware()), reason=str(why_no_hardware()))
needs_emulation = pytest.mark.skipif(not EMULATED, reason="runs within test_emulation.py")


@contextmanager
def emulated():
    """That build has no other way to a result: it hands no tensor to the CPU kernels."""
    emulator.reset()
    emulator.stream = 0
    emulator.workspaces.clear()
    yield
    assert emulator.settings.statistics.bank_conflicts == 0
    emulator.reset()


def _through_gpu(function):
    """Copies whole storages there and back, which keeps strides, aliases and surroundings."""

    def call(**given):
        copies = {}

        def moved(arg):
            storage = arg.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = storage, storage.cuda()
            view = torch.empty(0, dtype=arg.dtype, device="cuda")
            return view.set_(
                copies[storage.data_ptr()][1], arg.storage_offset(), arg.shape, arg.stride()
            )

        function(**with_tensors(given, moved))
        for storage, copy in copies.values():
            storage.copy_(copy)

    return call


@contextmanager
def mirrored(monkeypatch):
    if reason := why_no_hardware():
        pytest.skip(reason)
    for name, function in native.NATIVE.items():

        def on_gpu(function=function, /, **call):
            function(native.gpu_resources(torch.cuda.current_device()), call)

        def mirror(_, call, run=_through_gpu(on_gpu)):  # noqa: B008
            run(**call)

        monkeypatch.setitem(native.NATIVE, name, mirror)
    yield


def _hurry_interpreter(monkeypatch):
    """It would patch the whole language again for each call of a device function, and spend a third
    of its time on checks for overflow whose results it drops."""
    from triton.runtime import interpreter

    patched = set()

    def launch(executor, *args, run=interpreter.GridExecutor.__call__, **named):
        patched.clear()
        return run(executor, *args, **named)

    def patch(function, patch=interpreter._patch_lang):
        is_ours = function.__module__.startswith("latenta")
        if is_ours not in patched:
            patched.add(is_ours)
            return patch(function)
        return None

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter, "_patch_lang", patch)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


_ADMITS_ALL = SimpleNamespace(admit=lambda *_: None, waiting_launch=lambda: None)


def _shape_for_ascend(monkeypatch, backend):
    """A step is then one token over one page, so random shapes of many steps are drawn again."""

    def launch(kernel, like, programs, tile, launch=backend.attention.launch, **named):
        steps = (
            programs // named["splits"] * -(-named["room"] // min(named["page_size"] or 512, 512))
        )
        if currently_in_test_context() and backend.trial.waiting_launch() is None:
            assume(steps <= 100)
        launch(kernel, like, programs, tile, **named)

    rows = backend.options.ARCHITECTURES
    own = rows["interpreter"]._replace(gathers=False, fp8=rows["Ascend"].fp8)
    monkeypatch.setitem(rows, "interpreter", own)
    monkeypatch.setattr(backend.attention, "launch", launch)


@contextmanager
def in_triton(monkeypatch):
    """The native library only checks here, so any result is this back end's."""
    backend = triton_backend()
    if backend.launch.INTERPRETED:
        _hurry_interpreter(monkeypatch)
        # Each random shape is another kernel, whose check would take longer than its test.
        if not os.environ.get("WITH_FIRST_CHECKS"):
            monkeypatch.setattr(backend.launch, "trial", _ADMITS_ALL)
        if os.environ.get("SHAPED_FOR_ASCEND"):
            _shape_for_ascend(monkeypatch, backend)
    else:
        monkeypatch.setattr(backend.launch, "INTERPRETED", True)  # Lets CPU tensors in.
        for operators in (backend.OPERATORS, choice.PYTORCH.operators):
            for name, function in operators.items():
                monkeypatch.setitem(operators, name, _through_gpu(function))
    yield


def _context_for(monkeypatch):
    if PYTORCH:
        return nullcontext()
    if TRITON:
        return in_triton(monkeypatch)
    return emulated() if EMULATED else mirrored(monkeypatch)


@contextmanager
def kernels_of_a_gpu(monkeypatch):
    """A kernel that fails its first check fails the test, though the next back end is right."""
    monkeypatch.setattr(interface, "rejected", {})
    # On a GPU, `enable` leaves a model's other linear layers to PyTorch.
    monkeypatch.setattr("latenta.integrations.transformers.linear.swaps_of", lambda *_: {})
    with _context_for(monkeypatch), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*such calls run on the next back end")
        yield
