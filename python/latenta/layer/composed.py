"""`mla_layer` and `mla_attend` as calls of other operators, for back ends that have no C++."""

from typing import Any

from torch import Tensor

from latenta.layer.batch import Batch
from latenta.layer.heads import HeadWeights, gated, scaled
from latenta.layer.indexer import Indexer, Keys
from latenta.layer.options import Options
from latenta.layer.paths import Paths
from latenta.layer.unfused import preprocess_unfused
from latenta.ops.preprocess import mla_preprocess
from latenta.ops.project import project
from latenta.weights.fp8_heads import Fp8Heads
from latenta.weights.mla import UNFUSED, MLAWeights

Members = dict[str, Any]


def _paths(
    weights: MLAWeights | HeadWeights,
    layer: Members,
    step: Members,
    lengths: list[int] | None = None,
    new_tokens: list[int] | None = None,
    fp8_heads: Members | None = None,
) -> Paths:
    cache, seq_lens = layer["cache"], step["seq_lens"]
    batch = Batch(
        **{x: step[x] for x in ("slots", "seq_lens", "cu_seqlens_q", "block_table", "causal")},
        positions=step.get("positions", step["slots"]),
        query_scale=None,
        page_size=cache.page_size,
        new_tokens=tuple(new_tokens or ()),
        lengths=tuple(seq_lens.tolist() if seq_lens.is_cpu else lengths or ()),
        decode_only=lengths is None,
        pages_needed=0,
        selections={weights.top_k or 0: step["selection"]},
    )
    options = Options(**layer["options"])
    if fp8_heads is not None:
        pairs = ((fp8_heads[x], fp8_heads[f"{x}_scale"]) for x in ("w_uk", "w_uv"))
        options = options._replace(fp8_heads=Fp8Heads(*pairs))
    return Paths(weights, cache, batch, options)


def _keys(layer: Members, step: Members, rate: int = 1) -> Keys:
    table, slots, state_table = (
        step[default] if step[name] is None else step[name]
        for name, default in (
            ("key_block_table", "block_table"),
            ("key_slots", "slots"),
            ("state_table", "block_table"),
        )
    )
    return Keys(layer["key_cache"], table, slots, rate, layer["key_state"], state_table)


def mla_layer(hidden: Tensor, out: Tensor, layer: Members, step: Members, **rest: Any) -> None:
    weights, cos_sin = layer["weights"], step["cos_sin"]
    paths = _paths(weights, layer, step, **rest)
    batch, scale = paths.batch, step["query_scale"]
    angles = cos_sin if weights.rope_dim else None
    absorb = batch.decode_only and paths.options.fp8_heads is None
    if any(getattr(weights, name) for name in UNFUSED):
        (q, q_rope, q_inner), gates = preprocess_unfused(
            hidden, weights, angles, paths.cache, batch
        )
        q, q_rope = (scaled(x, scale, weights.head_scaling) for x in (q, q_rope))
        absorb = False
    else:
        places = cos_sin, batch.positions, paths.cache, batch.slots
        q, q_rope, q_inner = mla_preprocess(
            hidden, weights, *places, absorb=absorb, query_scale=scale
        )
        gates = None
    if weights.gate is not None:
        gates = project(hidden, weights.gate)
    if (own := weights.indexer) is not None:
        pooling = own.pooling and (project(hidden, own.pooling.gates), own.pooling.position_bias)
        indexer = Indexer(own, hidden, angles, batch, _keys(layer, step, own.rate), pooling)
        if paths.sparse_routes:
            index_q, head_weights = indexer.queries(hidden if q_inner is None else q_inner)
            if own.head_scaling is not None:
                index_q = scaled(index_q, scale, own.head_scaling)
            paths.select(indexer.keys, index_q, head_weights)
    values = gated(paths.values(q, q_rope, absorb), gates)
    if out.dim() == 3:
        out.copy_(values)
    else:
        project(values.flatten(1), weights.out, out=out)


def mla_attend(queries: Members, out: Tensor, layer: Members, step: Members, **rest: Any) -> None:
    softmax = dict(layer["weights"])
    own = softmax.pop("attention")
    (rows, latent_dim), value_dim = own["kv_up"].weight.shape, out.shape[2]
    widths = latent_dim, rows // own["heads"] - value_dim, value_dim
    paths = _paths(HeadWeights(own["kv_up"], own["heads"], *widths, **softmax), layer, step, **rest)
    if "index_q" in queries:
        paths.select(_keys(layer, step), queries["index_q"], queries["index_weights"])
    out.copy_(paths.values(queries["q"], queries["q_rope"], queries["absorbed"]))
