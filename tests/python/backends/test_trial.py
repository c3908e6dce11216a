"""A Triton kernel is used only once it has agreed. test_choice.py runs this, interpreted."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpus
import latenta
from calls import valid_call, written
from latenta import reference
from latenta.backends.triton import (
    attention,
    attention_kernel,
    cache,
    launch,
    merge,
    products,
    trial,
)
from latenta.backends.triton.options import ARCHITECTURES, options_for
from latenta.cli.checks import TILE_CHECKS
from latenta.models.synthetic import Random
from support import assert_state_accurate

pytestmark = pytest.mark.skipif(not gpus.TRITON, reason="runs within test_choice.py")

KERNELS = {
    **dict.fromkeys(
        ("mla_decode", "varlen_attention", "paged_attention"), attention_kernel.attention_kernel
    ),
    **dict.fromkeys(("bmm_transpose", "bmm_transpose_fp8"), products.product_kernel),
    **dict.fromkeys(("write_cache", "mla_preprocess"), cache.write_cache_kernel),
    "merge_states": merge.merge_kernel,
}


@pytest.fixture(autouse=True)
def on_trial(gpu, monkeypatch):
    monkeypatch.setattr(launch, "trial", trial)
    monkeypatch.setattr(trial, "verdicts", {})


def on(monkeypatch, chip):
    monkeypatch.setitem(ARCHITECTURES, "interpreter", options_for(chip))


def watched(monkeypatch, op, after=lambda arguments: None):
    """Counts launches, and lets `after` spoil each."""
    launches, run_kernel = Counter(), KERNELS[op].run

    def run(**arguments):
        launches[op] += 1
        run_kernel(**arguments)
        after(arguments)

    monkeypatch.setattr(KERNELS[op], "run", run)
    return launches


def results(op, **changes):
    arguments = valid_call(op) | changes
    getattr(latenta, op)(**arguments)
    return written(op, arguments)


def assert_as_in_pytorch(op, got):
    with latenta.backends.choice.chosen("pytorch"):
        torch.testing.assert_close(got, results(op), equal_nan=True)


@pytest.mark.parametrize("op", KERNELS)
def test_a_kernel_that_agrees_is_used_from_then_on(monkeypatch, op):
    seen = []
    launches = watched(monkeypatch, op, lambda arguments: seen.append(dict(trial.verdicts)))
    for _ in range(3):
        assert_as_in_pytorch(op, results(op))
    assert launches[op] == 4
    assert [list(each.values()) for each in seen] == [[], [True], [True], [True]]


def wrong(arguments):
    arguments.get("out", arguments.get("latents"))[-1] += 1


def broken(arguments):
    raise RuntimeError("ub overflow")


@pytest.mark.parametrize("op", KERNELS)
@pytest.mark.parametrize(
    ("fault", "reason"), [(wrong, "disagreed"), (broken, "did not compile or run .ub overflow")]
)
def test_one_that_does_not_never_reaches_a_result(monkeypatch, op, fault, reason):
    launches = watched(monkeypatch, op, fault)
    with pytest.warns(
        UserWarning, match=f"Triton kernel {KERNELS[op].fn.__name__} on cpu {reason}"
    ) as seen:
        got = [results(op), results(op)]
    assert [each.category for each in seen].count(UserWarning) == launches[op] == 1
    for each in got:
        assert_as_in_pytorch(op, each)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "sm_80", "sm_90", "Ascend910B4", "unknown"])
def test_every_makers_tiles_are_checked(monkeypatch, chip):
    on(monkeypatch, chip)
    expected = results("bmm_transpose"), results("varlen_attention")
    assert list(trial.verdicts.values()) == [True, True]
    trial.verdicts.clear()
    watched(monkeypatch, "bmm_transpose", wrong)
    with pytest.warns(UserWarning, match="product_kernel on cpu disagreed"):
        torch.testing.assert_close(results("bmm_transpose"), expected[0])


def test_a_warm_up_on_zeros_checks_a_kernel_and_each_build_is_tried(monkeypatch):
    results("bmm_transpose", a=torch.zeros(3, 2, 8), bias=None)
    assert list(trial.verdicts.values()) == [True]
    monkeypatch.setattr(trial, "is_capturing", lambda device: True)
    launches = watched(monkeypatch, "bmm_transpose")
    results("bmm_transpose", bias=None)
    with pytest.raises(RuntimeError, match=r"^bmm_transpose: .* once before capturing it"):
        results("bmm_transpose")
    assert launches["bmm_transpose"] == len(trial.verdicts) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sample_reaches_the_kernel_for_8_bit_heads_and_float32_queries():
    random, pages = Random(), (torch.tensor([[1, 0]]), torch.tensor([20]))
    codes = (random.normal(2, 16, 2, 32) * 30).to(torch.int8)
    cache = latenta.LatentCache.allocate(2, 16, latent_dim=64, rope_dim=0, quant="fp8", groups=2)
    rows = random.normal(32, 64)
    reference.write_cache(rows, rows[:, :0], cache, torch.arange(32))
    q, options = Random(torch.float32).normal(1, 4, 32), {"scale": 0.2, "k_scale": 0.03}
    for values in (cache, rows.view(2, 16, 2, 32)):
        inputs = q, codes, values, *pages
        state = latenta.paged_attention(*inputs, max_logits=torch.empty(1, 4), **options)
        assert_state_accurate(state, reference.paged_attention(*inputs, **options))
    assert list(trial.verdicts.values()) == [True] * 3  # Two of attention, and the merge


@pytest.mark.parametrize("op", ["mla_decode", "merge_states"])
def test_both_kernels_of_a_split_call_are_checked(monkeypatch, op):
    random = Random()
    cache, table = random.paged([600], 16, 32, 16)
    inputs = *random.normal(1, 2, 48).split(32, 2), cache, table, torch.tensor([600])
    watched(monkeypatch, op, wrong)
    with pytest.warns(UserWarning, match="disagreed") as seen:
        state = latenta.mla_decode(*inputs, scale=0.2)
    assert [each.category for each in seen].count(UserWarning) == 1
    assert list(trial.verdicts.values()) == [False, False]
    assert_state_accurate(state, reference.mla_decode(*inputs, scale=0.2))


def test_many_threads_share_one_check(monkeypatch):
    launches = watched(monkeypatch, "bmm_transpose")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(results, ["bmm_transpose"] * 4))
    assert launches["bmm_transpose"] == 5


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "sm_80", "sm_90", "unknown"])
def test_doctor_tries_every_tile_at_every_height(monkeypatch, chip):
    on(monkeypatch, chip)
    seen, options = set(), options_for(chip)

    def note(kernel, like, programs, tile, **named):
        if tile is not None:
            seen.add((tile._replace(stages=1), named["height"]))

    for module in (attention, merge, products, cache):
        monkeypatch.setattr(module, "launch", note)
    for check in TILE_CHECKS.values():
        check(Random())
    tiles = options.narrow, options.wide, options.exact, options.product
    heights = 16, 32, 64, 128
    assert seen >= {(x._replace(stages=1), n) for x in tiles for n in heights if n <= x.rows}
