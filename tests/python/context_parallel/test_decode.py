"""Functions whose names do not start with `test` run on every rank."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import latenta
from gpus import needs_hardware
from latenta import AttentionState, LatentCache, context_parallel, reference
from latenta.bench.parallel_cases import traffic
from latenta.context_parallel import Shard
from latenta.context_parallel.agreement import HEADER_BYTES
from latenta.models.synthetic import Random
from ranks import on_ranks
from support import (
    INF,
    NAN,
    assert_same_bits,
    assert_state_accurate,
    offsets,
    paged,
    quantised_like,
)

LATENT, ROPE = 64, 8


def own_shard(interleave=1):
    return Shard(dist.get_rank(), dist.get_world_size(), interleave)


def spread(sequences, shard, page_size=4):
    """This rank's cache and block table, and the whole lengths."""
    held = [x[shard.owner(torch.arange(len(x))) == shard.rank] for x in sequences]
    cache, table, _ = paged(held, page_size, LATENT, Random(seed=shard.rank))
    return cache, table, torch.tensor([len(x) for x in sequences])


def decodes_as_one_rank_does():
    lengths, ranks = [0, 1, 3, 70, 700, 9], dist.get_world_size()
    options = product(
        [torch.float32, torch.bfloat16],
        [1, 3, 64],
        [None, [2, 1, 3, 0, 5, 11]],
        [True, False],
        [False, True],
    )
    for dtype, interleave, counts, causal, split_heads in options:
        random, shard = Random(dtype), own_shard(interleave)
        sequences = [random.normal(n, LATENT + ROPE) for n in lengths]
        tokens = len(lengths) if counts is None else sum(counts)
        q = [random.normal(tokens, 2 * ranks, width) for width in (LATENT, ROPE)]
        given = {"scale": 0.4, "causal": causal, "cu_seqlens_q": counts and offsets(counts)}
        exact = reference.mla_decode(*q, *paged(sequences, 4, LATENT), **given)
        heads = slice(2 * shard.rank, 2 * shard.rank + 2) if split_heads else slice(None)
        with traffic() as sent:
            state = context_parallel.decode(
                *(x[:, heads] for x in q),
                *spread(sequences, shard),
                group=dist.group.WORLD,
                interleave=interleave,
                split_heads=split_heads,
                **given,
            )
        assert state.out.dtype == dtype
        assert_state_accurate(state, AttentionState(*(x[:, heads] for x in exact)))
        assert sent[::2] == [(shard.ranks - 1) * HEADER_BYTES] * (1 + split_heads)
        sent = sent[1::2]
        assert len(sent) == 1 + split_heads
    return True


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_interleave_queries_and_split_of_heads(ranks):
    assert on_ranks(ranks, decodes_as_one_rank_does) == [True] * ranks


def decodes_with_a_sink_and_a_window():
    random, shard = Random(torch.float32), own_shard(3)
    sequences = [random.normal(n, LATENT + ROPE) for n in (0, 2, 70, 9)]
    steps = [(None, True), ([0, 2, 5, 1], True), ([1, 2, 5, 1], False)]
    for (counts, causal), window, split_heads in product(steps, [1, 8, 2**40], [False, True]):
        q = [random.normal(sum(counts or [4]), 4, width) for width in (LATENT, ROPE)]
        given = {"scale": 0.4, "causal": causal, "cu_seqlens_q": counts and offsets(counts)}
        sink, given["window"] = random.normal(4, mean=4), window
        exact = reference.mla_decode(*q, *paged(sequences, 4, LATENT), sink=sink, **given)
        heads = slice(2 * shard.rank, 2 * shard.rank + 2) if split_heads else slice(None)
        given |= {"group": None, "interleave": 3, "split_heads": split_heads, "sink": sink[heads]}
        state = context_parallel.decode(
            *(x[:, heads] for x in q), *spread(sequences, shard), **given
        )
        assert_state_accurate(state, AttentionState(*(x[:, heads] for x in exact)))
    given["window"] = 5 + shard.rank
    with pytest.raises(ValueError, match="window must be the same on all ranks"):
        context_parallel.decode(*(x[:, heads] for x in q), *spread(sequences, shard), **given)
    return True


def test_a_sink_counts_once_and_a_window_follows_global_positions():
    assert on_ranks(2, decodes_with_a_sink_and_a_window) == [True] * 2


def ramp():
    keys = torch.arange(7.0)[:, None].expand(7, LATENT + ROPE)
    q = torch.zeros(3, 2, LATENT), torch.zeros(3, 2, ROPE)
    options = {"scale": 1.0, "group": None, "interleave": 2, "cu_seqlens_q": offsets([3])}
    out = context_parallel.decode(*q, *spread([keys], own_shard(2)), **options).out
    return [round(float(x), 5) for x in out.mean((1, 2))]


@pytest.mark.parametrize("ranks", [1, 2])
def test_causality_follows_global_positions(ranks):
    assert on_ranks(ranks, ramp) == [[2, 2.5, 3]] * ranks


def quantised_step(length):
    random, shard = Random(), own_shard()
    rows = random.normal(length, LATENT + ROPE)
    q = random.normal(1, 4, LATENT), random.normal(1, 4, ROPE)
    whole, own = paged([rows], 4, LATENT), spread([rows], shard)
    whole, own = ((quantised_like(x[0], "fp8", 2, "entries", random), *x[1:]) for x in (whole, own))
    given = AttentionState(torch.empty(1, 4, LATENT), torch.empty(1, 4))
    with traffic() as sent:
        state = context_parallel.decode(*q, *own, scale=0.2, group=None, **given._asdict())
    assert state.out is given.out
    assert state.lse is given.lse
    assert_state_accurate(state, reference.mla_decode(*q, *whole, scale=0.2))
    return sum(sent), state.out.tolist()


