"""Layers on a grid against the same layers on one rank."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import latenta
from latenta import HeadScaling, KeyPooling, LatentCache, MLAAttention, PageAllocator, RMSNorm
from latenta.bench.parallel_cases import traffic
from latenta.context_parallel import Grid, GridAllocator
from latenta.models.synthetic import LayerShape, Random
from latenta.weights.projections import Projection
from latenta.weights.quantization import to_static_int8
from ranks import on_ranks

SHAPE = LayerShape(hidden=48, query_rank=40, heads=12, latent=64, rope=8, nope=16, value=12)
COS_SIN = latenta.rope_table(1024, SHAPE.rope)
TOP_K, WIDTH = 24, 16

# New tokens of each sequence: prompts, some shorter than the ranks are many; then all kinds mixed.
STEPS = [
    (70, 0, 3, 2, 1, 31),
    (1, 20, 3, 45, 1, 0),
    (1, 1, 0, 1, 1, 1),
    (0, 0, 0, 0, 0, 0),
    (50, 2, 9, 3, 5, 7),
    (2, 0, 1, 4, 0, 1),
]

GRIDS = [(2, 1), (1, 2), (3, 1), (1, 3), (4, 1), (2, 2)]


def caches_for(weights, pages, page_size, dtype, **quant):
    widths = {"latent_dim": weights.latent_dim, "rope_dim": weights.rope_dim}
    cache = LatentCache.allocate(pages, page_size, dtype=dtype, **widths, **quant)
    keys = None
    if weights.indexer and quant:
        keys = torch.zeros(pages, page_size, WIDTH + 4, dtype=torch.uint8)
    elif weights.indexer:
        keys = torch.full((pages, page_size, WIDTH), torch.nan, dtype=dtype)
    cache.rope.fill_(torch.nan)
    return cache, keys


def largest_difference(grid, stack, dtype=torch.float32, *, quant=None, **options):
    random, quant = Random(dtype), quant or {}
    sides = []
    for pages, share in (
        (PageAllocator(80, 4), lambda weights: weights),
        (GridAllocator(grid, 80, 4, decode_tokens=4), grid.share),
    ):
        layers = [MLAAttention(share(each), context_chunk=32, **options) for each in stack]
        caches = [caches_for(x, 80, 4, dtype, **quant) for x in stack]
        for i in (i for i, each in enumerate(stack) if each.shares_latents):
            caches[i] = caches[i - 1][0], caches[i][1]
        sides.append((pages, layers, caches))
    largest = 0.0
    for counts in STEPS:
        hidden, outs = random.normal(sum(counts), stack[0].hidden_dim), []
        for pages, layers, caches in sides:
            batch = pages.extend(dict(enumerate(counts)))
            rows = getattr(batch, "local", lambda x: x)(hidden)
            each = [
                layer(rows, COS_SIN, cache, batch, keys)
                for layer, (cache, keys) in zip(layers, caches, strict=True)
            ]
            outs.append(getattr(batch, "restore", lambda x: x)(torch.cat(each, 1)))
        assert outs[0].shape == outs[1].shape
        assert outs[0].isfinite().all()
        if len(hidden):
            largest = max(float((outs[0] - outs[1]).abs().max().nan_to_num(torch.inf)), largest)
    return largest


def dense_and_sparse_layers(prefill_ranks, decode_ranks):
    latenta.context_parallel.exchange.DIRECT_BYTES = 4096  # Both collectives get their turn.
    random = Random(torch.float32)
    dense = replace(random.weights(SHAPE, bias=True), position_scaling=(0.3, 16))
    indexed = random.sparse(random.weights(SHAPE), TOP_K, heads=16, width=WIDTH)
    stack = [dense, indexed, replace(random.weights(SHAPE), top_k=TOP_K)]
    for interleave, quant in [
        (1, None),
        (5, {"quant": "fp8", "groups": 2}),
        (64, {"quant": "int8", "static_scale": 0.03}),  # Some ranks own nothing of most sequences.
    ]:
        grid = Grid(prefill_ranks, decode_ranks, interleave=interleave)
        assert dist.get_rank() == grid.prefill_rank * decode_ranks + grid.decode_rank
        assert largest_difference(grid, stack, quant=quant) < 2e-5, (interleave, quant)
    bfloat16 = [Random().weights(SHAPE)]
    assert largest_difference(grid, stack, quant={"quant": "int8", "nz": True}) < 2e-5
    assert largest_difference(grid, bfloat16, torch.bfloat16) < 0.04
    return True


@pytest.mark.parametrize("grid", GRIDS, ids=lambda x: f"{x[0]}x{x[1]}")
def test_mixed_batches_over_plain_and_quantised_caches(grid):
    assert all(on_ranks(grid[0] * grid[1], dense_and_sparse_layers, *grid))


def variations():
    """By name, stacks of layers that each have a setting which V3.2's layer lacks."""
    random = Random(torch.float32)
    plain = random.weights(SHAPE)
    sparse = random.sparse(plain, TOP_K, heads=16, width=WIDTH)
    sink, scaled = random.normal(12, mean=2), {"position_scaling": (0.3, 16)}
    scaling, index_scaling = (HeadScaling(*random.normal(2, n, mean=1, std=0.3)) for n in (12, 16))
    indexer = replace(sparse.indexer, head_scaling=index_scaling)
    shared = {"shares_latents": True, "kv_down": Projection(torch.empty(72, 0))}
    return {
        "gate": [replace(plain, gate=random.matrix(rows, 48)) for rows in (12, 144)],
        "gated_queries": [replace(plain, gated_queries=True, q_up=random.matrix(12 * 36, 80))],
        "sink": [replace(x, sink=sink) for x in (plain, sparse)],
        "window": [
            replace(plain, window=1),
            replace(plain, window=7, sink=sink),
            replace(plain, window=40),
        ],
        "rope_norm": [replace(plain, rope_norm=RMSNorm(random.normal(8)))],
        "head_scaling": [replace(sparse, head_scaling=scaling, indexer=indexer, **scaled)],
        "shares_latents": [plain, replace(plain, **shared), replace(sparse, **shared)],
    }


