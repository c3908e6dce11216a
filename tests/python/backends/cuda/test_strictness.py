"""The emulation must fail a wrong kernel: each instruction in turn is broken, and has to show."""

import os
import re
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import latenta
from gpus import emulator, needs_emulation
from latenta import reference
from latenta.backends import choice
from latenta.models.synthetic import LayerShape, Random
from support import (
    assert_accurate,
    assert_same_bits,
    assert_state_accurate,
    exactly,
    through_decode,
    through_varlen,
)

pytestmark = [needs_emulation, pytest.mark.usefixtures("gpu")]

SOURCES = Path(__file__).parents[4] / "src/cuda"
CALLS = {
    "barrier": "sync_block",
    "warp barrier": "sync_warp",
    "wait": "wait_for_(copies|products|arrivals)",
    "arrival": "arrive_and_announce",
    "fence": "fence_products",
    "proxy fence": "publish_to_tensor_cores",
    "commit": "commit_products",
    "ldmatrix": "load_matrices",
    "mma": "mma",
}
SITES = [
    f"{kind} {file.name}:{number}"
    for file in sorted(SOURCES.glob("*/*.cu*"))
    if file.name != "ptx.cuh"
    for number, line in enumerate(file.read_text().splitlines(), 1)
    for kind, function in CALLS.items()
    if re.search(rf"\b{function}(<.*>)?\(", line)
]


def attention(attend, dtype, heads, width, lengths):
    def check():
        random = Random(dtype)
        inputs = (
            random.normal(len(lengths), heads, width),
            [random.normal(n, width) for n in lengths],
        )
        state = attend(*inputs, scale=0.2)
        assert_state_accurate(state, exactly(*inputs, scale=0.2))
        return state

    return check


def on_hopper(check, kernels="hopper"):
    def checked():
        with patch.dict(os.environ, LATENTA_CUDA_KERNELS=kernels):
            return check()

    return checked


def product(dtype, dense_along_k):
    def check():
        random = Random(dtype)
        a, b = random.normal(20, 2, 320), random.normal(2, 320, 64)
        b = b.mT.contiguous().mT if dense_along_k else b
        out = latenta.bmm_transpose(a, b)
        assert_accurate(out, reference.bmm_transpose(a, b))
        return [out]

    return check


def whole_rows():
    random = Random()
    cache, table = random.paged([200], 16)
    inputs = *random.normal(1, 40, 576).split(512, 2), cache, table, torch.tensor([200])
    state = latenta.mla_decode(*inputs, scale=0.1)
    assert_state_accurate(state, reference.mla_decode(*inputs, scale=0.1))
    return state


def decode_step():
    random = Random()
    emulator.runtime.device.multiprocessors = 4  # So the keys are split.
    layer = latenta.MLAAttention(random.weights(LayerShape(48, 32, 2, 64, 8, 16, 16)))
    cache, table = random.paged([400], 16, 64, 8)
    inputs = random.normal(1, 48), latenta.rope_table(400, 8), cache
    batch = latenta.Batch.build(table, [400], 16)
    out = layer(*inputs, batch)
    with choice.chosen("pytorch"):
        torch.testing.assert_close(out, layer(*inputs, batch), atol=0.02 * out.abs().max(), rtol=0)
    return [out]


def merge_in_place():
    random = Random(torch.float32)
    outs, lses = random.normal(2, 1, 2, 64), random.normal(2, 1, 2)
    exact = reference.merge_states(outs, lses)
    state = latenta.merge_states(outs, lses, out=outs[0], lse=lses[0])
    assert_state_accurate(state, exact)
    return state


def scores():
    random = Random()
    keys, table = random.paged([100], 16, 32, 0)
    inputs = random.normal(1, 80, 32), random.normal(1, 80), keys, table, torch.tensor([100])
    out = latenta.index_scores(*inputs)[:, :100]
    assert_accurate(out, reference.index_scores(*inputs)[:, :100])
    return [out]


def top_k():
    inputs = Random().normal(1, 700), torch.tensor([700]), 90
    out = latenta.topk_indices(*inputs)
    assert torch.equal(out, reference.topk_indices(*inputs))
    return [out]


CHECKS = [
    scores,
    top_k,
    merge_in_place,
    product(torch.bfloat16, False),
    product(torch.bfloat16, True),
    product(torch.float32, False),
    attention(through_varlen, torch.float32, 16, 64, [1] * 35 + [900]),
    attention(through_decode, torch.bfloat16, 20, 64, [130, 40]),  # Three stages
    attention(through_decode, torch.bfloat16, 16, 512, [100, 70, 5]),  # Two
    on_hopper(attention(through_decode, torch.bfloat16, 64, 64, [130, 40])),
    on_hopper(whole_rows, "hopper_tma"),
    decode_step,
]


def run(check, order, broken=""):
    emulator.reset()
    emulator.runtime.device.multiprocessors = 1
    settings = emulator.settings
    settings.order, settings.tracing, settings.broken = order, True, broken
    return check(), settings.traced


@cache
def unbroken(check):
    """Its results, and the instructions that it runs."""
    return run(check, emulator.Order.FORWARD)


def passes(check, order, broken=""):
    """In a process of its own, since a broken kernel may also be stopped by a sanitizer."""
    expected, _ = unbroken(check)
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        assert_same_bits(run(check, order, broken)[0], expected)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("order", ["FORWARD", "REVERSE", "SHUFFLED"])
def test_unbroken_kernels_give_the_same_bits_in_every_order(order):
    assert all(passes(check, emulator.Order[order]) for check in CHECKS)


def test_the_search_of_the_source_finds_every_instruction():
    assert set().union(*(unbroken(check)[1] for check in CHECKS)) == set(SITES)


@pytest.mark.parametrize("site", SITES)
def test_a_broken_instruction_is_caught(site):
    checks = [check for check in CHECKS if site in unbroken(check)[1]]
    assert not all(passes(check, order, site) for check in checks for order in emulator.Order)
