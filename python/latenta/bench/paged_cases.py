"""Paged grouped-query decode beside PyTorch and vLLM, and decode from an NZ cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import latenta
from latenta.bench import peers
from latenta.bench.attention_cases import LATENT, ROPE, SCALE, attention_work
from latenta.bench.case import Case, Race, copies_of, rotating
from latenta.models.synthetic import Random

PAGE = 128


def grouped(
    batch: int, length: int, rounded: bool, shape: tuple[int, int, int] = (28, 4, 128)
) -> Race:
    random, (heads, key_heads, width) = Random(), shape
    pages, scale = batch * length // PAGE, width**-0.5
    q, both = random.normal(batch, heads, width), random.normal(2, pages, PAGE, key_heads, width)
    table, lengths = random.permutation(pages).view(batch, -1), torch.full((batch,), length)
    copies = [each.unbind() for each in copies_of(both, both.nbytes, Tensor.clone)]

    def ours(each: tuple[Tensor, ...]) -> Tensor:
        inputs = q, each[0], each[1], table, lengths
        return latenta.paged_attention(*inputs, scale=scale, round_probabilities=rounded).out

    def matmuls(rows: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.matmul((rows @ k.mT * scale).float().softmax(-1).to(v.dtype), v)

    def peer(form: Callable[..., Tensor], dtype: torch.dtype, each: tuple[Tensor, ...]) -> Tensor:
        """One sequence at a time, with the heads of a group as rows."""
        outs = []
        for rows, own in zip(q.to(dtype).view(batch, 1, key_heads, -1, width), table, strict=True):
            k, v = (
                x.index_select(0, own).flatten(0, 1).transpose(0, 1)[None].to(dtype) for x in each
            )
            outs.append(form(rows, k, v))
        return torch.cat(outs)

    forms: dict[str, Any] = {"SDPA": scaled_dot_product_attention, "matmuls": matmuls}
    others = {
        f"{name} {label}": rotating(partial(peer, form, dtype), copies)
        for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items()
        for label, form in forms.items()
    }
    shown: tuple[str, ...] = ("bf16 SDPA", "bf16 matmuls")
    if (vllm := peers.paged_decoder(q, both[0], both[1], table, lengths, scale)) is not None:
        others["vLLM"] = rotating(vllm[1], copies_of(vllm[0], both.nbytes, Tensor.clone))
        shown += ("vLLM",)
    work = attention_work(batch * heads * length, width, width, both.nbytes)
    return Race(rotating(ours, copies), others, work, shown=shown)


def from_nz(heads: int, length: int, quant: str | None, rounded: bool) -> Race:
    random, pages = Random(), length // PAGE
    rows, q = (random.normal(*x, LATENT + ROPE).split(LATENT, -1) for x in ((length,), (1, heads)))
    places = random.permutation(pages)[None], torch.tensor([length])
    size = length * (LATENT * (1 if quant else 2) + 2 * ROPE)

    def decode(nz: bool) -> Callable[[], Tensor]:
        def filled(_: object) -> latenta.LatentCache:
            static_scale = 0.03 if quant else None
            cache = latenta.LatentCache.allocate(
                pages, PAGE, quant=quant, static_scale=static_scale, nz=nz
            )
            latenta.write_cache(rows[0], rows[1], cache, torch.arange(length))
            return cache

        call = partial(latenta.mla_decode, q[0], q[1], scale=SCALE, round_probabilities=rounded)
        return rotating(
            lambda cache: call(cache, *places).out, copies_of(filled(None), size, filled)
        )

    work = attention_work(heads * length, LATENT + ROPE, LATENT, size)
    return Race(decode(True), {}, work, beside={"a plain cache": decode(False)})


CASES = [
    *(
        Case(
            f"paged_attention B={b} H=28/4 L=4096{' rounded' * rounded}",
            partial(grouped, b, 4096, rounded),
        )
        for b in (1, 8)
        for rounded in (False, True)
    ),
    *(
        Case(f"paged_attention B=8 H={h}/{kv} L=4096", partial(grouped, 8, 4096, False, (h, kv, d)))
        for h, kv, d in ((32, 8, 128), (9, 3, 64))
    ),
    *(
        Case(
            f"mla_decode NZ H={heads} L={length}{f' {quant}' * bool(quant)}{' rounded' * rounded}",
            partial(from_nz, heads, length, quant, rounded),
        )
        for heads, length, quant, rounded in [
            (16, 4096, None, False),
            (16, 4096, None, True),
            (16, 32768, None, True),
            (128, 4096, None, True),
            (16, 4096, "int8", True),
        ]
    ),
]
