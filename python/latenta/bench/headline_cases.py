"""The GPU cases for which FlashMLA publishes figures, and one for each other kernel and tile.

They have no peer, so they are quick. Their limits are a copy and a product of cuBLAS.
"""

from collections.abc import Callable
from functools import partial

import torch

import latenta
from latenta.bench.attention_cases import SCALE, attention_work
from latenta.bench.case import Case, Race, copies_of, rotating
from latenta.models.synthetic import Random

PAGE = 64
ROW_BYTES = {"bf16": 1152, "fp8": 656, "584": 584}


def _empty(form: str, pages: int, device: str) -> latenta.LatentCache:
    if form == "584":
        stored = torch.zeros(pages, PAGE, 584, dtype=torch.uint8, device=device)
        return latenta.LatentCache.from_parts(stored, form)
    quant = None if form == "bf16" else form
    return latenta.LatentCache.allocate(pages, PAGE, quant=quant, device=device)


def _caches(form: str, pages: int, device: str) -> list[latenta.LatentCache]:
    first = _empty(form, pages, device)
    caches = copies_of(first, pages * PAGE * ROW_BYTES[form], lambda _: _empty(form, pages, device))
    random, slots = Random(device=device), torch.arange(pages * PAGE, device=device)
    rows, rope = (random.normal(len(slots), width) for width in (first.latent_dim, first.rope_dim))
    for cache in caches:
        latenta.write_cache(rows, rope, cache, slots)
    return caches


def latent(
    form: str, batch: int, heads: int, length: int, queries: int, top_k: int, device: str
) -> Race:
    """With `top_k`, each query sees so many of its sequence's keys."""
    random, pages, tokens = Random(device=device), batch * length // PAGE, batch * queries
    caches = _caches(form, pages, device)
    widths = caches[0].latent_dim, caches[0].rope_dim
    q, q_rope = (random.normal(tokens, heads, width) for width in widths)
    attend: Callable[..., latenta.AttentionState]
    if top_k:
        own = torch.stack([random.permutation(length)[:top_k] for _ in range(tokens)])
        indices = own + torch.arange(tokens, device=device)[:, None] // queries * length
        attend = partial(latenta.sparse_mla, indices=indices.int())
    else:
        attend = partial(
            latenta.mla_decode,
            block_table=random.permutation(pages).view(batch, -1).int(),
            seq_lens=torch.full((batch,), length, device=device),
            cu_seqlens_q=torch.arange(batch + 1, device=device) * queries,
        )
    size = batch * min(length, queries * (top_k or length)) * ROW_BYTES[form]
    return Race(
        rotating(lambda x: attend(q, q_rope, x, scale=SCALE, round_probabilities=True).out, caches),
        {},
        attention_work(tokens * heads * (top_k or length), sum(widths), widths[0], size),
    )


def grouped(storage: torch.dtype, batch: int, length: int, device: str) -> Race:
    random, pages = Random(device=device), batch * length // PAGE
    q, both = random.normal(batch, 32, 128), random.normal(2, pages, PAGE, 8, 128).to(storage)
    scale = 1.0 if storage.itemsize == 1 else None
    attend = partial(
        latenta.paged_attention,
        block_table=random.permutation(pages).view(batch, -1).int(),
        seq_lens=torch.full((batch,), length, device=device),
        scale=SCALE,
        k_scale=scale,
        v_scale=scale,
        round_probabilities=True,
    )
    copies = [x.unbind() for x in copies_of(both, both.nbytes, torch.Tensor.clone)]
    work = attention_work(batch * 32 * length, 128, 128, both.nbytes)
    return Race(rotating(lambda x: attend(q, x[0], x[1]).out, copies), {}, work)


def cases(device: str, batch: int) -> list[Case]:
    shapes = {
        **{
            f"dense {form} B={batch} H={heads} L=4096": (form, batch, heads, 4096, 1, 0)
            for form in ROW_BYTES
            for heads in (16, 32, 64)
        },
        f"dense bf16 B={batch} H=128 L=4096 queries=2": ("bf16", batch, 128, 4096, 2, 0),
        f"sparse fp8 B={batch} H=128 queries=2": ("fp8", batch, 128, 8192, 2, 2048),
        f"sparse 584 B={batch} H=64": ("584", batch, 64, 8192, 1, 640),
        f"sparse prefill T={32 * batch} H=128": ("bf16", 1, 128, 8192, 32 * batch, 2048),
    }
    storages = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
    return [
        *(Case(f"headline {x}", partial(latent, *shape, device)) for x, shape in shapes.items()),
        *(
            Case(f"headline grouped {x} B={batch} H=32/8", partial(grouped, y, batch, 4096, device))
            for x, y in storages.items()
        ),
    ]
