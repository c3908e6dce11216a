"""The indexer, top-k and sparse attention in DeepSeek-V3.2's shape, beside dense decode."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import latenta
from latenta import Batch, LatentCache, MLAAttention
from latenta.bench.attention_cases import LATENT, ROPE, SCALE, attention_work, matmuls
from latenta.bench.case import Case, Race, Work, copies_of, rotating
from latenta.models.synthetic import V3, Random

TOP_K, PAGE = 2048, 64
INDEX_HEADS, INDEX_WIDTH = 64, 128
DENSE = "dense decode of as many keys"


def scoring(batch: int, length: int, quant: str | None, device: str) -> Race:
    random = Random(device=device)
    keys, table = random.paged([length] * batch, PAGE, INDEX_WIDTH, 0, quant)
    q, weights = random.normal(batch, INDEX_HEADS, INDEX_WIDTH), random.normal(batch, INDEX_HEADS)
    lengths, copies = (
        table.new_full((batch,), length),
        copies_of(keys, keys.latent.nbytes, deepcopy),
    )

    def peer(dtype: torch.dtype, each: LatentCache) -> Tensor:
        rows = each.latent[table].flatten(1, 2).to(dtype)
        scores = weights.to(dtype)[:, None] @ (q.to(dtype) @ rows.mT).relu_()
        scales = 1 if each.scale is None else each.scale[table].flatten(1)
        return scores[:, 0].float() * scales / math.sqrt(INDEX_HEADS * INDEX_WIDTH)

    def ours(each: LatentCache) -> Tensor:
        return latenta.index_scores(q, weights, each, table, lengths)

    def plain_copies() -> list[LatentCache]:
        rows = (keys.latent.float() * (1 if keys.scale is None else keys.scale)).to(q.dtype)
        return copies_of(
            LatentCache.from_packed(rows, latent_dim=INDEX_WIDTH), rows.nbytes, deepcopy
        )

    flops = 2 * length * q.numel()
    return Race(
        rotating(ours, copies),
        {
            f"{name} matmuls": rotating(partial(peer, dtype), copies)
            for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        },
        Work(flops, keys.latent.nbytes),
        beside={"bfloat16 keys": rotating(ours, plain_copies())} if quant else {},
    )


def top_k(batch: int, length: int, device: str) -> Race:
    """Scores come from the step before, and so from cache. Eight sets keep branches unforeseen."""
    random = Random(torch.float32, device=device)
    lengths, scores = torch.full((batch,), length, device=device), random.normal(batch, length)
    copies = [scores, *(random.normal(batch, length) for _ in range(7))]
    ours = rotating(lambda each: latenta.topk_indices(each, lengths, TOP_K), copies)
    theirs = rotating(lambda each: each.topk(TOP_K, sorted=False).indices, copies)
    # Only their order differs, which a sum does not see.
    return Race(lambda: ours().sum(1), {"torch.topk, unsorted": lambda: theirs().sum(1)}, None)


def attention(batch: int, length: int, device: str) -> Race:
    random = Random(device=device)
    cache, table = random.paged([length] * batch, PAGE)
    places = torch.stack([random.permutation(length)[:TOP_K].sort().values for _ in range(batch)])
    slots = table.gather(1, places.long() // PAGE) * PAGE + places % PAGE
    q = random.normal(batch, V3.heads, LATENT + ROPE)
    q_latent, q_rope = q.split(LATENT, 2)
    packed = torch.cat([cache.latent, cache.rope], 2)
    size = slots.numel() * (LATENT + ROPE) * 2
    # A call reads so little of a long context that each one must take other slots of it.
    buffers = copies_of(packed, packed.nbytes, Tensor.clone)
    turns = [
        (each, (slots + shift) % (batch * length))
        for shift in range(length // TOP_K)
        for each in buffers
    ]
    gathered = copies_of(
        packed.flatten(0, 1)[slots].view(-1, PAGE, LATENT + ROPE), size, Tensor.clone
    )
    pages = (
        torch.arange(len(gathered[0]), device=device).view(batch, -1),
        table.new_full((batch,), TOP_K),
    )

    def ours(turn: tuple[Tensor, Tensor]) -> Tensor:
        return latenta.sparse_mla(
            q_latent, q_rope, LatentCache.from_packed(turn[0]), turn[1], scale=SCALE
        ).out

    def dense(each: Tensor) -> Tensor:
        return latenta.mla_decode(
            q_latent, q_rope, LatentCache.from_packed(each), *pages, scale=SCALE
        ).out

    def peer(dtype: torch.dtype, turn: tuple[Tensor, Tensor]) -> Tensor:
        return matmuls(dtype, q, turn[0].flatten(0, 1)[turn[1]], None)

    return Race(
        rotating(ours, turns),
        {
            "fp32 matmuls": rotating(partial(peer, torch.float32), turns),
            "bf16 matmuls": rotating(partial(peer, torch.bfloat16), turns),
        },
        attention_work(slots.numel() * V3.heads, LATENT + ROPE, LATENT, size),
        shown=("fp32 matmuls",),
        beside={DENSE: rotating(dense, gathered)},
    )


def step(batch: int, length: int, device: str) -> Race:
    """All cached latents are equal, so that sparse and dense attention give the same result."""
    random = Random(device=device)
    weights = random.sparse(random.weights(V3), TOP_K)
    cache, table = random.paged([length] * batch, PAGE)
    cache.latent[:] = random.normal(LATENT)
    keys = random.normal(cache.pages, PAGE, INDEX_WIDTH)
    inputs = (
        random.normal(batch, V3.hidden),
        latenta.rope_table(length, ROPE, device=device),
        cache,
        Batch.build(table, [length] * batch, PAGE),
    )
    sparse, dense = MLAAttention(weights), MLAAttention(replace(weights, top_k=None, indexer=None))
    return Race(
        lambda: sparse(*inputs, keys), {"latenta's dense step": lambda: dense(*inputs)}, None
    )


def cases(device: str, batch: int) -> list[Case]:
    lengths = (8192, 32768, 131072)
    return [
        *(
            Case(f"index_scores B={batch} L={n}", partial(scoring, batch, n, None, device))
            for n in lengths
        ),
        Case(
            f"index_scores B={batch} L=32768 cache=fp8",
            partial(scoring, batch, 32768, "fp8", device),
        ),
        *(Case(f"topk_indices B={batch} L={n}", partial(top_k, batch, n, device)) for n in lengths),
        *(
            Case(f"sparse_mla B={batch} L={n}", partial(attention, batch, n, device))
            for n in lengths
        ),
        Case(f"sparse layer decode B={batch} L=32768", partial(step, batch, 32768, device)),
    ]
