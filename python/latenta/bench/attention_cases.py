"""mla_decode, varlen_attention and merge_states, beside their PyTorch forms."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import latenta
from latenta.bench import peers
from latenta.bench.case import Case, Race, Work, copies_of, rotating
from latenta.models.synthetic import Random

SCALE = 1 / math.sqrt(192)
LATENT, ROPE = 512, 64

# From q [B, rows, C + R], keys [B, S, C + R] and an optional mask [rows, S] to [B, rows, C].
Form = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def mixed_lengths(shortest: int, longest: int) -> list[int]:
    """32 lengths, evenly spaced in their logarithm, in a fixed shuffled order."""
    return [round(shortest * (longest / shortest) ** (i * 13 % 32 / 31)) for i in range(32)]


def attention_work(pairs: int, key_width: int, value_width: int, size: int) -> Work:
    return Work(2 * pairs * (key_width + value_width), size)


def _scores(q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q @ keys.mT).float().mul_(SCALE)
    return scores if mask is None else scores.masked_fill_(~mask, -math.inf)


def matmuls(dtype: torch.dtype, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    keys = keys.to(dtype)
    return _scores(q.to(dtype), keys, mask).softmax(-1).to(dtype) @ keys[..., :LATENT]


def chunks(q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    outs, lses, q = [], [], q.float()
    for start in range(0, keys.shape[1], 1024):
        chunk = keys[:, start : start + 1024].float()
        scores = _scores(q, chunk, None if mask is None else mask[:, start : start + 1024])
        outs.append(scores.softmax(-1) @ chunk[..., :LATENT])
        lses.append(scores.logsumexp(-1))
    return merged(outs, lses)


def sdpa(dtype: torch.dtype, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    keys = keys.to(dtype)[:, None]
    out = scaled_dot_product_attention(q.to(dtype)[:, None], keys, keys, mask, scale=SCALE)
    return out[:, 0, :, :LATENT]


def merged(outs: list[Tensor], lses: list[Tensor]) -> Tensor:
    shares = torch.stack(lses).softmax(0)[..., None]
    total = outs[0] * shares[0]
    for out, share in zip(outs[1:], shares[1:], strict=True):
        total.addcmul_(out, share)
    return total.to(outs[0].dtype)


DECODE_FORMS: dict[str, Form] = {
    "fp32 matmuls": partial(matmuls, torch.float32),
    "fp32 chunks": chunks,
    "fp32 SDPA": partial(sdpa, torch.float32),
    "bf16 SDPA": partial(sdpa, torch.bfloat16),
    "bf16 matmuls": partial(matmuls, torch.bfloat16),
}


def decode(
    heads: int,
    lengths: list[int],
    queries: int = 1,
    page_size: int = 64,
    rounded: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Race:
    random = Random(dtype)
    cache, table = random.paged(lengths, page_size)
    packed = torch.cat([cache.latent, cache.rope], dim=2)
    buffers = copies_of(packed, packed.nbytes, Tensor.clone)
    q = random.normal(len(lengths) * queries, heads, LATENT + ROPE)
    ours = partial(
        latenta.mla_decode,
        q[..., :LATENT],
        q[..., LATENT:],
        block_table=table,
        seq_lens=torch.tensor(lengths),
        cu_seqlens_q=None if queries == 1 else torch.arange(len(lengths) + 1) * queries,
        scale=SCALE,
        round_probabilities=rounded,
    )

    # Peers take one sequence at a time, which keeps its gathered keys in cache.
    rows = q.view(len(lengths), 1, queries * heads, -1)
    pages = [row[: -(-length // page_size)] for row, length in zip(table, lengths, strict=True)]
    masks = [
        torch.ones(queries, n, dtype=torch.bool).tril(n - queries).repeat_interleave(heads, 0)
        if queries > 1
        else None
        for n in lengths
    ]

    def peer(form: Form, buffer: Tensor) -> Tensor:
        outs = [
            form(rows[b], buffer.index_select(0, pages[b]).flatten(0, 1)[None, :n], masks[b])
            for b, n in enumerate(lengths)
        ]
        return torch.cat(outs).to(q.dtype)

    pairs = sum(queries * n - queries * (queries - 1) // 2 for n in lengths)
    compiled = torch.compile(partial(matmuls, torch.float32), dynamic=True)
    caches = [latenta.LatentCache.from_packed(buffer) for buffer in buffers]
    is_usual = queries == 1 and dtype == torch.bfloat16
    others = peers.decoders(q, table, lengths, page_size, LATENT, SCALE) if is_usual else {}
    return Race(
        rotating(lambda each: ours(each).out, caches),
        {name: rotating(partial(peer, form), buffers) for name, form in DECODE_FORMS.items()},
        attention_work(pairs * heads, LATENT + ROPE, LATENT, sum(lengths) * (LATENT + ROPE) * 2),
        dtype,
        optional={name: rotating(call, buffers) for name, call in others.items()},
        compilable={"compiled fp32 matmuls": rotating(partial(peer, compiled), buffers)},
    )


def prefill(lengths: list[int], rounded: bool = False) -> Race:
    random, heads, key_width, value_width = Random(), 16, 192, 128
    q, k, v = (random.normal(sum(lengths), heads, w) for w in (key_width, key_width, value_width))
    offsets = [0, *accumulate(lengths)]
    cu_seqlens = torch.tensor(offsets)

    def peer(
        dtype: torch.dtype, flash: Callable[..., Tensor] = scaled_dot_product_attention
    ) -> Tensor:
        # SDPA takes its flash path only if the values are as wide as the keys.
        qs, ks, vs = (x.to(dtype).transpose(0, 1)[None] for x in (q, k, pad(v, (0, 64))))
        attend = partial(flash, is_causal=True, scale=SCALE)
        outs = [attend(qs[:, :, a:b], ks[:, :, a:b], vs[:, :, a:b]) for a, b in pairwise(offsets)]
        return torch.cat([out[0, ..., :value_width].transpose(0, 1) for out in outs]).to(q.dtype)

    pairs = sum(n * (n + 1) // 2 for n in lengths)
    return Race(
        lambda: (
            latenta.varlen_attention(
                q, k, v, cu_seqlens, cu_seqlens, scale=SCALE, round_probabilities=rounded
            ).out
        ),
        {"fp32 SDPA": partial(peer, torch.float32), "bf16 SDPA": partial(peer, torch.bfloat16)},
        attention_work(pairs * heads, key_width, value_width, q.nbytes + k.nbytes + 2 * v.nbytes),
        optional=peers.prefills(q, k, v, lengths, SCALE)
        | {name: partial(peer, q.dtype, flash) for name, flash in peers.flash_attentions().items()},
    )


def windowed_prefill(length: int, window: int) -> Race:
    """Against SDPA on each block of queries, with only the keys that it can see."""
    q, k, v = Random().normal(3, length, 16, 128)
    offsets, places = torch.tensor([0, length]), torch.arange(length)

    def peer(dtype: torch.dtype) -> Tensor:
        qs, ks, vs = (x.to(dtype).transpose(0, 1)[None] for x in (q, k, v))
        outs = []
        for first in range(0, length, 256):
            rows, keys = slice(first, first + 256), slice(max(first - window, 0), first + 256)
            age = places[rows, None] - places[keys]
            inputs = qs[:, :, rows], ks[:, :, keys], vs[:, :, keys], (age >= 0) & (age < window)
            outs.append(scaled_dot_product_attention(*inputs, scale=SCALE)[0].transpose(0, 1))
        return torch.cat(outs).to(q.dtype)

    ours = partial(latenta.varlen_attention, q, k, v, offsets, offsets, scale=SCALE, window=window)
    pairs = int((places + 1).clamp(max=window).sum())
    return Race(
        lambda: ours().out,
        {"fp32 SDPA": partial(peer, torch.float32), "bf16 SDPA": partial(peer, torch.bfloat16)},
        attention_work(pairs * 16, 128, 128, 4 * q.nbytes),
    )


def merge(tokens: int, states: int, device: str = "cpu") -> Race:
    random, heads = Random(device=device), 32
    outs = [random.normal(tokens, heads, 128) for _ in range(states)]
    lses = [random.normal(tokens, heads).float() for _ in range(states)]
    size = sum(x.nbytes for x in outs)
    # One token's states come straight from the step before, and so from cache.
    copies = copies_of(outs, size, lambda each: [x.clone() for x in each]) if tokens > 1 else [outs]
    compiled = torch.compile(merged, dynamic=False)
    return Race(
        rotating(lambda each: latenta.merge_states(each, lses).out, copies),
        {"eager": rotating(lambda each: merged(each, lses), copies)},
        Work(size, size + outs[0].nbytes, copies=states <= 2),
        dtype=torch.float32,
        compilable={"compiled": rotating(lambda each: compiled(each, lses), copies)},
    )


CASES = [
    *(
        Case(f"mla_decode B={batch} H={heads} L={length}", partial(decode, heads, [length] * batch))
        for batch, heads, length in [
            *((1, 16, 4096 << doublings) for doublings in range(6)),
            (8, 16, 4096),
            (1, 20, 32768),
            (1, 128, 4096),
            (4, 128, 8192),
        ]
    ),
    *(
        Case(f"mla_decode B=1 H={h} L=32768 fp16", partial(decode, h, [32768], dtype=torch.float16))
        for h in (16, 20)
    ),
    Case("mla_decode B=1 H=16 L=4096 queries=2", partial(decode, 16, [4096], queries=2)),
    Case("mla_decode B=32 H=16 mixed", partial(decode, 16, mixed_lengths(64, 8192))),
    Case("mla_decode B=1 H=16 L=4096 queries=4", partial(decode, 16, [4096], queries=4)),
    Case("mla_decode B=1 H=16 L=4096 page=16", partial(decode, 16, [4096], page_size=16)),
    Case("mla_decode B=1 H=16 L=4096 page=1", partial(decode, 16, [4096], page_size=1)),
    *(
        Case(f"mla_decode B={b} H={h} L={n} rounded", partial(decode, h, [n] * b, rounded=True))
        for b, h, n in [
            (1, 16, 4096),
            (1, 16, 32768),
            (8, 16, 4096),
            (1, 128, 4096),
            (4, 128, 8192),
        ]
    ),
    *(Case(f"varlen_attention L={n}", partial(prefill, [n])) for n in (512, 2048, 8192)),
    Case("varlen_attention B=32 mixed", partial(prefill, mixed_lengths(32, 2048))),
    Case("varlen_attention L=8192 window=512", partial(windowed_prefill, 8192, 512)),
    Case("varlen_attention L=2048 rounded", partial(prefill, [2048], rounded=True)),
    *(
        Case(f"merge_states T={tokens} states={states}", partial(merge, tokens, states))
        for tokens in (1, 4096)
        for states in (2, 8)
    ),
]