def short_and_long_steps():
    return quantised_step(10), quantised_step(5000)


def test_ranks_get_the_same_bits_and_send_bytes_that_do_not_depend_on_the_length():
    first, *others = on_ranks(3, short_and_long_steps)
    assert others == [first] * 2
    assert first[0][0] == first[1][0] == 2 * (HEADER_BYTES + 4 * (LATENT + 1) * 4 + 16)


def chooses_as_one_rank_does():
    random, lengths = Random(torch.float32), torch.tensor([0, 1, 7, 40, 300, 300, 300])
    scores = random.normal(7, 300)
    scores[4], scores[5] = 1, scores[5].round()  # Ties
    scores[6, ::50], scores[6, 3::4] = NAN, -INF
    for interleave, k in product([1, 5, 512], [0, 1, 32, 400]):
        shard = own_shard(interleave)
        own = scores[:, shard.owner(torch.arange(300)) == shard.rank]
        got = context_parallel.topk_indices(own, lengths, k, group=None, interleave=interleave)
        assert_same_bits([got], [latenta.topk_indices(scores, lengths, k)])
    return True


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_ranks_agree_on_the_exact_top_k(ranks):
    assert on_ranks(ranks, chooses_as_one_rank_does) == [True] * ranks


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert (
            not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            & set(function.tags)
            or function is torch.ops.aten.index.Tensor
        )
        return function(*args, **(kwargs or {}))


def captured_step(split_heads, capture, device="cpu", group=None):
    """Captures one step, and replays it with other lengths and other queries a sequence."""
    random, shard = Random(), own_shard(2)
    sequences = [random.normal(n, LATENT + ROPE) for n in (90, 33, 8)]
    heads = slice(2 * shard.rank, 2 * shard.rank + 2) if split_heads else slice(None)
    q = [random.normal(5, 2 * shard.ranks, width) for width in (LATENT, ROPE)]
    own_q = [x[:, heads].to(device) for x in q]
    cache, table, lengths = spread(sequences, shard)
    cache = LatentCache(cache.latent.to(device), cache.rope.to(device))
    table, lengths, cu = table.to(device), lengths.to(device), offsets([1, 3, 1]).to(device)
    options = {"scale": 0.3, "group": group, "interleave": 2, "split_heads": split_heads}
    replay = capture(
        lambda: context_parallel.decode(*own_q, cache, table, lengths, cu_seqlens_q=cu, **options)
    )
    for now, counts in (([90, 33, 8], [1, 3, 1]), ([2, 0, 7], [2, 0, 3])):
        lengths.copy_(torch.tensor(now))
        cu.copy_(offsets(counts))
        whole = (*paged(sequences, 4, LATENT)[:2], torch.tensor(now))
        exact = reference.mla_decode(*q, *whole, scale=0.3, cu_seqlens_q=offsets(counts))
        got = AttentionState(*(x.cpu() for x in replay()))
        assert_state_accurate(got, AttentionState(*(x[:, heads] for x in exact)))


def compiled_steps():
    def compiled(step):
        torch.compiler.reset()
        whole = torch.compile(step, fullgraph=True)
        whole()
        return torch.compiler.set_stance("fail_on_recompile")(whole)

    for split_heads in (False, True):
        captured_step(split_heads, compiled, group=dist.group.WORLD if split_heads else None)
    return True


def test_the_step_compiles_whole():
    assert on_ranks(2, compiled_steps, timeout=240) == [True] * 2


def steps_as_in_a_capture():
    context_parallel.exchange.is_capturing = context_parallel.agreement.is_capturing = lambda: True
    context_parallel.exchange._exchange_op = context_parallel.exchange._exchange  # To look inside
    context_parallel.agreement._begin_op = context_parallel.agreement._begin

    def watched(step):
        def replay():
            with NoHostReads():
                return step()

        step()
        return replay

    for split_heads in (False, True):
        captured_step(split_heads, watched)
    random = Random()
    q = random.normal(1, 2, LATENT), random.normal(1, 2, ROPE)
    stored = spread([random.normal(9, LATENT + ROPE)], own_shard())
    scales = 1.0, 1.0 + dist.get_rank()
    states = [context_parallel.decode(*q, *stored, scale=x, group=None) for x in scales]
    return [float(part.isnan().float().mean()) for state in states for part in state]


def test_in_a_capture_nothing_is_read_on_the_host_and_a_disagreement_gives_nan():
    assert on_ranks(2, steps_as_in_a_capture) == [[0, 0, 1, 1]] * 2


def graphed_steps():
    def graphed(step):
        step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            state = step()
        return lambda: (graph.replay(), state)[1]

    torch.cuda.set_device(dist.get_rank())
    group = dist.new_group(backend="nccl")
    for split_heads in (False, True):
        captured_step(split_heads, graphed, "cuda", group)
    return True


@needs_hardware
def test_the_step_replays_from_a_cuda_graph():
    ranks = min(torch.cuda.device_count(), 2)
    assert on_ranks(ranks, graphed_steps) == [True] * ranks
