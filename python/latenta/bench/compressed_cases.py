"""DeepSeek-V4-Flash's attention and layers, beside PyTorch and transformers."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import latenta
from latenta import (
    CompressedAllocator,
    CompressedAttention,
    CompressedWeights,
    HeadNorm,
    LatentCache,
)
from latenta.bench.attention_cases import attention_work
from latenta.bench.case import Call, Case, Race, Result, Work, copies_of, rotating
from latenta.bench.layer_cases import STOCK
from latenta.bench.measure import peak_memory
from latenta.models.synthetic import CompressedShape, Random, v4_model
from latenta.reference.compressed import turned
from latenta.reference.rope import normed
from latenta.weights.quantization import dequantize

FLASH, TOP_K = CompressedShape(), 512
KINDS = {
    "sliding": "sliding_attention",
    "sparse": "compressed_sparse_attention",
    "heavy": "heavily_compressed_attention",
}


def from_bytes() -> Race:
    random, keys = Random(), FLASH.window + TOP_K
    q, sink = random.normal(1, FLASH.heads, FLASH.head), random.normal(FLASH.heads).float()
    pages, slots = random.permutation(keys // 64)[None], torch.arange(keys)
    stored, rows = (
        torch.zeros(keys // 64, 64, 584, dtype=torch.uint8),
        random.normal(keys, FLASH.head),
    )
    latenta.write_cache(rows, rows[:, :0], LatentCache.from_parts(stored, "584"), slots)
    plain = latenta.read_cache(LatentCache.from_parts(stored, "584"), slots).latent.view(
        -1, 64, FLASH.head
    )
    window, chosen = slots[None, : FLASH.window], slots[None, :TOP_K]
    options: dict[str, Any] = {"scale": FLASH.head**-0.5, "sink": sink, "round_probabilities": True}

    def ours(caches: list[LatentCache]) -> Tensor:
        entries = [latenta.Segment(caches[1], chosen)]
        return latenta.sparse_mla(q, q[..., :0], caches[0], window, segments=entries, **options).out

    def dense(cache: LatentCache, length: Tensor = slots[-1:] + 1) -> Tensor:
        return latenta.mla_decode(q, q[..., :0], cache, pages, length, **options).out

    pairs = [
        [LatentCache.from_parts(x, "584") for x in each.split([2, 8])]
        for each in copies_of(stored, stored.nbytes, Tensor.clone)
    ]
    plains = [LatentCache.from_packed(x) for x in copies_of(plain, plain.nbytes, Tensor.clone)]
    work = attention_work(keys * FLASH.heads, FLASH.head, FLASH.head, stored.nbytes)
    return Race(
        rotating(ours, pairs),
        {},
        work,
        beside={"dense decode of as many keys": rotating(dense, plains)},
    )


def _work(weights: CompressedWeights, length: int, new: int) -> Work:
    """With no more entries than it may see, a layer has no use for its indexer's queries."""
    ends = torch.arange(length - new, length) + 1
    entries = ends // weights.rate if weights.rate else ends * 0
    scored = entries * (entries > (weights.top_k or length))
    rows = ends.clamp(max=weights.window) + entries.clamp(max=weights.top_k or length)
    idle = () if scored.any() else ("indexer.q", "indexer.head_weights")
    matrices = [x.weight for name, x in weights.matrices().items() if name not in idle]
    products = (
        new * sum(x.numel() for x in matrices) + int(rows.sum()) * 2 * FLASH.heads * FLASH.head
    )
    products += int(scored.sum()) * FLASH.index_heads * FLASH.index_head
    cached = 2 * (int(rows[-1]) * FLASH.head + int(scored[-1]) * FLASH.index_head)
    return Work(2 * products, sum(x.nbytes for x in matrices) + cached)


