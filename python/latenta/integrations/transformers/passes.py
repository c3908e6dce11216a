"""Runs one layer over the passes of a plan, from its weights or from its modules' results."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from latenta._core.types import LayerQueries, Projected
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers import long_prefill
from latenta.integrations.transformers.expanded import Expanded
from latenta.integrations.transformers.parts import KV_UP, OUT
from latenta.integrations.transformers.rows import Rows
from latenta.integrations.transformers.step import Plan
from latenta.layer import stages
from latenta.layer.batch import Batch
from latenta.layer.indexer import Keys
from latenta.layer.options import Options
from latenta.models.checkpoint_forms import Stored, projection_of
from latenta.models.checkpoints import assemble, pooling_names_of
from latenta.models.families import Traits
from latenta.weights.heads import HeadWeights, IndexerSettings
from latenta.weights.indexer import KeyPooling
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import Projection

_OP = "latenta"


class Layer(NamedTuple):
    tensors: Mapping[str, Tensor]  # Those of `Parts`, and perhaps what `parts.projected` gives
    traits: Traits
    value_dim: int
    options: Options
    expand: Callable[[Tensor], Tensor] | None = None  # Calls a `kv_b_proj` that cannot be read
    weights: MLAWeights | None = None  # What `assembled` gives, if it is known already


def run_passes(layer: Layer, hidden: Tensor, cos_sin: Tensor, rows: Rows, plan: Plan) -> Tensor:
    """Returns the output for `hidden` [T, D]; without the weight of `o_proj`, the values."""
    keys = [_keys(rows, *places) for places in plan.key_places]
    angles = cos_sin if rows.cache.rope_dim and layer.traits.pairing != "none" else None
    if "q" in layer.tensors:
        values = _from_results(layer, rows.cache, plan, angles, keys)
    else:
        weights = layer.weights or assembled(layer.tensors, (layer.traits, layer.value_dim))
        is_whole = len(keys) == 1 and len(plan.passes[0].positions) == len(hidden)
        values = []
        for batch, own in zip(plan.passes, keys, strict=True):
            step = _own(hidden, batch), angles, rows.cache, batch, own
            if long_prefill.is_long_and_plain(weights, rows.cache, batch, layer.options):
                queries = stages.prepare(weights, *step)
                values.append(long_prefill.attend(weights, queries, rows.cache, batch))
            elif is_whole and f"{OUT}.weight" in layer.tensors:
                return stages.run_layer(weights, *step, layer.options)
            else:
                values.append(stages.run_layer(weights, *step, layer.options, project_out=False))
    if len(values) == 1 and len(values[0]) == len(hidden):
        joined = values[0]
    else:  # Tokens that are in no pass only fill a step up to a fixed size.
        joined = hidden.new_zeros(len(hidden), layer.traits.heads, layer.value_dim)
        for batch, some in zip(plan.passes, values, strict=True):
            joined[batch.positions] = some
    if f"{OUT}.weight" not in layer.tensors:
        return joined.flatten(1)
    if layer.weights is not None:
        return stages.project_out(layer.weights.out, joined)
    return stages.project_out(projection_of(Stored(_OP, dict(layer.tensors), OUT), False), joined)


def _keys(rows: Rows, table: Tensor, slots: Tensor) -> Keys | None:
    if (pooled := rows.pooled) is not None:
        state = pooled.state_pages(), pooled.state_table()[table[:, 0]]
        return Keys(pooled.cache(), table, slots, *state)
    return None if rows.key_cache is None else Keys(rows.key_cache, table, slots)


def _own(tokens: Tensor, batch: Batch) -> Tensor:
    return tokens if len(batch.positions) == len(tokens) else tokens[batch.positions]


def assembled(tensors: Mapping[str, Tensor], settings: tuple[Traits, int]) -> MLAWeights:
    """An `o_proj` that must be called is left out, as a projection to nothing."""
    traits, value_dim = settings
    if f"{OUT}.weight" not in tensors:
        plain = [x for x in tensors.values() if x.dim() == 2 and x.itemsize > 1]
        norms = [x for name, x in tensors.items() if name.endswith(("norm.weight", "ing.scale"))]
        no_output = (plain or norms)[0].new_empty(0, traits.heads * value_dim)
        tensors = {f"{OUT}.weight": no_output, **tensors}
    return assemble(_OP, tensors, traits)


def _head_weights(layer: Layer) -> HeadWeights:
    tensors, traits, features = layer.tensors, layer.traits, layer.traits.features
    kv_up: Any = Projection(tensors["q"].new_empty(0, 0))
    if layer.expand is None:
        kv_up = projection_of(Stored(_OP, dict(tensors), KV_UP), True)
    sink, indexer = None if features.sink is None else tensors[features.sink].detach().float(), None
    if traits.indexer_pairing is not None:
        indexer = IndexerSettings(traits.indexer_pairing, features.index_turns_last)
        if names := pooling_names_of(traits):
            gates, bias = (tensors[name].detach() for name in names)
            indexer.pooling = KeyPooling(Projection(gates), bias)
    softmax = traits.scale, traits.top_k, sink, traits.window
    return HeadWeights(
        kv_up, traits.heads, layer.value_dim, *softmax, traits.pairing, None, indexer
    )


def _from_results(
    layer: Layer, cache: LatentCache, plan: Plan, angles: Tensor | None, keys: list[Keys | None]
) -> list[Tensor]:
    """Runs the stages that follow the projections, which the layer's own modules have made."""
    weights = _head_weights(layer)

    def prepared(batch: Batch, own: Keys | None) -> LayerQueries:
        names = *Projected._fields, "index_weights", "gates"
        rows = {name: _own(layer.tensors[name], batch) for name in names if name in layer.tensors}
        done: dict[str, Any] = {name: rows.pop(name, None) for name in ("index_weights", "gates")}
        if layer.traits.features.head_scaling is not None:  # Its module has finished the queries.
            done |= {name: rows.pop(name) for name in ("q", "q_rope")}
        queries = stages.rotate_and_cache(weights, Projected(**rows), angles, cache, batch, own)
        return queries._replace(**done)

    # Padding sees the real tokens, and `kv_b_proj` sees all, so all passes cache their keys first.
    passes = [(prepared(*each), *each) for each in zip(plan.passes, keys, strict=True)]
    if layer.expand is None:
        return [
            long_prefill.attend(weights, q, cache, batch)
            if long_prefill.is_long_and_plain(weights, cache, batch, layer.options)
            else stages.attend(weights, q, cache, batch, own, layer.options)
            for q, batch, own in passes
        ]
    expanded = Expanded(layer.expand, weights.heads, cache, plan.slots)
    return [expanded.attend(weights, *each, layer.options) for each in passes]
