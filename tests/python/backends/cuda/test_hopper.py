"""The kernel that LATENTA_CUDA_KERNELS=hopper asks for."""

from functools import partial

import pytest
import torch
from gpu_caches import CACHES, decode_from

import latenta
from gpus import EMULATED, emulator, needs_emulation
from latenta import reference
from latenta.models.synthetic import Random
from support import NAN, assert_state_accurate, offsets


@pytest.fixture(autouse=True)
def hopper(gpu, monkeypatch):
    if not EMULATED and not is_hopper():
        pytest.skip("this GPU's compute capability is not 9.0")
    monkeypatch.setenv("LATENTA_CUDA_KERNELS", "hopper")


def is_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def check(function, *inputs, used=True, rounded=False, **options):
    state = getattr(latenta, function)(*inputs, round_probabilities=rounded, **options)
    known = {x: y for x, y in options.items() if x not in ("out_dtype", "batch_invariant")}
    exact = getattr(reference, function)(*inputs, **known)
    if rounded:
        torch.testing.assert_close(state.out.double(), exact.out, atol=0.03, rtol=0.01)
    else:
        assert_state_accurate(state, exact)
    assert not EMULATED or (emulator.settings.statistics.wgmma > 0) == used


@pytest.mark.parametrize("form", ["plain", "fp8", "int8 nz", "nz", "584", "352"])
@pytest.mark.parametrize("rounded", [False, True])
def test_dense_decode_from_each_kind_of_cache(form, rounded):
    check("mla_decode", *decode_from(CACHES[form](), 70), scale=0.1, rounded=rounded)


@pytest.mark.parametrize("form", ["plain", "fp8", "584"])
def test_sparse_decode(form):
    *inputs, _, _ = decode_from(CACHES[form](), 64)
    indices = Random().permutation(96)[None] - 20
    check("sparse_mla", *inputs, indices, scale=0.1, sink=Random().normal(64).float())


@pytest.mark.parametrize(("page", "latent", "rope"), [(1, 512, 64), (3, 264, 8), (64, 32, 0)])
def test_drafts_of_any_length_page_size_and_width(page, latent, rope):
    dtype = torch.float16 if page == 3 else torch.bfloat16
    random, lengths, counts = Random(dtype), [200, 0, 2, 33], [2, 1, 4, 3]
    cache, table = random.paged(lengths, page, latent, rope)
    q = random.normal(sum(counts), 20, latent + rope).split([latent, rope], 2)
    options = {"scale": -0.3, "cu_seqlens_q": offsets(counts), "window": 150, "softcap": 20.0}
    check("mla_decode", *q, cache, table, torch.tensor(lengths), **options)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(
    ("page", "dtype", "window", "boxed"),
    [
        (8, torch.bfloat16, None, 288),
        (64, torch.float16, None, 288),
        (16, torch.bfloat16, 101, 64),  # The first sequence's tiles then start within a box.
        (12, torch.bfloat16, None, 0),
    ],
)
def test_tma_brings_the_whole_tiles(page, dtype, window, boxed, rounded, monkeypatch):
    """Each block takes several tasks, and the pages' tails hold NaN."""
    monkeypatch.setenv("LATENTA_CUDA_KERNELS", "hopper_tma")
    if EMULATED:
        emulator.runtime.device.multiprocessors = 1
    random, lengths = Random(dtype), [235, 0, 64, 7]
    cache, table = random.paged(lengths, page)
    for row, length in zip(table, lengths, strict=True):
        if length % page:
            cache.latent[row[length // page], length % page :] = NAN
    inputs = *random.normal(4, 40, 576).split(512, 2), cache, table, torch.tensor(lengths)
    check("mla_decode", *inputs, scale=0.1, window=window, rounded=rounded)
    assert not EMULATED or emulator.settings.statistics.boxed_bytes == boxed * 1152


def test_tma_gives_nan_for_a_bad_page(monkeypatch):
    monkeypatch.setenv("LATENTA_CUDA_KERNELS", "hopper_tma")
    random = Random()
    cache, table = random.paged([96, 96], 16)
    table[0, 3] = cache.pages
    inputs = *random.normal(2, 40, 576).split(512, 2), cache, table, torch.tensor([96, 96])
    out = latenta.mla_decode(*inputs, scale=0.1).out
    with pytest.raises(ValueError, match="mla_decode: block_table"):
        latenta.check_indices()
    assert (out[0].isnan().all(), out[1].isfinite().all()) == (True, True)


@needs_emulation
def test_a_long_sum_is_split_before_truncation_wears_it_down():
    emulator.runtime.device.multiprocessors = 1
    random, length = Random(torch.float16), 8192
    cache, table = random.paged([64], 64, 32, 0)
    cache.latent.mul_(0.1).add_(1)
    q = random.normal(1, 40, 32, std=0.1)
    inputs = q, q[..., :0], cache, table.expand(1, length // 64), torch.tensor([length])
    check("mla_decode", *inputs, scale=0.1)
    assert emulator.settings.statistics.launches == 3


@needs_emulation
@pytest.mark.parametrize(
    ("heads", "options"),
    [(32, {}), (64, {"out_dtype": torch.float32}), (64, {"batch_invariant": True})],
)
def test_other_calls_take_the_usual_tiles(heads, options):
    check("mla_decode", *decode_from(CACHES["plain"](), heads), scale=0.1, used=False, **options)


@needs_emulation
def test_it_runs_only_when_it_is_asked_for_and_can(monkeypatch):
    decode = partial(check, "mla_decode", *decode_from(CACHES["plain"](), 64), scale=0.1)
    emulator.runtime.device.major = 8
    with pytest.raises(ValueError, match=r"hopper needs a GPU of compute capability 9\.0"):
        decode()
    emulator.runtime.device.major = 9
    monkeypatch.setenv("LATENTA_CUDA_KERNELS", "ampere")
    with pytest.raises(
        ValueError, match="LATENTA_CUDA_KERNELS must be hopper or hopper_tma, got ampere"
    ):
        decode()
    monkeypatch.delenv("LATENTA_CUDA_KERNELS")
    decode(used=False)
