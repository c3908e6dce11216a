"""Each CUDA kernel is compared with the portable ones before it is used; planted faults show it."""

import faulthandler
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latenta
from backends.cuda.test_strictness import CHECKS, SITES, unbroken
from calls import RESULTS, valid_call, written
from gpus import emulator, needs_emulation
from latenta import Batch, MLAAttention, reference
from latenta._core.library import extension
from latenta.backends import choice, interface, native
from latenta.cli import checks, doctor, main
from latenta.models.synthetic import CompressedShape, LayerShape, Random
from latenta.weights.quantization import to_fp8, to_int8, to_static_int8
from support import assert_accurate, assert_same_bits, assert_state_accurate

pytestmark = [needs_emulation, pytest.mark.usefixtures("gpu")]

WRONG = "the CUDA kernel .* on cuda:. disagreed with the portable kernels"
WARNED, WRONG_RESULT, SANITIZER = 70, 71, 1  # Exit codes


def anew(idle=0):
    """As in a new process, in which one kernel may do nothing."""
    emulator.reset()
    emulator.forget_verdicts()
    interface.rejected.clear()
    emulator.runtime.idle = idle


@pytest.fixture(autouse=True)
def fresh(gpu):
    anew()
    yield
    anew()


def operator(op):
    def call():
        arguments = valid_call(op)
        getattr(latenta, op)(**arguments)
        return written(op, arguments)

    return call


def decode(random=None):
    random = random or Random()
    cache, table = random.paged([300], 16, 64, 8)
    inputs = *random.normal(1, 4, 72).split(64, 2), cache, table, torch.tensor([300])
    state = latenta.mla_decode(*inputs, scale=0.2)
    return state, lambda: assert_state_accurate(state, reference.mla_decode(*inputs, scale=0.2))


def launched_by(call):
    anew()
    results = call()
    assert emulator.runtime.launched <= emulator.runtime.checked
    return results, emulator.runtime.launched


def assert_each_idle_kernel_is_caught(call):
    expected, kernels = launched_by(call)
    assert kernels
    for kernel in kernels:
        anew(kernel)
        with pytest.warns(UserWarning, match=WRONG) as seen:
            results = [call(), call()]
        assert len({str(x.message) for x in seen}) == len(seen)
        assert kernel not in emulator.runtime.launched
        for got in results:
            torch.testing.assert_close(got, expected, atol=2e-2, rtol=2e-2, equal_nan=True)


@pytest.mark.parametrize("op", RESULTS)
def test_an_operators_kernel_that_does_nothing_never_reaches_a_result(op):
    assert_each_idle_kernel_is_caught(operator(op))


def test_nor_does_a_tile_or_the_merge_of_its_splits():
    assert_each_idle_kernel_is_caught(lambda: decode()[0])


def test_nor_does_cublas():
    a, b = Random().normal(70, 1, 40), Random().normal(1, 40, 48)
    assert_each_idle_kernel_is_caught(lambda: latenta.bmm_transpose(a, b))
    assert emulator.CUBLAS in launched_by(lambda: latenta.bmm_transpose(a, b))[1]


@pytest.mark.parametrize("form", [to_fp8, to_int8])
def test_nor_do_the_kernels_around_it(form):
    x, plain = Random().normal(256, 32), latenta.Projection(*Random().normal(33, 32).split(32))
    projection = form(plain._replace(bias=plain.bias[0]))
    assert_each_idle_kernel_is_caught(lambda: latenta.project(x, projection) / 8)


def sparse_step():
    random = Random(torch.float32)
    weights = random.sparse(random.weights(LayerShape(48, 40, 3, 64, 8, 16, 16)), 24, 16, 16)
    (cache, table), keys = random.paged([40], 16, 64, 8), random.normal(3, 16, 16)
    inputs = random.normal(1, 48), latenta.rope_table(40, 8), cache, Batch.build(table, [40], 16)
    return lambda: MLAAttention(weights)(*inputs, keys), [cache.latent, cache.rope, keys]


def compressed_step():
    random = Random(torch.float32)
    weights = random.compressed(CompressedShape(32, 32, 2, 64, 16, 2, 32, 8, 2, 32), 4, 2)
    layer = latenta.CompressedAttention(weights)
    allocator = latenta.CompressedAllocator(1, 16, window=8, step_tokens=14)
    caches = layer.allocate_caches(allocator)
    inputs = random.normal(14, 32), latenta.rope_table(16, 16), caches, allocator.extend({0: 14})
    return lambda: layer(*inputs), [x.latent for x in caches[:3]]


