"""Sizes and limits far above what is in use: a refusal, or the result and memory of modest ones."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import latenta
from arguments.cases import (
    COMPRESSED,
    STEP,
    compressed_layer,
    compressed_step,
    run_layer,
    sparse_weights,
    step_of,
    varied_weights,
)
from calls import valid_call
from latenta.backends import choice
from latenta.bench.measure import peak_memory
from latenta.context_parallel import Grid, GridBatch
from latenta.models.synthetic import Random

pytestmark = pytest.mark.usefixtures("no_grad", "group_of_one")


def test_a_longest_that_would_overflow_is_refused():
    batch = compressed_step()["batch"]
    with pytest.raises(ValueError, match=r"longest must be below 2\^31"):
        replace(batch, longest=sys.maxsize)
    object.__setattr__(batch, "longest", sys.maxsize)  # As a caller of the C++ API could give it
    with pytest.raises(ValueError, match=r"compressed_layer: longest must be below 2\^31"):
        compressed_layer()(**compressed_step() | {"batch": batch})


@pytest.mark.parametrize("forced", ["", "pytorch"], ids=["native", "composed"])
@pytest.mark.parametrize("top_k", [None, 2])
def test_scratch_memory_does_not_follow_a_generous_longest(forced, top_k):
    weights = Random(torch.float32).compressed(COMPRESSED, rate=2, top_k=top_k)
    layer, outs = latenta.CompressedAttention(weights), []

    def run(longest):
        arguments = compressed_step(layer)
        arguments["batch"] = replace(arguments["batch"], longest=longest)
        return peak_memory(lambda: outs.append(layer(**arguments)))

    with choice.chosen(forced):
        assert run(2**31 - 1) < 2 * run(9)
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize("op", ["mla_decode", "varlen_attention", "paged_attention"])
def test_the_widest_window_hides_nothing(backend, op):
    function, every = getattr(latenta, op), torch.full((3,), sys.maxsize)
    widest = {"window": sys.maxsize, "visible": every, "first_visible": -every - 1}
    torch.testing.assert_close(function(**valid_call(op) | widest), function(**valid_call(op)))


def test_a_layer_takes_the_widest_window_and_chunk():
    weights = varied_weights()
    widest = latenta.MLAAttention(replace(weights, window=sys.maxsize), context_chunk=sys.maxsize)
    torch.testing.assert_close(
        run_layer(widest), run_layer(latenta.MLAAttention(replace(weights, window=None)))
    )


def widened(table):
    return torch.nn.functional.pad(table, (0, 50_000), value=-1)


def test_a_compressed_layers_scratch_memory_does_not_follow_a_wide_table():
    layer, narrow, wide = compressed_layer(), compressed_step(), compressed_step()
    batch = wide["batch"]
    wide["batch"] = replace(batch, longest=200_000, entry_table=widened(batch.entry_table))
    assert peak_memory(lambda: layer(**wide)) < 1.1 * peak_memory(lambda: layer(**narrow))
    assert torch.equal(layer(**wide), layer(**narrow))


@pytest.mark.parametrize("on_grid", [False, True], ids=["one rank", "a grid"])
def test_a_sparse_layers_scratch_memory_does_not_follow_a_wide_table(on_grid):
    layer, peaks = latenta.MLAAttention(sparse_weights()), []
    build = partial(GridBatch.build, Grid()) if on_grid else latenta.Batch.build
    for table in (STEP["block_table"], widened(STEP["block_table"])):
        arguments = step_of(layer, build(**STEP | {"block_table": table}))
        peaks.append(peak_memory(partial(layer, **arguments)))
    assert peaks[1] < 1.1 * peaks[0]