def decode_step(length: int, device: str = "cpu") -> Race:
    """The last token closes no group, as three in four do not. Its peers leave the state alone."""
    random = Random(device=device)
    allocator = CompressedAllocator(length // 256 + 1, step_tokens=4096, device=device)
    weights = random.compressed(FLASH, 4, TOP_K).quantize("fp8")
    for _ in range(length // 4096):
        allocator.extend({0: 4096})
    batch, hidden = allocator.extend({0: 1}), random.normal(1, FLASH.hidden)
    cos_sin = latenta.rope_table(length + 1, FLASH.rope, device=device)
    caches = CompressedAttention(weights).allocate_caches(allocator)
    window, entries, keys = (
        x.latent.copy_(random.normal(*x.latent.shape)) for x in caches[:3] if x
    )
    work = _work(weights, length + 1, 1)

    def own_copy(_: object) -> tuple[CompressedAttention, Any]:
        return CompressedAttention(weights, round_probabilities=True, prepare=True), deepcopy(
            caches
        )

    layers = copies_of(own_copy(None), int(work.bytes), own_copy)
    places = torch.arange(length + 1 - FLASH.window, length + 1, device=device)
    recent = batch.window_table[0, places // 64 % batch.window_table.shape[1]] * 64 + places % 64
    angles, indexer = cos_sin[-1:], weights.indexer
    assert indexer is not None
    assert batch.entry_table is not None
    table = batch.entry_table[0]

    def in_pytorch(dtype: torch.dtype, w: dict[str, Tensor]) -> Tensor:
        x = hidden.to(dtype)
        inner = normed(linear(x, w["q_down"]), weights.q_norm)
        q = turned(normed(linear(inner, w["q_up"]).view(1, FLASH.heads, -1), HeadNorm()), angles)[0]
        window.view(-1, FLASH.head)[recent[-1:]] = turned(
            normed(linear(x, w["kv"]), weights.kv_norm), angles
        ).to(window)
        for name in (name for name in w if "compressor" in name):
            linear(x, w[name])
        index_q = turned(linear(inner, w["indexer.q"]).view(1, FLASH.index_heads, -1), angles)[0]
        products = (index_q @ keys[table].flatten(0, 1)[: length // 4].to(dtype).T).relu_()
        best = (
            (linear(x, w["indexer.head_weights"]) @ products)[0].topk(TOP_K, sorted=False).indices
        )
        rows = torch.cat([window.flatten(0, 1)[recent], entries[table[best // 64], best % 64]]).to(
            dtype
        )
        logits = torch.cat([(q @ rows.T).float() * weights.scale, weights.sink[:, None]], 1)
        values = turned((logits.softmax(1)[:, :-1].to(dtype) @ rows)[None], angles, inverse=True)
        groups = zip(
            values.view(FLASH.groups, 1, -1), w["out_down"].chunk(FLASH.groups), strict=True
        )
        return linear(torch.cat([linear(*pair) for pair in groups], 1), w["out_up"])

    def peer(dtype: torch.dtype) -> Any:
        plain = {name: dequantize(x, dtype) for name, x in weights.matrices().items()}
        return rotating(
            partial(in_pytorch, dtype),
            copies_of(plain, sum(x.nbytes for x in plain.values()), deepcopy),
        )

    ours = rotating(lambda x: x[0](hidden, cos_sin, x[1], batch), layers)
    peers = {"bf16 matmuls": peer(torch.bfloat16), "fp32 matmuls": peer(torch.float32)}
    return Race(ours, peers, work, lossy=True)  # A rounding may change which entries are chosen


def prefill_step(kind: str, length: int, device: str = "cpu") -> Race:
    from transformers.masking_utils import create_sliding_window_causal_mask

    model = v4_model(FLASH, [KINDS[kind]], torch.bfloat16).model.to(device)
    module, hidden = (
        model.layers[0].self_attn,
        Random(device=device).normal(1, length, FLASH.hidden),
    )
    weights, places = (
        CompressedWeights.from_module(module),
        torch.arange(length, device=device)[None],
    )
    layer, allocator = (
        CompressedAttention(weights, round_probabilities=True, prepare=True),
        CompressedAllocator(length // 256, device=device),
    )
    step = (
        latenta.rope_table_for(model.config, length, layer=0, device=device),
        layer.allocate_caches(allocator),
        allocator.extend({0: length}),
    )

    def stock(dtype: torch.dtype) -> Call:
        own, x = deepcopy(module).to(dtype), hidden.to(dtype)
        angles = {kind: model.rotary_emb(x, places, kind) for kind in ("main", "compress")}
        masks = {
            "sliding_attention": create_sliding_window_causal_mask(model.config, x, None, None),
            "compression": torch.arange(length + 1, device=device)[None],
        }
        return lambda: own(x, angles, places, masks)[0]

    # Without bfloat16 instructions, the stock layer takes minutes in that dtype.
    has_bf16 = device != "cpu" or latenta.active_isa().endswith(("bf16", "amx"))
    peers = {name: stock(x) for name, x in STOCK.items() if has_bf16 or x == torch.float32}
    return Race(lambda: layer(hidden[0], *step), peers, _work(weights, length, length))


def prefill_memory(name: str) -> Result:
    random = Random()
    layer = CompressedAttention(random.compressed(FLASH, 4, TOP_K), round_probabilities=True)

    def extra(length: int) -> float:
        allocator = CompressedAllocator(length // 256 + 1, step_tokens=length)
        inputs = random.normal(length, FLASH.hidden), latenta.rope_table(length, FLASH.rope)
        step = layer.allocate_caches(allocator), allocator.extend({0: length})
        return peak_memory(lambda: layer(*inputs, *step)) / 2**20

    short, long = extra(3200), extra(32000)
    return Result(name, figures={"MiB at 3.2K": short, "MiB at 32K": long, "x": long / short})


def layer_cases(device: str) -> list[Case]:
    decodes = {n: partial(decode_step, n, device) for n in (4096, 131072)}
    prefills = {kind: partial(prefill_step, kind, 2048, device) for kind in KINDS}
    return [
        *(Case(f"V4 sparse decode L={n} weights=fp8", x) for n, x in decodes.items()),
        *(
            Case(f"V4 {kind} prefill L=2048", x, needs_transformers=True)
            for kind, x in prefills.items()
        ),
    ]


CASES = [
    Case("V4 attention cache=584", from_bytes),
    *layer_cases("cpu"),
    Case(name := "V4 prefill memory", partial(prefill_memory, name)),
]
