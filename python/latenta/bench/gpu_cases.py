"""GPU-sized cases, beside cuDNN, cuBLAS and, where installed, FlashMLA and FlashInfer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import latenta
from latenta.backends.choice import chosen
from latenta.bench import (
    compressed_cases,
    headline_cases,
    quantised_cases,
    rope_cases,
    sparse_cases,
)
from latenta.bench.attention_cases import (
    LATENT,
    ROPE,
    SCALE,
    attention_work,
    matmuls,
    merge,
    mixed_lengths,
)
from latenta.bench.case import Case, Race, copies_of, rotating
from latenta.bench.projection_cases import FORMS, bmm, label_of, preprocess
from latenta.models.synthetic import V2_LITE, V3, Random

PAGE = 64
SDPA = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash SDPA": SDPBackend.FLASH_ATTENTION,
    "efficient SDPA": SDPBackend.EFFICIENT_ATTENTION,
}

# From a packed cache [pages, PAGE, C + R] to the output.
Decoder = Callable[[Tensor], Tensor]


def flash_mla_decoder(q: Tensor, table: Tensor, lengths: Tensor) -> Decoder:
    import flash_mla

    plan = flash_mla.get_mla_metadata(lengths, q.shape[1], 1)
    attend = partial(flash_mla.flash_mla_with_kvcache, q[:, None], softmax_scale=SCALE)
    return lambda packed: attend(packed[:, :, None], table, lengths, LATENT, *plan)[0]


def flashinfer_decoder(q: Tensor, table: Tensor, lengths: Tensor) -> Decoder:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    wrapper: Any = BatchMLAPagedAttentionWrapper(q.new_empty(128 << 20, dtype=torch.uint8))
    queries = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    pages = pad((table >= 0).sum(1).cumsum(0), (1, 0)).int()
    shape = (q.shape[1], LATENT, ROPE, PAGE)
    wrapper.plan(queries, pages, table[table >= 0], lengths, *shape, False, SCALE, q.dtype, q.dtype)
    return lambda packed: wrapper.run(*q.split(LATENT, 2), *packed.split(LATENT, 2))


LIBRARIES = {
    "FlashMLA": ("flash_mla", flash_mla_decoder),
    "FlashInfer": ("flashinfer", flashinfer_decoder),
}


def decode(heads: int, lengths: list[int], device: str = "cuda", **options: Any) -> Race:
    random = Random(device=device)
    paged, table = random.paged(lengths, PAGE)
    packed = torch.cat([paged.latent, paged.rope], dim=2)
    buffers = copies_of(packed, packed.nbytes, Tensor.clone)
    q, seq_lens = random.normal(len(lengths), heads, LATENT + ROPE), table.new_tensor(lengths)
    q_latent, q_rope = q.split(LATENT, 2)

    def ours(each: latenta.LatentCache) -> Tensor:
        return latenta.mla_decode(
            q_latent, q_rope, each, table, seq_lens, scale=SCALE, **options
        ).out

    # PyTorch's forms gather the whole batch, padded to its longest sequence.
    pages, places = table.clamp(min=0), torch.arange(table.shape[1] * PAGE, device=device)
    mask = None if min(lengths) == len(places) else (places < seq_lens[:, None])[:, None]

    def by_matmuls(buffer: Tensor) -> Tensor:
        return matmuls(q.dtype, q, buffer[pages].flatten(1, 2), mask)

    def by_sdpa(backend: SDPBackend, buffer: Tensor) -> Tensor:
        keys = buffer[pages].flatten(1, 2)[:, None]
        seen = None if mask is None else mask[:, None]
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q[:, None], keys, keys[..., :LATENT], seen, scale=SCALE
            )

    def by_library(decoder: Callable[[], Decoder], buffer: Tensor) -> Tensor:
        return decoder()(buffer)

    optional: dict[str, Decoder] = {
        name: partial(by_sdpa, SDPA[name]) for name in ("cuDNN", "efficient SDPA")
    }
    for name, (module, planned) in LIBRARIES.items():
        if find_spec(module):  # Planned once, outside the timing
            optional[name] = partial(by_library, cache(partial(planned, q, table, seq_lens)))
    size = sum(lengths) * (LATENT + ROPE) * 2
    return Race(
        rotating(ours, [latenta.LatentCache.from_packed(x) for x in buffers]),
        {"cuBLAS matmuls": rotating(by_matmuls, buffers)},
        attention_work(sum(lengths) * heads, LATENT + ROPE, LATENT, size),
        compilable={
            "compiled matmuls": rotating(torch.compile(by_matmuls, dynamic=False), buffers)
        },
        optional={name: rotating(decoder, buffers) for name, decoder in optional.items()},
    )


def prefill(lengths: list[int], heads: int, device: str = "cuda", **options: Any) -> Race:
    random, key_width, value_width = Random(device=device), 192, 128
    q, k, v = (random.normal(sum(lengths), heads, w) for w in (key_width, key_width, value_width))
    offsets = [0, *accumulate(lengths)]
    cu_seqlens = torch.tensor(offsets, device=device)
    wide = pad(v, (0, key_width - value_width))  # The flash path needs values as wide as keys.

    def peer(backend: SDPBackend) -> Tensor:
        values = wide if backend == SDPBackend.FLASH_ATTENTION else v
        qs, ks, vs = (x.transpose(0, 1)[None] for x in (q, k, values))
        attend = partial(scaled_dot_product_attention, is_causal=True, scale=SCALE)
        with sdpa_kernel(backend):
            outs = [
                attend(qs[:, :, a:b], ks[:, :, a:b], vs[:, :, a:b]) for a, b in pairwise(offsets)
            ]
        outs = [out[0, ..., :value_width].transpose(0, 1) for out in outs]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    pairs = sum(n * (n + 1) // 2 for n in lengths)
    return Race(
        lambda: (
            latenta.varlen_attention(q, k, v, cu_seqlens, cu_seqlens, scale=SCALE, **options).out
        ),
        {},
        attention_work(pairs * heads, key_width, value_width, q.nbytes + k.nbytes + 2 * v.nbytes),
        optional={name: partial(peer, backend) for name, backend in SDPA.items()},
    )


def beside_triton(prepare: Callable[[], Any]) -> Race:
    race: Race = prepare()

    def in_triton() -> Tensor:
        with chosen("triton"):
            return race.latenta()

    return replace(race, optional=race.optional | {"latenta's Triton": in_triton})


_CASES = [
    *headline_cases.cases("cuda", 128),
    *(
        Case(f"mla_decode B={batch} H={heads} L={length}", partial(decode, heads, [length] * batch))
        for heads in (16, 64, 128)
        for batch, length in [
            (1, 4096),
            (1, 32768),
            (8, 32768),
            (32, 8192),
            (128, 1024),
            (128, 8192),
        ]
    ),
    *(
        Case(f"mla_decode B=32 H={heads} mixed", partial(decode, heads, mixed_lengths(1024, 32768)))
        for heads in (16, 64, 128)
    ),
    Case(
        "mla_decode B=32 H=16 L=8192 invariant",
        partial(decode, 16, [8192] * 32, batch_invariant=True),
    ),
    Case(
        "mla_decode B=32 H=128 L=8192 rounded",
        partial(decode, 128, [8192] * 32, round_probabilities=True),
    ),
    *(Case(f"varlen_attention H=128 L={n}", partial(prefill, [n], 128)) for n in (1024, 8192)),
    Case("varlen_attention H=16 L=32768", partial(prefill, [32768], 16)),
    Case("varlen_attention H=16 B=32 mixed", partial(prefill, mixed_lengths(128, 8192), 16)),
    Case(
        "varlen_attention H=128 L=8192 rounded",
        partial(prefill, [8192], 128, round_probabilities=True),
    ),
    *(
        Case(f"merge_states T={tokens} states={states}", partial(merge, tokens, states, "cuda"))
        for tokens in (1, 16384)
        for states in (2, 8)
    ),
    *(
        Case(
            f"mla_preprocess {name} T={tokens}{label_of(form)}",
            partial(preprocess, shape, tokens, "cuda", form),
        )
        for name, shape in (("V3", V3), ("V2-Lite", V2_LITE))
        for form in FORMS
        for tokens in ((1, 128) if form else (1, 32, 128, 4096))
    ),
    *(
        Case(f"bmm_transpose T={tokens} dense={axis}", partial(bmm, tokens, axis == "K", "cuda"))
        for axis in "NK"
        for tokens in (1, 128, 4096)
    ),
    *quantised_cases.cases([(32, 16, 8192), (32, 128, 8192)], (1, 128), "cuda"),
    *sparse_cases.cases("cuda", 32),
    *compressed_cases.layer_cases("cuda"),
    *rope_cases.cases((1, 16384), "cuda"),
]
_IN_TRITON = ("mla_decode", "varlen_attention", "merge_states", "bmm_transpose")
CASES = [
    Case(case.name, partial(beside_triton, case.prepare))
    if case.name.startswith(_IN_TRITON) and find_spec("triton")
    else case
    for case in _CASES
]