def dense_step():
    random = Random()
    layer = MLAAttention(random.weights(LayerShape(48, 32, 2, 64, 8, 16, 16)))
    cache, table = random.paged([300], 16, 64, 8)
    inputs = random.normal(1, 48), latenta.rope_table(300, 8), cache, Batch.build(table, [300], 16)
    return lambda: layer(*inputs), [cache.latent, cache.rope]


@pytest.mark.parametrize("make", [dense_step, sparse_step, compressed_step])
def test_a_layer_finds_any_wrong_kernel_before_it_writes(make):
    step = make()[0]
    (expected,), kernels = launched_by(lambda: [step()])
    for kernel in kernels:
        anew()  # Making a batch launches kernels too.
        step, caches = make()
        before = [x.clone() for x in caches]
        anew(kernel)
        with choice.chosen("cuda"), pytest.raises(extension.WrongKernelError, match=WRONG):
            step()
        assert_same_bits(caches, before)
        assert not emulator.runtime.launched
    for kernel in sorted(kernels)[::5]:
        anew()
        step = make()[0]
        anew(kernel)
        allowed = 1e-4 if expected.dtype == torch.float32 else 2**-6 * expected.abs().max()
        with pytest.warns(UserWarning, match=WRONG):
            torch.testing.assert_close(step(), expected, atol=allowed, rtol=1e-4)


@pytest.mark.parametrize("site", SITES)
def test_a_broken_instruction_gives_a_warning_and_the_right_result(site):
    """In a process of its own, since a wild address ends the check, as it would on a GPU."""

    def outcome(check, order):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        code = WRONG_RESULT
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            faulthandler.disable()
            anew()
            own = emulator.settings
            own.order, own.tracing, own.broken = order, True, site
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                check()
            code = WARNED if len(seen) == 1 and "the CUDA kernel" in str(seen[0].message) else 0
        finally:
            os._exit(code)

    check = next(each for each in CHECKS if site in unbroken(each)[1])
    outcomes = set()
    for order in emulator.Order:  # A race shows only in some orders.
        outcomes.add(outcome(check, order))
        if outcomes - {0}:
            break
    # Without the barrier before the plan's choice of splits, any choice is right.
    is_harmless = site.startswith("barrier attention_plan.cu") and outcomes == {0}
    assert is_harmless or outcomes - {0} in ({WARNED}, {SANITIZER}, {-signal.SIGSEGV})


FORMS = [
    lambda plain: plain,
    to_fp8,
    to_int8,
    lambda plain: to_static_int8(plain, Random().normal(4, plain.weight.shape[1])),
]


