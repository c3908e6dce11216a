"""Each operator against its reference: the error as a share of what is allowed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import latenta
from latenta import reference
from latenta._core.types import AttentionState, Projected
from latenta.cache.entries import QUANTS
from latenta.layer import stages
from latenta.layer.options import Options
from latenta.models.synthetic import CompressedShape, LayerShape, Random
from latenta.ops.mlp import gated_mlp, plain_layers
from latenta.reference.accuracy import lse_errors, row_errors
from latenta.weights.quantization import to_fp8, to_int8, to_static_int8


def _state_error(got: AttentionState, exact: AttentionState) -> float:
    return float(max(row_errors(got.out, exact.out).max(), lse_errors(got.lse, exact.lse).max()))


def _cache(random: Random) -> float:
    cache, table = random.paged([40, 9], 16)
    where = (torch.tensor([0, 17, 39, 8]), table, 16)
    offsets = torch.tensor([0, 3, 4])
    rows = random.normal(4, 512), random.normal(4, 64)
    latenta.write_cache(*rows, cache, latenta.slots_of(*where, cu_seqlens=offsets))
    slots = reference.slots_of(*where, cu_seqlens=offsets)
    found = (*reference.read_cache(cache, slots), *latenta.read_cache(cache, slots))
    return max(
        float(row_errors(row, read).max()) for row, read in zip(rows * 2, found, strict=True)
    )


def _preprocess(random: Random) -> float:
    weights = random.weights(LayerShape(hidden=200, query_rank=96, heads=3), bias=True)
    places = torch.arange(9)
    inputs = (
        random.normal(9, 200),
        weights,
        latenta.rope_table(9, 64, device=random.device),
        places,
    )

    def results(function: Callable[..., latenta.Queries], **options: object) -> list[torch.Tensor]:
        cache = latenta.LatentCache.allocate(1, 9, dtype=random.dtype, device=random.device)
        queries = function(*inputs, cache, places, **options)
        return [queries.q, queries.q_rope, cache.latent, cache.rope]

    exact = results(reference.mla_preprocess)

    def error(got: list[torch.Tensor]) -> float:
        return max(float(row_errors(a, b).max()) for a, b in zip(got, exact, strict=True))

    # A fused operator may err twice as much as PyTorch's unfused steps.
    unfused = error(results(reference.mla_preprocess, dtype=random.dtype))
    return error(results(latenta.mla_preprocess)) / max(1, 2 * unfused)


def _decode(
    random: Random,
    heads: int = 16,
    width: int = 512,
    lengths: tuple[int, ...] = (700, 33),
    quant: Any = None,
) -> float:
    cache, table = random.paged(list(lengths), 16, width, quant=quant)
    queries = random.normal(len(lengths), heads, width + 64).split([width, 64], 2)
    inputs = (*queries, cache, table, torch.tensor(lengths))
    return _state_error(*(each.mla_decode(*inputs, scale=0.1) for each in (latenta, reference)))


def _quantised_cache(random: Random, heads: int = 16) -> float:
    return max(_decode(random, heads, lengths=(300,), quant=quant) for quant in QUANTS)


def _from_bytes(random: Random, heads: int) -> float:
    """This format is bfloat16, whichever dtype is being checked."""
    random = Random(device=random.device)
    rows, slots = random.normal(160, 512), torch.arange(160)
    pages = torch.zeros(10, 16, 584, dtype=torch.uint8)
    cache = latenta.LatentCache.from_parts(pages, "584")
    latenta.write_cache(rows, rows[:, :0], cache, slots)
    q = random.normal(1, heads, 512)
    inputs = q, q[..., :0], cache, slots[None, 5:]
    return _state_error(*(each.sparse_mla(*inputs, scale=0.1) for each in (latenta, reference)))


def _paged_codes(random: Random, heads: int, width: int) -> float:
    k, v = (20 * random.normal(2, 9, 16, 1, width)).to(QUANTS["fp8"])
    inputs = random.normal(1, heads, width), k, v, random.permutation(9)[None], torch.tensor([140])
    options: dict[str, Any] = {"scale": 0.2, "k_scale": 0.05, "v_scale": 0.04}
    states = (each.paged_attention(*inputs, **options) for each in (latenta, reference))
    return _state_error(*states)


def _project(random: Random) -> float:
    x, plain = random.normal(9, 272), latenta.Projection(random.normal(144, 272, std=0.1))
    forms = (plain, to_fp8(plain), to_int8(plain), to_static_int8(plain, x))
    return max(
        float(row_errors(latenta.project(x, each), reference.project(x, each)).max())
        for each in forms
    )


def _bmm_fp8(random: Random) -> float:
    inputs = random.normal(9, 3, 256), random.normal(3, 256, 64).to(QUANTS["fp8"]), 0.1
    return float(
        row_errors(latenta.bmm_transpose_fp8(*inputs), reference.bmm_transpose_fp8(*inputs)).max()
    )


def _index_scores(random: Random) -> float:
    keys, table = random.paged([300], 16, 128, 0)
    inputs = random.normal(1, 32, 128), random.normal(1, 32), keys, table, torch.tensor([300])
    got, exact = (each.index_scores(*inputs)[:, :300] for each in (latenta, reference))
    return float(row_errors(got, exact).max())


def _topk(random: Random) -> float:
    inputs = random.normal(2, 9000), torch.tensor([9000, 40]), 100
    return 2.0 * (latenta.topk_indices(*inputs) != reference.topk_indices(*inputs)).any().item()


def _sparse(random: Random) -> float:
    cache, _ = random.paged([320], 16)
    inputs = (
        *random.normal(2, 16, 576).split(512, 2),
        cache,
        random.permutation(320).view(2, -1) - 9,
    )
    return _state_error(*(each.sparse_mla(*inputs, scale=0.1) for each in (latenta, reference)))


def _varlen(random: Random) -> float:
    offsets = torch.tensor([0, 150, 157])
    q, k, v = random.normal(157, 4, 192), random.normal(157, 2, 192), random.normal(157, 2, 128)
    return _state_error(
        latenta.varlen_attention(q, k, v, offsets, offsets, scale=0.2),
        reference.varlen_attention(q, k, v, offsets, offsets, scale=0.2),
    )


def _prefill(random: Random, depth: int, width: int, queries: int) -> float:
    q, k, v = (random.normal(*x) for x in ((queries, 1, depth), (150, 1, depth), (150, 1, width)))
    inputs = q, k, v, torch.tensor([0, queries]), torch.tensor([0, 150])
    states = (each.varlen_attention(*inputs, scale=0.2) for each in (latenta, reference))
    return _state_error(*states)


def _products(random: Random, tokens: int) -> float:
    """In every form. A GPU takes a large tile only if there are enough to keep it busy."""
    device = torch.device(random.device)
    busy = (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 4
    )
    columns = 128 * busy if tokens > 16 else 32
    x, plain = random.normal(tokens, 144), latenta.Projection(random.normal(columns, 144, std=0.1))
    pairs = [
        (latenta.project(x, each), reference.project(x, each))
        for each in (plain, to_fp8(plain), to_int8(plain))
    ]
    a, by_head = x[:, None].expand(-1, 2, -1), plain.weight.expand(2, -1, -1).mT
    for b in (by_head, by_head.contiguous()):
        pairs.append((latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b)))
        inputs = a, b.to(QUANTS["fp8"]), 0.1
        pairs.append((latenta.bmm_transpose_fp8(*inputs), reference.bmm_transpose_fp8(*inputs)))
    return max(float(row_errors(*pair).max()) for pair in pairs)


def _paged(random: Random) -> float:
    k, v = random.normal(2, 9, 16, 2, 128)
    inputs = random.normal(1, 14, 128), k, v, random.permutation(9)[None], torch.tensor([140])
    options: dict[str, Any] = {"scale": 0.2, "hide": random.normal(1, 1, 140) > 1}
    return _state_error(
        *(each.paged_attention(*inputs, **options) for each in (latenta, reference))
    )


def _merge(random: Random) -> float:
    outs = [random.normal(5, 4, 128) for _ in range(3)]
    lses = [random.normal(5, 4).float() for _ in range(3)]
    return _state_error(latenta.merge_states(outs, lses), reference.merge_states(outs, lses))


def _bmm(random: Random) -> float:
    a, b = random.normal(7, 4, 512), random.normal(4, 512, 128)
    return float(row_errors(latenta.bmm_transpose(a, b), reference.bmm_transpose(a, b)).max())


def _mrope(random: Random) -> float:
    fused, positions = random.normal(9, 6, 128), random.permutation(27).view(3, 9)
    exact, table = fused.double(), latenta.rope_table(27, 128, device=random.device)
    for op, heads in ((latenta.mrope, fused), (reference.mrope, exact)):
        op(
            heads[:, :4],
            heads[:, 4:5],
            positions,
            table,
            sections=(24, 20, 20),
            interleave_sections=True,
        )
    return float(row_errors(fused, exact).max())


def _layer(random: Random) -> float:
    """A prefill, whole and by its attend stage. Each of its five roundings may use the bound."""
    weights = random.weights(LayerShape(hidden=200, query_rank=96, heads=3))
    layer, hidden = latenta.MLAAttention(weights), random.normal(9, 200)
    batch = latenta.PageAllocator(1, 9, device=random.device).extend({0: 9})
    (cache, _), table = layer.allocate_caches(1, 9), latenta.rope_table(9, 64, device=random.device)
    out = layer(hidden, table, cache, batch)

    inputs = hidden, weights, table, batch.positions, cache, batch.slots
    q, q_rope, _ = reference.mla_preprocess(*inputs)
    pages = cache, batch.block_table, batch.seq_lens
    offsets, scale = batch.cu_seqlens_q, weights.scale
    state = reference.mla_decode(q, q_rope, *pages, scale=scale, cu_seqlens_q=offsets)
    values = reference.bmm_transpose(state.out, weights.w_uv)
    prepared = stages.prepare(weights, hidden, table, cache, batch, None)
    # Angles of zero rotate nothing, so the stage must give these queries back.
    still = torch.cat([torch.ones_like(table[:, :32]), torch.zeros_like(table[:, 32:])], 1)
    queries = stages.rotate_and_cache(weights, Projected(*prepared[:2]), still, cache, batch)
    attended = stages.attend(weights, queries, cache, batch, None, Options())
    pairs = (out, reference.project(values.flatten(1), weights.out)), (attended, values)
    return max(float(row_errors(*pair).max()) for pair in pairs) / 5


def _norm_rope(random: Random) -> float:
    heads, positions = random.normal(9, 5, 128), random.permutation(36).view(4, 9)
    exact, table = heads.double(), latenta.rope_table(36, 64, device=random.device)
    axes, norm = random.permutation(32) % 4, random.head_norm(128)
    for op, each in ((latenta.mrope, heads), (reference.mrope, exact)):
        op(each[:, :4], each[:, 4:], positions, table, axes=axes, q_norm=norm, k_norm=norm)
    return float(row_errors(heads, exact).max())


def _compress(random: Random) -> float:
    """In two steps, so that the second reads the state."""
    values, gates, bias = random.normal(21, 256), random.normal(21, 256), random.normal(4, 256)
    table, (cache, pages) = (
        latenta.rope_table(21, 64, device=random.device),
        random.paged([5], 2, 128, 0),
    )
    options: dict[str, Any] = {
        "rate": 4,
        "norm": random.head_norm(128),
        "overlap": True,
        "position_bias": bias,
    }
    carried: dict[str, Any] = {
        "state": random.normal(1, 7, 512),
        "state_table": torch.zeros(1, 1, dtype=torch.int64),
    }
    for first, end in ((0, 10), (10, 21)):
        step: list[Any] = [cache, pages, torch.tensor([end]), torch.tensor([0, end - first])]
        latenta.compress(values[first:end], gates[first:end], table, *step, **options | carried)
    exact = reference.compress(values, gates, table, **options)
    return float(row_errors(cache.latent[pages[0]].flatten(0, 1)[:5], exact).max())


def _compressed_layer(random: Random) -> float:
    """Each stage on the results of the last, then all. Each rounding may use the bound."""
    weights = random.compressed(CompressedShape(96, 64, 4, 128, 32, 2, 64, 8, 4, 64), 4, 3)
    layer, hidden = latenta.CompressedAttention(weights), random.normal(40, 96)
    allocator = latenta.CompressedAllocator(1, 64, window=8, step_tokens=40, device=random.device)
    table, places = latenta.rope_table(40, 32, device=random.device), torch.arange(40)
    caches = layer.allocate_caches(allocator)
    step = weights, table, caches, allocator.extend({0: 40})
    queries = latenta.compressed_prepare(hidden, *step)
    values = latenta.compressed_attend(queries, *step)
    out = latenta.compressed_project_out(values, weights, table, places)
    exact, keys = reference.compressed_prepare(hidden, weights, table)
    stored = [
        x.latent.flatten(0, 1)[:n] for x, n in zip(caches[:3], (40, 10, 10), strict=True) if x
    ]
    pairs = (
        (queries.q, exact.q),
        (stored[0], keys.rows),
        (values, reference.compressed_attend(queries, type(keys)(40, *stored), weights)[0]),
        (out, reference.compressed_project_out(values, weights, table, places)),
        (layer(hidden, *step[1:]), out),
    )
    return max(float(row_errors(*pair).max()) for pair in pairs) / 3


def _plain_layer(random: Random) -> float:
    """One token attends only to itself, so its heads' results are its values."""
    hidden, norm = random.normal(1, 64), random.head_norm(64)
    square = [latenta.Projection(random.normal(64, 64, std=0.125)) for _ in range(7)]
    mlp = {"gate": square[4], "up": square[5], "down": square[6], "gating": {}}

    def normed(x: Tensor) -> Tensor:
        assert norm.weight is not None
        return rms_norm(x.double(), [64], norm.weight.double() + norm.offset, norm.eps)

    def of_mlp(x: Tensor) -> Tensor:
        gate, up = (reference.project(x, each) for each in square[4:6])
        return reference.project(silu(gate) * up, square[6])

    layer = dict(zip("qkvo", square, strict=False)) | {"attention_norm": norm, "mlp_norm": norm}
    k_cache, v_cache = random.normal(2, 1, 1, 2, 32)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "scale": 1.0, "mlp": mlp}
    out, places = torch.empty_like(hidden[None]), torch.arange(2)
    plain_layers(
        (out, k_cache, v_cache),
        hidden=hidden[None],
        layers=[layer | caches],
        cos=torch.ones(1, 1, 32),
        sin=torch.zeros(1, 1, 32),
        slots=places[:1],
        block_table=places[None, :1],
        seq_lens=places[1:],
        cu_seqlens_q=places,
        out=out,
    )
    middle = hidden + reference.project(reference.project(normed(hidden), square[2]), square[3])
    pairs = (out[0], middle + of_mlp(normed(middle))), (gated_mlp(hidden, mlp, 64), of_mlp(hidden))
    return max(float(row_errors(*pair).max()) for pair in pairs) / 3


