"""Context parallelism: two one-thread ranks beside one."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import latenta
from latenta import LatentCache, MLAAttention, PageAllocator, context_parallel
from latenta.bench.case import Call, Case, Result, copies_of, rotating
from latenta.bench.measure import AGREEMENT, DisagreementError, timing_of
from latenta.bench.ranks import run_ranks
from latenta.context_parallel import Grid, GridAllocator, Shard
from latenta.models.synthetic import V2_LITE, Random

PAGE = 64
RANKS = 2
ROW = V2_LITE.latent + V2_LITE.rope


@contextmanager
def traffic() -> Iterator[list[int]]:
    """The bytes that each collective of tensors takes from this rank to the others."""
    sent: list[int] = []

    def count(name: str, place: int, copies: Callable[[int], float]) -> Any:
        collective = getattr(dist, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            group = kwargs.get("group") or args[2]
            sent.append(round(args[place].nbytes * copies(group.size())))
            return collective(*args, **kwargs)

        return mock.patch.object(dist, name, counted)

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with ExitStack() as stack:
        stack.enter_context(count(gather, 1, lambda n: n - 1))
        stack.enter_context(count("all_to_all_single", 1, lambda n: (n - 1) / n))
        stack.enter_context(count("all_reduce", 0, lambda n: 2 * (n - 1) / n))
        yield sent


def _race(name: str, shared: Call, alone: Call, rounds: int, calls: int, share: float) -> Result:
    """Rank 0 runs `alone` while the others wait. A turn ends when the last rank has finished."""
    ours, theirs = shared().float(), alone().float()
    if not (difference := float((ours - theirs).abs().max() / theirs.abs().max())) <= AGREEMENT:
        raise DisagreementError(f"{name}: one rank differs from {RANKS} by {difference:.1%}")
    with traffic() as sent:
        shared()

    def turn(call: Callable[[], object]) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = torch.tensor((time.perf_counter() - start) / calls)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds)

    single = alone if dist.get_rank() == 0 else lambda: None
    both, one = zip(*[(turn(shared), turn(single)) for _ in range(rounds)], strict=True)
    figures = {"KiB sent by a rank": sum(sent) / 1024, "% of the cache on a rank": 100 * share}
    return Result(
        name, timing_of(list(both)), peers={"one rank": timing_of(list(one))}, figures=figures
    )


def _decode(name: str, length: int) -> Result:
    random, shard = Random(), Shard(dist.get_rank(), RANKS)
    rows, lengths = random.normal(length, ROW), torch.tensor([length])
    q = (
        random.normal(1, V2_LITE.heads, V2_LITE.latent),
        random.normal(1, V2_LITE.heads, V2_LITE.rope),
    )

    def call(attend: Callable[..., Any], held: Tensor) -> Call:
        table = random.permutation(len(held) // PAGE)[None]
        packed = held.reshape(-1, PAGE, ROW)[table[0].argsort()]
        caches = [
            LatentCache.from_packed(x) for x in copies_of(packed, packed.nbytes, Tensor.clone)
        ]
        return rotating(lambda cache: attend(*q, cache, table, lengths, scale=0.07).out, caches)

    own = rows[shard.position(torch.arange(shard.count(length)))]
    shared = call(partial(context_parallel.decode, group=None), own)
    return _race(name, shared, call(latenta.mla_decode, rows), 15, 10, len(own) / length)


def _prefill(name: str, length: int) -> Result:
    random, pages = Random(), length // PAGE
    layer = MLAAttention(random.weights(V2_LITE))
    hidden, cos_sin = (
        random.normal(length, V2_LITE.hidden),
        latenta.rope_table(length, V2_LITE.rope),
    )
    whole = LatentCache.allocate(pages, PAGE), PageAllocator(pages, PAGE).extend({0: length})
    batch = GridAllocator(Grid(), pages, PAGE).extend({0: length})
    cache = LatentCache.allocate(batch.pages_needed, PAGE)

    def shared() -> Tensor:
        return batch.restore(layer(batch.local(hidden), cos_sin, cache, batch))

    return _race(name, shared, lambda: layer(hidden, cos_sin, *whole), 5, 1, cache.pages / pages)


def _case(name: str, body: Callable[[str, int], Result], length: int) -> Case:
    name = f"{RANKS} ranks {name} L={length}"

    def prepare() -> Result:
        result: Result = run_ranks(partial(body, name, length), RANKS)[0]
        return result

    return Case(name, prepare)


CASES = [
    *(_case("decode", _decode, length) for length in (32768, 131072)),
    _case("layer prefill", _prefill, 8192),
]
