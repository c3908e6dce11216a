"""`mla_layer` and `mla_attend` as calls of other operators, for back ends that have no C++."""

from typing import Any

from latenta._core.library import by_name
from latenta.backends.operands import cache_in
from latenta.layer.batch import Batch
from latenta.layer.heads import HeadWeights, gated, scaled
from latenta.layer.indexer import Indexer, Keys
from latenta.layer.operands import fp8_heads_of, parts_of, sink_of, weights_of
from latenta.layer.options import Options
from latenta.layer.paths import Paths
from latenta.layer.unfused import preprocess_unfused
from latenta.ops.preprocess import mla_preprocess
from latenta.ops.project import project
from latenta.weights.mla import UNFUSED, MLAWeights


def _paths(weights: MLAWeights | HeadWeights, parts: Any, given: dict[str, Any]) -> Paths:
    cache, seq_lens, lengths = cache_in(given, "cache_"), given["seq_lens"], given["lengths"]
    batch = Batch(
        **{x: given[x] for x in ("slots", "seq_lens", "cu_seqlens_q", "block_table", "causal")},
        positions=given.get("positions", given["slots"]),
        query_scale=None,
        page_size=cache.page_size,
        new_tokens=tuple(given["new_tokens"] or ()),
        lengths=tuple(seq_lens.tolist() if seq_lens.is_cpu else lengths or ()),
        decode_only=lengths is None,
        pages_needed=0,
        selections={given["top_k"]: given["selection"]},
    )
    switches = {name: given[name] for name in Options().switches}
    options = Options(given["context_chunk"], fp8_heads=fp8_heads_of(parts), **switches)
    return Paths(weights, cache, batch, options)


def _keys(given: dict[str, Any], rate: int = 1) -> Keys:
    table, slots = (
        given[x] if given[f"key_{x}"] is None else given[f"key_{x}"]
        for x in ("block_table", "slots")
    )
    state_table = given["block_table"] if given.get("state_table") is None else given["state_table"]
    return Keys(cache_in(given, "key_"), table, slots, rate, given.get("key_state"), state_table)


def mla_layer(*args: Any) -> None:
    given = by_name("mla_layer", args)
    parts = parts_of(given["weights"], given["roles"])
    weights, hidden, cos_sin = weights_of(parts, given), given["hidden"], given["cos_sin"]
    paths = _paths(weights, parts, given)
    batch, scale = paths.batch, given["query_scale"]
    angles = cos_sin if weights.rope_dim else None
    absorb = batch.decode_only and paths.options.fp8_heads is None
    if any(getattr(weights, name) for name in UNFUSED):
        (q, q_rope, q_inner), gates = preprocess_unfused(
            hidden, weights, angles, paths.cache, batch
        )
        q, q_rope = (scaled(x, scale, weights.head_scaling) for x in (q, q_rope))
        absorb = False
    else:
        step = cos_sin, batch.positions, paths.cache, batch.slots
        q, q_rope, q_inner = mla_preprocess(
            hidden, weights, *step, absorb=absorb, query_scale=scale
        )
        gates = None
    if weights.gate is not None:
        gates = project(hidden, weights.gate)
    if (own := weights.indexer) is not None:
        pooling = own.pooling and (project(hidden, own.pooling.gates), own.pooling.position_bias)
        indexer = Indexer(own, hidden, angles, batch, _keys(given, own.rate), pooling)
        if paths.sparse_routes:
            index_q, head_weights = indexer.queries(hidden if q_inner is None else q_inner)
            if own.head_scaling is not None:
                index_q = scaled(index_q, scale, own.head_scaling)
            paths.select(indexer.keys, index_q, head_weights)
    values, out = gated(paths.values(q, q_rope, absorb), gates), given["out"]
    if out.dim() == 3:
        out.copy_(values)
    else:
        project(values.flatten(1), weights.out, out=out)


def mla_attend(*args: Any) -> None:
    given = by_name("mla_attend", args)
    parts, heads, out = parts_of(given["weights"], given["roles"]), given["heads"], given["out"]
    rows, latent_dim = parts["kv_up"].weight.shape
    widths = latent_dim, rows // heads - out.shape[2], out.shape[2]
    softmax = {name: given[name] for name in ("scale", "top_k", "window")}
    weights = HeadWeights(parts["kv_up"], heads, *widths, sink=sink_of(parts), **softmax)
    paths = _paths(weights, parts, given)
    if given["index_q"] is not None:
        paths.select(_keys(given), given["index_q"], given["index_weights"])
    out.copy_(paths.values(given["q"], given["q_rope"], given["absorbed"]))
