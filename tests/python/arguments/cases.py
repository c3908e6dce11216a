"""One or more valid calls of each public function, class and method, by its name."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import torch

import latenta
from calls import RESULTS, SHAPE, quantised_call, valid_call
from latenta import HeadNorm, LatentCache, MLAAttention, Segment, context_parallel
from latenta.cache.parts import FORMATS
from latenta.models.synthetic import CompressedShape, Random
from support import offsets


class Case(NamedTuple):
    function: Callable
    arguments: dict
    then: Callable | None = None  # Uses a new object, which may refuse its arguments only there
    free: tuple[str, ...] = ()  # Arguments that may be anything
    state: object = None  # What else a refusal must leave as it was
    only: tuple[str, ...] = ()  # The arguments to change, if another case has changed the others


CASES: dict[str, list[Callable[[], Case]]] = {}


def case(name):
    return lambda build: CASES.setdefault(name, []).append(build) or build


def add(name, build):
    case(name)(build)


def members(instance):
    return {x.name: getattr(instance, x.name) for x in fields(instance) if x.init and x.repr}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def floats():
    return Random(torch.float32)


# Operators

for op in RESULTS:
    add(op, lambda op=op: Case(getattr(latenta, op), valid_call(op)))


def with_more(op, more):
    add(op, lambda: Case(getattr(latenta, op), valid_call(op) | more(), only=(*more(),)))


def masks():
    bounds = {"visible": ints(7, 7, 4), "first_visible": ints(0, 1, 2), "window": 6}
    bounds |= {"bias": torch.zeros(2, 2, 2, 8), "softcap": 5.0, "bias_slopes": torch.ones(2)}
    return bounds | {"sink": torch.zeros(2), "hide": torch.zeros(2, 2, 8, dtype=torch.bool)}


def segments():
    cache, table = floats().paged([7, 5], 4, 16, 4)
    paged = Segment(cache, None, None, table, ints(7, 5), offsets([2, 1]), True, 3)
    return {"segments": [Segment(cache, ints(0, 1, 2)[:, None], ints(1, 1, 0)), paged]}


def in_8_bits(op):
    """The call has int8 queries, keys and values, and a segment of packed ones."""
    call = valid_call(op)
    codes = {
        x: call[x].mul(9).to(torch.int8) for x in ("q", "k", "v", "k_cache", "v_cache") if x in call
    }
    (_, heads, width), (*_, rope), (*_, values) = (call[x].shape for x in ("q", "q_rope", "out"))
    k, k_rope, v = (floats().normal(5, 1, x) for x in (width, rope, values))
    packed = {"cu_seqlens_q": offsets([2, 1]), "cu_seqlens_k": offsets([3, 2])}
    more = {"q_scale": torch.full((3, heads), 0.1), "k_scale": 0.1, "v_scale": torch.ones(1, 2)}
    more["segments"] = [Segment(k=k, v=v, k_rope=k_rope, **packed)]
    return Case(getattr(latenta, op), call | codes | more, only=(*more,))


def norms_and_caches():
    normal, norm = floats().normal, floats().head_norm
    more = {
        "q_norm": norm(16),
        "k_norm": norm(12),
        "sections": None,
        "axes": ints(0, 1, 2).repeat(2),
    }
    caches = {"k_cache": normal(2, 4, 1, 12), "v": normal(3, 1, 6), "v_cache": normal(2, 4, 1, 6)}
    return more | caches | {"slots": ints(5, 0, 1)}


def quantised_heads():
    like = {"rope_dim": 0, "dtype": torch.float32, "quant": "int8"}
    k_cache, v_cache = (latenta.LatentCache.allocate(2, 4, latent_dim=n, **like) for n in (12, 6))
    values = {"v": floats().normal(3, 1, 6), "v_cache": v_cache}
    return {"k_cache": k_cache, "slots": ints(5, 0, 1)} | values


for op in ("mla_decode", "varlen_attention", "paged_attention"):
    with_more(op, masks)
with_more("mla_decode", segments)
with_more(
    "sparse_mla",
    lambda: (
        masks() | {"hide": torch.zeros(3, 1, 8, dtype=torch.bool), "bias": torch.zeros(3, 2, 1, 8)}
    ),
)
for op in ("mla_decode", "varlen_attention", "paged_attention"):
    with_more(op, lambda: {"max_logits": torch.zeros(3, 2)})
for op in ("varlen_attention", "paged_attention"):
    add(op, partial(in_8_bits, op))
with_more("mrope", norms_and_caches)
with_more("mrope", quantised_heads)
with_more("read_cache", lambda: {"out_dtype": torch.float32})
with_more("bmm_transpose_fp8", lambda: {"b_scale": torch.ones(2), "bias": torch.ones(2, 16)})
with_more("index_scores", lambda: {"key_cache": torch.ones(4, 4, 16), "visible": ints(1, 2, 3)})
add("write_cache", lambda: Case(latenta.write_cache, quantised_call("write_cache", "entries")))
add("topk_indices", lambda: Case(latenta.topk_indices, valid_call("topk_indices") | {"out": None}))
for form in ("fp8", "int8"):
    with_more(
        "project",
        lambda x=form: {"projection": floats().weights(SHAPE).quantize(x).kv_down, "out": None},
    )
with_more(
    "project",
    lambda: {
        "projection": latenta.WeightOnlyInt8Projection(torch.ones(5, 24).char(), torch.ones(5))
    },
)


@case("compress")
def _():
    normal, (cache, table) = floats().normal, floats().paged([4, 2], 2, 8, 0)
    arguments = {"values": normal(7, 8), "gates": normal(7, 8), "cos_sin": latenta.rope_table(8, 4)}
    arguments |= {"cache": cache, "block_table": table, "seq_lens": ints(5, 2)}
    arguments |= {"cu_seqlens_q": offsets([5, 2]), "rate": 2, "norm": HeadNorm(normal(8))}
    arguments |= {"position_bias": normal(2, 8), "state": normal(2, 1, 16)}
    arguments |= {"state_table": ints(0, 1)[:, None], "positions": torch.arange(7)}
    return Case(latenta.compress, arguments | {"unturned": normal(7, 8)})


add("prepare_bmm", lambda: Case(latenta.prepare_bmm, {"b": torch.ones(2, 8, 64)}))
with_more(
    "bmm_transpose",
    lambda: {"b": latenta.prepare_bmm(torch.ones(2, 8, 64)), "bias": None, "out": None},
)
add("rope_table", lambda: Case(latenta.rope_table, {"positions": 5, "width": 4}))
add("select_isa", lambda: Case(latenta.select_isa, {"name": latenta.active_isa()}))
add("check_indices", lambda: Case(latenta.check_indices, {}))


# Caches


def write_and_read(cache):
    if not cache.pages or not cache.page_size:
        return None
    rows = [cache.rope.new_ones(1, width) for width in (cache.latent_dim, cache.rope_dim)]
    slots = torch.zeros(1, dtype=torch.int64, device=cache.rope.device)
    latenta.write_cache(*rows, cache, slots)
    return latenta.read_cache(cache, slots)


def cache_case(method, **arguments):
    name = "LatentCache" + f".{method}" * bool(method)
    function = getattr(LatentCache, method) if method else LatentCache
    add(name, lambda: Case(function, dict(arguments), write_and_read))


def zero_bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


SMALL = {"pages": 2, "page_size": 4, "latent_dim": 32, "rope_dim": 16}
cache_case("", latent=torch.ones(2, 4, 8), rope=torch.ones(2, 4, 2))
cache_case(
    "", latent=torch.ones(2, 4, 8).char(), rope=torch.ones(2, 4, 2), scale=torch.ones(2, 4, 2)
)
cache_case("allocate", **SMALL)
cache_case("allocate", **SMALL, quant="fp8", groups=2)
cache_case("allocate", **SMALL, quant="int8", static_scale=0.5, nz=True)
cache_case("from_packed", tensor=torch.ones(2, 4, 10), latent_dim=8)
cache_case(
    "from_packed",
    tensor=zero_bytes(2, 4, 32),
    latent_dim=8,
    format="int8",
    rope_dim=4,
    groups=2,
    dtype=torch.float32,
)
cache_case("from_parts", tensor=zero_bytes(2, 4, 528), parts="528")
cache_case("from_parts", tensor=zero_bytes(2, 4, 528), parts=FORMATS["528"])
cache_case("from_parts", tensor=zero_bytes(2, 4, 68), parts="q8_0", rope_dim=32)
cache_case("from_planar", tensor=zero_bytes(2, 4, 12))
cache_case(
    "from_entries",
    entries=zero_bytes(2, 4, 32),
    layout=latenta.cache.entries.EntryLayout(torch.int8, 8, 2, torch.float32, 4),
)


# The MLA layer

COS_SIN = latenta.rope_table(16, 4)


def sparse_weights():
    random = floats()
    return random.sparse(random.weights(SHAPE, bias=True), top_k=4, heads=2, width=8)


def step_of(layer, batch=None):
    cache, key_cache = layer.allocate_caches(4, 4)
    batch = batch or latenta.PageAllocator(4, 4).extend({"a": 6, "b": 1})
    arguments = {
        "hidden": floats().normal(7, 24).to(cache.dtype),
        "cos_sin": COS_SIN,
        "cache": cache,
    }
    return arguments | {"batch": batch, "key_cache": key_cache}


def run_layer(layer, batch=None):
    return layer(**step_of(layer, batch))


def run_weights(weights):
    return run_layer(MLAAttention(weights))


def run_batch(batch):
    return run_layer(MLAAttention(floats().weights(SHAPE)), batch)


def varied_weights():
    random = floats()
    more = {"gate": random.matrix(2, 24), "sink": random.normal(2), "window": 5}
    more |= {"rope_norm": latenta.RMSNorm(random.normal(4)), "position_scaling": (0.1, 4)}
    more["head_scaling"] = latenta.HeadScaling(random.normal(2), random.normal(2))
    return replace(random.weights(SHAPE), **more)


def pooling_indexer():
    random = floats()
    more = {"pooling": latenta.KeyPooling(random.matrix(8, 24), random.normal(2, 8))}
    more["head_scaling"] = latenta.HeadScaling(random.normal(2), random.normal(2))
    more["input_norm"] = latenta.LayerNorm(random.normal(24), random.normal(24))
    return replace(sparse_weights().indexer, q=random.matrix(16, 24), **more)


def with_indexer(indexer):
    return replace(sparse_weights(), indexer=indexer, top_k=5)


def method_case(name, build, then=None, free=(), **arguments):
    def whole():
        instance = build()
        method = getattr(instance, name.rpartition(".")[2])
        return Case(method, dict(arguments), then, free, instance)

    add(name, whole)


VARIED = "gate", "sink", "window", "rope_norm", "position_scaling", "head_scaling"
add("MLAWeights", lambda: Case(latenta.MLAWeights, members(sparse_weights()), run_weights))
add(
    "MLAWeights",
    lambda: Case(latenta.MLAWeights, members(varied_weights()), run_weights, only=VARIED),
)
method_case("MLAWeights.map", sparse_weights, convert=torch.Tensor.clone)
method_case(
    "MLAWeights.quantize", sparse_weights, form="int8_static", calibration=floats().normal(5, 24)
)
method_case("MLAWeights.query_scale", varied_weights, positions=ints(1, 9))
add(
    "IndexerWeights",
    lambda: Case(
        latenta.IndexerWeights, members(pooling_indexer()), lambda x: run_weights(with_indexer(x))
    ),
)
method_case("IndexerWeights.map", pooling_indexer, convert=torch.Tensor.clone)
TOKENS = {"hidden": floats().normal(3, 24), "cos_sin": COS_SIN, "positions": ints(0, 1, 2)}
method_case("IndexerWeights.keys", pooling_indexer, **TOKENS)
method_case(
    "IndexerWeights.queries",
    lambda: sparse_weights().indexer,
    **TOKENS,
    q_inner=floats().normal(3, 12),
)
add(
    "PreparedWeights",
    lambda: Case(latenta.PreparedWeights, {"original": sparse_weights(), "quant": "int8"}),
)
add("MLAAttention", lambda: Case(MLAAttention, {"weights": floats().weights(SHAPE)}, run_layer))
method_case(
    "MLAAttention.allocate_caches",
    lambda: MLAAttention(with_indexer(pooling_indexer())),
    pages=2,
    page_size=4,
    quant="fp8",
)
for weights in (sparse_weights, lambda: with_indexer(pooling_indexer())):
    add(
        "MLAAttention.forward",
        lambda x=weights: Case((layer := MLAAttention(x())).forward, step_of(layer)),
    )

STEP = {"block_table": ints(0, 1, 2, 3).view(2, 2), "seq_lens": [6, 3], "page_size": 4}
STEP |= {"new_tokens": [6, 1], "positions": torch.arange(7), "query_scale": torch.ones(7)}
add("Batch.build", lambda: Case(latenta.Batch.build, dict(STEP), run_batch))
add(
    "Batch.build",
    lambda: Case(
        latenta.Batch.build,
        STEP | {"seq_lens": ints(6, 3), "slots": torch.arange(7)},
        run_batch,
        only=("seq_lens", "slots"),
    ),
)
add("Batch", lambda: Case(latenta.Batch, members(latenta.Batch.build(**STEP)), run_batch))


def allocator_cases(name, kind, first=dict, **more):
    def extended(allocator):
        allocator.extend({"a": 3})
        return allocator

    def build():
        return extended(kind(**first(), pages=4, page_size=4, **more))

    add(name, lambda: Case(kind, first() | {"pages": 4, "page_size": 4} | more, extended))
    method_case(f"{name}.extend", build, new_tokens={"a": 2, "b": 1})
    method_case(f"{name}.truncate", build, sequence="a", length=2)
    method_case(f"{name}.free", build, sequence="a")
    method_case(f"{name}.length", build, free=("sequence",), sequence="a")
    if hasattr(kind, "pages_for"):
        method_case(f"{name}.pages_for", build, tokens=5)


allocator_cases("PageAllocator", latenta.PageAllocator)


# The compressed layer

allocator_cases("CompressedAllocator", latenta.CompressedAllocator, sequences=2)
COMPRESSED = CompressedShape(24, 12, 2, 8, 4, 2, 6, 4, 2, 8)


def compressed_weights():
    weights = floats().compressed(COMPRESSED, rate=2, top_k=2)
    return replace(weights, candidates=latenta.Candidates(2, 2, True))


def compressed_step(layer=None):
    layer = layer or latenta.CompressedAttention(compressed_weights())
    allocator = latenta.CompressedAllocator(4, 4, sequences=2, step_tokens=16, window=4, draft=1)
    arguments = {"hidden": floats().normal(10, 24), "cos_sin": COS_SIN}
    caches = layer.allocate_caches(allocator)
    return arguments | {"caches": caches, "batch": allocator.extend({"a": 9, "b": 1})}


def run_compressed(layer, **changed):
    return layer(**compressed_step(layer) | changed)


def compressed_layer():
    return latenta.CompressedAttention(compressed_weights())


add(
    "CompressedWeights",
    lambda: Case(
        latenta.CompressedWeights,
        members(compressed_weights()),
        lambda x: run_compressed(latenta.CompressedAttention(x)),
    ),
)
method_case("CompressedWeights.map", compressed_weights, convert=torch.Tensor.clone)
method_case("CompressedWeights.quantize", compressed_weights, form="fp8")
add(
    "CompressedAttention",
    lambda: Case(latenta.CompressedAttention, {"weights": compressed_weights()}, run_compressed),
)
add("CompressedAttention.forward", lambda: Case(compressed_layer().forward, compressed_step()))
method_case(
    "CompressedAttention.allocate_caches",
    compressed_layer,
    allocator=latenta.CompressedAllocator(2, 4, window=4),
    format="fp8",
    key_format="int8",
)
add(
    "compressed_prepare",
    lambda: Case(latenta.compressed_prepare, compressed_step() | {"weights": compressed_weights()}),
)


@case("CompressedBatch")
def _():
    layer, arguments = compressed_layer(), members(compressed_step()["batch"])
    places = ints(*range(9), 0)
    arguments |= {"positions": places, "entry_positions": places, "window_sizes": places * 0 + 3}
    return Case(latenta.CompressedBatch, arguments, lambda x: run_compressed(layer, batch=x))


@case("compressed_attend")
def _():
    arguments = compressed_step() | {"weights": compressed_weights()}
    arguments["queries"] = latenta.compressed_prepare(**arguments)
    del arguments["hidden"]
    return Case(latenta.compressed_attend, arguments)


@case("compressed_project_out")
def _():
    arguments = {"values": floats().normal(3, 2, 8), "weights": compressed_weights()}
    return Case(
        latenta.compressed_project_out, arguments | {"cos_sin": COS_SIN, "positions": ints(0, 1, 5)}
    )


# Several ranks, as a group of one. Ranks that differ are tested in context_parallel/.

Grid, Shard = context_parallel.Grid, partial(context_parallel.Shard, 1, 3, 2)


def grid_batch():
    return context_parallel.GridBatch.build(Grid(), **STEP)


allocator_cases(
    "context_parallel.GridAllocator", context_parallel.GridAllocator, lambda: {"grid": Grid()}
)
add("context_parallel.Grid", lambda: Case(Grid, {"prefill_ranks": 1}))
method_case("context_parallel.Grid.share", Grid, weights=sparse_weights())
add(
    "context_parallel.GridBatch.build",
    lambda: Case(context_parallel.GridBatch.build, {"grid": Grid(), **STEP}, run_batch),
)
method_case("context_parallel.GridBatch.local", grid_batch, rows=torch.ones(7, 2))
method_case("context_parallel.GridBatch.restore", grid_batch, rows=torch.ones(7, 2))
add(
    "MLAAttention.forward",
    lambda: Case((layer := MLAAttention(sparse_weights())).forward, step_of(layer, grid_batch())),
)
add(
    "context_parallel.Shard",
    lambda: Case(context_parallel.Shard, Shard()._asdict(), lambda x: x.count(9)),
)
for method, name in {
    "owner": "position",
    "local": "position",
    "position": "local",
    "count": "length",
}.items():
    method_case(f"context_parallel.Shard.{method}", Shard, **{name: 9})
add(
    "context_parallel.head_and_tail",
    lambda: Case(context_parallel.head_and_tail, {"tokens": 9, "rank": 1, "ranks": 2}),
)
add(
    "context_parallel.decode",
    lambda: Case(
        context_parallel.decode,
        valid_call("mla_decode") | {"group": None, "sink": torch.ones(2), "window": 3},
    ),
)
add(
    "context_parallel.topk_indices",
    lambda: Case(
        context_parallel.topk_indices,
        {"scores": floats().normal(2, 8), "lengths": ints(8, 2), "k": 4, "group": None},
    ),
)