def varied_layers():
    grid, stacks = Grid(2, 2, interleave=3), variations()
    sparse = stacks["sink"][1]
    pooling = KeyPooling(sparse.indexer.k, torch.zeros(5, WIDTH))
    with pytest.raises(latenta.UnsupportedError, match=r"weights\.indexer\.pooling"):
        grid.share(replace(sparse, indexer=replace(sparse.indexer, pooling=pooling)))
    found = {name: largest_difference(grid, stack) for name, stack in stacks.items()}
    return found | {
        "nz": largest_difference(grid, stacks["shares_latents"][:2], quant={"nz": True})
    }


@pytest.fixture(scope="module")
def differences():
    return on_ranks(4, varied_layers)


@pytest.mark.parametrize("name", [*variations(), "nz"])
def test_each_setting_gives_what_it_does_on_one_rank(name, differences):
    assert max(rank[name] for rank in differences) < 2e-5


def quantised_weights():
    random, grid = Random(torch.float32), Grid(1, 2)
    weights = random.weights(LayerShape(160, 136, 32, 64, 8, 24, 40), bias=True)
    static = weights.quantize("int8_static", calibration=random.normal(64, 160))
    out = to_static_int8(weights.out, random.normal(64, 32 * 40, mean=0.3))
    with pytest.raises(ValueError, match=r"weights\.q_up must split into whole fp8 blocks"):
        grid.share(random.weights(SHAPE).quantize("fp8"))
    return [
        largest_difference(grid, [weights.quantize("fp8")]),
        largest_difference(grid, [replace(static, out=weights.out)]),
        largest_difference(grid, [replace(weights.quantize("int8"), out=weights.out)]),
        largest_difference(grid, [replace(weights, out=out)]),
        largest_difference(grid, [weights], fp8_bmm=True),
    ]


def test_decode_ranks_share_weights_in_every_form():
    for *exact, static_out, fp8_bmm in on_ranks(2, quantised_weights):
        assert max(exact) < 2e-5
        assert static_out < 0.01  # An input may round to the next code.
        assert fp8_bmm < 0.3  # One rank takes other paths, some of which round to fp8.


def a_grid_within_a_larger_world():
    group = dist.new_group([1, 2, 3, 4])
    if dist.get_rank() == 0:
        return 0
    return largest_difference(Grid(2, 2, group=group), [Random(torch.float32).weights(SHAPE)])


def test_a_grid_may_leave_processes_out():
    assert max(on_ranks(5, a_grid_within_a_larger_world)) < 2e-5


def prefill_traffic_and_pages():
    random, grid = Random(), Grid()
    layer, pages = MLAAttention(random.weights(SHAPE)), GridAllocator(grid, 100, 4)
    cache, _ = caches_for(layer.weights, 100, 4, torch.bfloat16)
    sent = []
    for counts in ({0: 400}, {0: 200}):
        batch = pages.extend(counts)
        hidden = batch.local(random.normal(counts[0], SHAPE.hidden))
        with traffic() as each:
            layer(hidden, COS_SIN, cache, batch)
        sent.append(each)
    return sent, len(hidden), 100 - pages.free_pages


def test_a_rank_holds_its_part_of_the_cache_and_only_latents_travel():
    row, stamp = 2 * (SHAPE.latent + SHAPE.rope), 16
    header = latenta.context_parallel.agreement.HEADER_BYTES
    sent = [[header, 200 * row + stamp], [header, 100 * row + stamp, 200 * row + stamp]]
    assert on_ranks(2, prefill_traffic_and_pages) == [(sent, 100, 75)] * 2


def compiled_decode_step():
    random, grid = Random(torch.float32), Grid(1, 2)
    weights = random.sparse(random.weights(SHAPE), TOP_K, heads=16, width=WIDTH)
    layer, pages = MLAAttention(grid.share(weights)), GridAllocator(grid, 40, 4)
    cache, keys = caches_for(weights, 40, 4, torch.float32)
    batch = pages.extend({0: 60, 1: 9})
    layer(batch.local(random.normal(69, SHAPE.hidden)), COS_SIN, cache, batch, keys)
    arguments = random.normal(3, SHAPE.hidden), COS_SIN, cache, pages.extend({0: 2, 1: 1}), keys
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    return torch.equal(compiled(*arguments), layer(*arguments))


def test_a_sparse_decode_step_compiles_whole():
    assert on_ranks(2, compiled_decode_step) == [True] * 2