_COMPRESSED = "layer", "prepare", "attend", "project_out"

CHECKS: dict[str, Callable[[Random], float]] = {
    "write_cache, read_cache, slots_of": _cache,
    "mla_preprocess": _preprocess,
    "mla_decode": _decode,
    "mla_decode from 8 bits": _quantised_cache,
    "varlen_attention": _varlen,
    "paged_attention": _paged,
    "merge_states": _merge,
    "bmm_transpose": _bmm,
    "bmm_transpose_fp8": _bmm_fp8,
    "project, in each form": _project,
    "mrope": _mrope,
    "mrope, with norms": _norm_rope,
    "index_scores": _index_scores,
    "topk_indices": _topk,
    "sparse_mla": _sparse,
    "mla_layer, mla_prepare, mla_rotate_and_cache, mla_attend": _layer,
    "compress": _compress,
    ", ".join(f"compressed_{x}" for x in _COMPRESSED): _compressed_layer,
}

CPU_CHECKS: dict[str, Callable[[Random], float]] = {"gated_mlp, plain_layers": _plain_layer}

_OTHER_WIDTHS = (64, 64), (192, 128), (256, 256)

# With "mla_decode from 8 bits", these shapes take every tile of a GPU, in CUDA and in Triton.
TILE_CHECKS: dict[str, Callable[[Random], float]] = {
    **{
        f"mla_decode, {heads} heads of {width}": partial(
            _decode, heads=heads, width=width, lengths=(150,)
        )
        for heads, width in ((32, 256), (16, 512), (32, 512), (64, 512), (128, 512))
    },
    **{f"mla_decode from 8 bits, {n} heads": partial(_quantised_cache, heads=n) for n in (32, 64)},
    **{f"sparse_mla from parts, {n} heads": partial(_from_bytes, heads=n) for n in (16, 32, 64)},
    **{
        f"paged_attention from 8 bits, {heads} heads of {width}": partial(
            _paged_codes, heads=heads, width=width
        )
        for heads, width in ((8, 128), (32, 128), (8, 256))
    },
    **{
        f"varlen_attention, {queries} queries of {depth}": partial(
            _prefill, depth=depth, width=width, queries=queries
        )
        for queries, depth, width in (
            *((queries, 128, 128) for queries in (16, 32, 64, 128)),
            *((queries, *widths) for queries in (16, 128) for widths in _OTHER_WIDTHS),
        )
    },
    **{f"products of {n} tokens": partial(_products, tokens=n) for n in (16, 32, 128)},
}