@settings(max_examples=settings().max_examples // 4)
@given(
    forms=st.tuples(*[st.sampled_from(FORMS)] * 3, st.sampled_from(FORMS[:3])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    quant=st.sampled_from([None, "fp8", "int8"]),
    tokens=st.sampled_from([2, 20, 70]),
    flags=st.tuples(*[st.booleans()] * 7),
)
def test_no_right_kernel_fails_its_check_in_a_mixture_of_forms(forms, dtype, quant, tokens, flags):
    """Each stage of mla_preprocess rounds, so its check needs the most slack."""
    rank, bias, nz, static, coded, per_channel, ascend = flags
    random, places = Random(dtype), torch.arange(tokens)
    emulator.runtime.device.multiprocessors = 1
    weights = random.weights(LayerShape(32, 32 if rank else None, 2, 32, 16, 16, 16), bias=bias)
    parts = {x: getattr(weights, x) for x in ("q_down", "q_up", "kv_down", "kv_up")}
    changed = {x: form(parts[x]) for x, form in zip(parts, forms, strict=True) if parts[x]}
    options = {"quant": quant, "static_scale": 0.1 if quant and static else None, "nz": nz}
    cache = latenta.LatentCache.allocate(1, 70, latent_dim=32, rope_dim=16, dtype=dtype, **options)
    queries = latenta.mla_preprocess(
        random.normal(tokens, 32),
        replace(weights, pairing="halves", **changed),
        random.normal(70, 32 if per_channel else 16),
        *(places, cache, places),
        q_factors=torch.ones(2) if coded else None,
        per_channel=per_channel,
        ascend_rounding=ascend,
    )
    assert not interface.rejected
    assert emulator.runtime.launched <= emulator.runtime.checked
    assert queries.q_rope.isfinite().all()


def test_a_form_is_checked_once_on_each_device():
    for device, dtype, checked in [
        (0, torch.bfloat16, 1),
        (0, torch.bfloat16, 1),
        (0, torch.float16, 2),
        (1, torch.float16, 3),
        (0, torch.float16, 3),
    ]:
        emulator.runtime.tensor_device = device
        decode(Random(dtype))[1]()
        assert emulator.runtime.checks == checked


def test_a_kernel_that_fails_on_one_device_still_runs_on_another():
    _, kernels = launched_by(decode)
    emulator.runtime.tensor_device, emulator.runtime.idle = 1, max(kernels)
    with pytest.warns(
        UserWarning, match=r"^mla_decode: .* \(tile of 32 x 320\) on cuda:1 disagreed"
    ):
        decode()[1]()
    emulator.reset()
    decode()[1]()
    assert emulator.runtime.launched == kernels


@pytest.mark.parametrize("is_wrong", [False, True])
def test_many_threads_share_one_check_and_one_warning(is_wrong):
    anew(max(launched_by(decode)[1]) if is_wrong else 0)
    start = Barrier(4)

    def work(_):
        start.wait()
        decode()[1]()

    with warnings.catch_warnings(record=True) as seen, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        list(pool.map(work, range(4)))
    assert (emulator.runtime.checks, len(seen)) == (1, is_wrong)


def test_a_first_use_in_a_capture_is_checked_beside_it():
    a, b = Random().normal(70, 1, 40), Random().normal(1, 40, 48)
    emulator.stream, emulator.runtime.capturing = 0x1230, True
    out = latenta.bmm_transpose(a, b)
    assert emulator.runtime.checks == 2  # cuBLAS, and the kernel that stands by for it
    assert emulator.handle[0] == 0x1230
    assert emulator.runtime.launched <= emulator.runtime.checked
    emulator.runtime.idle = emulator.CUBLAS
    with pytest.warns(UserWarning, match=r"bmm_transpose \(cuBLAS\)"):
        latenta.bmm_transpose(a.half(), b.half())
    emulator.runtime.capturing = False
    emulator.replay()
    assert_accurate(out, reference.bmm_transpose(a, b))


def test_a_handle_that_may_have_its_own_workspace_keeps_its_stream(monkeypatch):
    a, b = Random().normal(70, 1, 40), Random().normal(1, 40, 48)
    handle, library, _ = native._cublas(0)
    monkeypatch.setattr(native, "_cublas", lambda index: (handle, library, torch.empty(0)))
    emulator.handle[2], emulator.runtime.capturing = 512, True
    with pytest.raises(ValueError, match="must run once before it is captured"):
        latenta.bmm_transpose(a, b)
    emulator.runtime.capturing = False
    assert_accurate(latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b))
    assert emulator.handle[2:] == [512, 512]


def test_the_kernel_that_runs_when_cublas_declines_is_checked_too():
    a, b = Random().normal(70, 1, 40), Random().normal(1, 40, 48)
    emulator.runtime.tensor_device, emulator.runtime.cublas_declines = 7, True
    assert_accurate(latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b))
    assert emulator.runtime.launched == emulator.runtime.checked - {emulator.CUBLAS}


def test_doctor_tries_every_tile():
    assert len(emulator.unused_tiles()) >= 13
    for check in (checks.CHECKS["mla_decode from 8 bits"], *checks.TILE_CHECKS.values()):
        assert check(Random()) <= 1
    assert emulator.unused_tiles() == []


def test_doctor_fails_although_the_next_back_end_is_right(monkeypatch, capsys):
    check = checks.CHECKS["merge_states"]
    (kernel,) = launched_by(lambda: check(Random()))[1]
    anew(kernel)
    monkeypatch.setattr(doctor, "CHECKS", {"merge_states": check})
    with pytest.warns(UserWarning, match=WRONG):
        assert main(["doctor"]) == 1
    assert "the CUDA kernel merge_states" in capsys.readouterr().err


def test_both_kernels_that_preprocess_into_parts_are_checked():
    def call():
        random, pages = Random(torch.float32), torch.zeros(1, 4, 352, dtype=torch.uint8)
        weights, places = random.weights(LayerShape(16, None, 1, nope=8, value=8)), torch.arange(3)
        cache = latenta.LatentCache.from_parts(pages, "352", dtype=torch.float32)
        inputs = random.normal(3, 16), weights, latenta.rope_table(3, 64), places, cache, places
        return [
            latenta.mla_preprocess(*inputs).q,
            torch.cat(reference.read_cache(cache, places), 1),
        ]

    assert_each_idle_kernel_is_caught(call)
