"""Ranks that disagree, refuse or die. None may hang, or return a part of the result."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import latenta
from latenta import LatentCache, MLAAttention, context_parallel
from latenta.context_parallel import Grid, GridAllocator, GridBatch
from latenta.models.synthetic import LayerShape, Random
from ranks import on_ranks

SHAPE = LayerShape(hidden=16, query_rank=None, heads=4, latent=8, rope=2, nope=4, value=4)
COS_SIN = latenta.rope_table(64, 2)
TIMEOUT = 3


def new_cache(**options):
    return LatentCache.allocate(8, 4, latent_dim=8, rope_dim=2, **options)


def top_k(k=2, length=6, dtype=torch.float32):
    scores = torch.arange(8, dtype=dtype)[None]
    return context_parallel.topk_indices(scores, torch.tensor([length]), k, group=None)


def decode(tokens=1, length=9, page=0, seed=0, **options):
    q = Random(seed=seed).normal(tokens, 4, 8), torch.ones(tokens, 4, 2).bfloat16()
    pages = torch.full((tokens, 4), page), torch.full((tokens,), length)
    return context_parallel.decode(*q, new_cache(), *pages, **{"scale": 1, "group": None} | options)


def layer_step(grid, weights=None, cache=None, rows=None, cos_sin=COS_SIN):
    batch = GridAllocator(grid, 8, 4).extend({0: 8})
    layer = MLAAttention(weights or grid.share(Random().weights(SHAPE)))
    hidden = batch.local(torch.ones(8, 16).bfloat16())[:rows]
    return layer(hidden, cos_sin, cache or new_cache(), batch)


def refusal(call):
    try:
        call()
    except (ValueError, TypeError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def disagreements():
    odd, grid = dist.get_rank() == 2, Grid()
    table = torch.zeros(1, 8, dtype=torch.int32)
    calls = {
        "interleave": lambda: decode(interleave=1 + odd),
        "scale": lambda: decode(scale=1 + odd),
        "q_latent": lambda: decode(tokens=1 + odd),
        "seq_lens": lambda: decode(length=9 + odd),
        "split_heads": lambda: decode(split_heads=odd),
        "decode_ranks": lambda: Grid(None, 3 if odd else 1),
        "page_size": lambda: GridAllocator(grid, 8, 4 + odd),
        "new_tokens": lambda: GridBatch.build(grid, table, [9], 4, new_tokens=[1 + odd]),
        "cache": lambda: layer_step(grid, cache=new_cache(quant="fp8" if odd else None)),
        ": k": lambda: top_k(k=2 + 40 * odd),
        ": lengths": lambda: top_k(length=6 + odd),
        "scores": lambda: top_k(dtype=torch.bfloat16 if odd else torch.float32),
        ": q_latent": lambda: decode(seed=odd + 0),
        "round_probabilities": lambda: decode(round_probabilities=odd),
        "positions": lambda: GridBatch.build(
            grid, table, [9], 4, positions=torch.tensor([8 + odd])
        ),
        "decode_tokens": lambda: GridAllocator(grid, 8, 4, decode_tokens=1 + odd),
        ": new_tokens": lambda: GridAllocator(grid, 8, 4).extend({"ab"[odd]: 1}),
        "weights": lambda: layer_step(grid, Random(seed=odd + 0).weights(SHAPE)),
        "cos_sin": lambda: layer_step(grid, cos_sin=COS_SIN.flip(0) if odd else COS_SIN),
        "the call": lambda: GridAllocator(grid, 8, 4) if odd else Grid(),
    }
    for _ in range(2):  # Calls that agreed, with these shapes, must change nothing.
        for name, call in calls.items():
            with pytest.raises(ValueError, match=f"{name} must be the same on all .* on rank 2"):
                call()
        decode(), decode(tokens=2), top_k(), layer_step(grid)
    return bool(decode().lse.isfinite().all())


def test_ranks_that_disagree_all_learn_about_what_and_can_go_on():
    assert on_ranks(3, disagreements) == [True] * 3


def refusals_of_all():
    grid, whole = Grid(1, 2), Random().weights(SHAPE)
    batch = GridAllocator(Grid(), 8, 4).extend({0: 8})
    plain = latenta.PageAllocator(8, 4).extend({0: 1})
    shared = MLAAttention(grid.share(whole))
    calls = {
        "interleave must be at least 1": lambda: decode(interleave=0),
        "scale must be a number": lambda: decode(scale="1"),
        "group must be a ProcessGroup": lambda: decode(group=0),
        "seq_lens must be int32 or int64": lambda: decode(length=9.0),
        r"seq_lens\[0\] must be in": lambda: decode(length=-1),
        r"cu_seqlens_q must have shape \[B": lambda: decode(cu_seqlens_q=torch.tensor([0])),
        "prefill_ranks . decode_ranks must be the group's size": lambda: Grid(2, 2),
        "weights must be share": lambda: layer_step(grid, whole),
        r"weights must be share \(0, 1\)": lambda: shared(
            torch.ones(1, 16).bfloat16(), COS_SIN, new_cache(), plain
        ),
        "weights must be a whole layer": lambda: grid.share(grid.share(whole)),
        "hidden must have this rank's 8 rows": lambda: layer_step(grid, rows=3),
        r"rows must have shape \[8": lambda: batch.local(torch.ones(4)),
        r"rows must have shape \[4": lambda: batch.restore(torch.ones(8)),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    pages = GridAllocator(grid, 1, 4)
    with pytest.raises(latenta.OutOfPagesError):  # Although the second rank would have room
        pages.extend({0: 9})
    return bool(layer_step(grid).isfinite().all() and decode().lse.isfinite().all())


def test_input_that_all_ranks_refuse_leaves_them_in_step():
    assert on_ranks(2, refusals_of_all) == [True] * 2


def test_decode_needs_a_process_group():
    with pytest.raises(ValueError, match="group must exist"):
        decode()


def one_rank_refuses():
    odd, grid = dist.get_rank() == 1, Grid()
    batch = GridAllocator(grid, 8, 4).extend({0: 8})
    calls = {
        "block_table[0, 0] must be a page": lambda: decode(page=99 * odd),
        "must be a page": lambda: decode(page=99 * odd, split_heads=True),
        "out must have shape": lambda: decode(out=torch.ones(3) if odd else None),
        "k must be an int": lambda: top_k(k=True if odd else 1),
        "interleave must be at least 1": lambda: Grid(interleave=1 - odd),
        "new_tokens[0] must be at least 0": lambda: GridAllocator(grid, 8, 4).extend({0: -odd}),
        "hidden must have this rank's 4 rows": lambda: layer_step(grid, rows=4 - odd),
        "rows must have shape": lambda: batch.restore(torch.ones(4 + odd)),
    }
    for message, call in calls.items():
        refused = refusal(call)
        assert message in refused
        assert ("rank 1 refused its input" in refused) != odd
    return bool(decode().lse.isfinite().all())


def test_if_one_rank_refuses_its_input_all_raise_and_can_go_on():
    assert on_ranks(2, one_rank_refuses) == [True] * 2


def one_rank_fails(how):
    grid = Grid(2, 2)
    layer_step(grid)
    if dist.get_rank() < 3:
        start = time.monotonic()
        return refusal(lambda: [layer_step(grid), layer_step(grid)]), time.monotonic() - start
    if how == "dies":
        GridAllocator(grid, 8, 4).extend({0: 8})
        os._exit(1)
    time.sleep(2 * TIMEOUT)  # With its connections open
    return "awake"


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_the_others_raise_within_the_timeout(how):
    *others, last = on_ranks(4, one_rank_fails, how, timeout=TIMEOUT)
    assert last == (None if how == "dies" else "awake")
    for message, seconds in others:
        assert "another rank did not answer" in message
        assert seconds < 10 * TIMEOUT  # The default would be half an hour.


def test_torchrun_starts_the_example():
    example = Path(__file__).parents[3] / "examples/context_parallel.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run(
        [*command, "--local-addr=127.0.0.1", example, "--prompt=300", "--decode-ranks=1"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("agrees with one rank") == 3
