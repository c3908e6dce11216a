"""Runs one layer over the passes of a plan, from its weights or from its modules' results."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from latenta._core.types import Pairing, Queries
from latenta.cache.paged import LatentCache
from latenta.integrations.transformers.parts import KV_UP, OUT
from latenta.integrations.transformers.rows import Rows
from latenta.integrations.transformers.step import Plan
from latenta.layer.batch import Batch
from latenta.layer.heads import HeadWeights, gated
from latenta.layer.indexer import Indexer, Keys
from latenta.layer.options import Options
from latenta.layer.paths import Paths
from latenta.layer.routing import Path, Route
from latenta.layer.stages import attend, run_layer, selection_for
from latenta.models.checkpoint_forms import Stored, projection_of
from latenta.models.checkpoints import assemble, pooling_names_of
from latenta.models.families import Traits
from latenta.ops.attention import varlen_attention
from latenta.ops.cache import read_cache, slots_of, write_cache
from latenta.ops.indexer import rotated
from latenta.ops.project import project
from latenta.ops.sparse import sparse_mla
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
    """From `hidden` [T, D] to the output; without the weight of `o_proj`, to the values."""
    keys = [_keys(rows, *places) for places in plan.key_places]
    angles = cos_sin if rows.cache.rope_dim and layer.traits.pairing != "none" else None
    if "q" in layer.tensors:
        values = _from_results(layer, rows.cache, plan, angles, keys)
    else:
        weights = layer.weights or assembled(layer.tensors, (layer.traits, layer.value_dim))
        passes = zip(plan.passes, keys, strict=True)
        is_whole = len(keys) == 1 and len(plan.passes[0].positions) == len(hidden)
        at_once = is_whole and f"{OUT}.weight" in layer.tensors
        step = partial(run_layer, weights, project_out=at_once)
        values = [
            step(_own(hidden, batch), angles, rows.cache, batch, layer.options, own)
            for batch, own in passes
        ]
        if at_once:
            return values[0]
    if len(values) == 1 and len(values[0]) == len(hidden):
        joined = values[0].flatten(1)
    else:  # Tokens that are in no pass only fill a step up to a fixed size.
        joined = hidden.new_zeros(len(hidden), layer.traits.heads * layer.value_dim)
        for batch, own in zip(plan.passes, values, strict=True):
            joined[batch.positions] = own.flatten(1)
    if f"{OUT}.weight" not in layer.tensors:
        return joined
    if layer.weights is not None:
        return project(joined, layer.weights.out)
    return project(joined, projection_of(Stored(_OP, dict(layer.tensors), OUT), False))


def _keys(rows: Rows, table: Tensor, slots: Tensor) -> Keys | None:
    if (pooled := rows.pooled) is not None:
        state = pooled.state_pages(), pooled.state_table()[table[:, 0]]
        return Keys(pooled.cache(), table, slots, pooled.rate, *state)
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


class _IndexerResults(NamedTuple):
    """The projections of an `Indexer`, already made. Its positions name their rows."""

    tensors: Mapping[str, Tensor]
    pairing: Pairing
    turns_last: bool

    def keys(self, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor) -> Tensor:
        k = self.tensors["index_k"][positions, None]
        return rotated(k, cos_sin, positions, self.pairing, self.turns_last)[:, 0]

    def queries(
        self, hidden: Tensor, q_inner: Tensor, cos_sin: Tensor | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        weights = self.tensors["index_weights"][positions]
        q = self.tensors["index_q"][positions].unflatten(1, (weights.shape[1], -1))
        return rotated(q, cos_sin, positions, self.pairing, self.turns_last), weights


def _from_results(
    layer: Layer, cache: LatentCache, plan: Plan, angles: Tensor | None, keys: list[Keys | None]
) -> list[Tensor]:
    tensors, traits, features = layer.tensors, layer.traits, layer.traits.features
    # Indexing copies, so no tensor that a hook has seen is changed.
    for batch in plan.passes if traits.shared_widths is None else ():
        tokens = batch.positions
        k_rope = rotated(tensors["k_rope"][tokens, None], angles, tokens, traits.pairing)
        write_cache(tensors["latent"][tokens], k_rope[:, 0], cache, batch.slots)

    nope = tensors["q"].shape[1] // traits.heads - cache.rope_dim
    expanded = None
    if layer.expand is None:
        kv_up = projection_of(Stored(_OP, dict(tensors), KV_UP), True)
    else:
        kv_up = Projection(tensors["q"][:0])
        expanded = _Expanded.of(layer, cache, plan.slots)
    widths = (cache.latent_dim, nope, layer.value_dim)
    sink = None if features.sink is None else tensors[features.sink].detach().float()
    heads = HeadWeights(
        kv_up, traits.heads, *widths, traits.scale, traits.top_k, sink, traits.window
    )

    values = []
    for batch, own in zip(plan.passes, keys, strict=True):
        tokens = batch.positions
        q = tensors["q"][tokens].unflatten(1, (traits.heads, -1))
        is_finished = features.head_scaling is not None
        q_rope = rotated(q[..., nope:], None if is_finished else angles, tokens, traits.pairing)
        if batch.query_scale is not None and not is_finished:
            q *= batch.query_scale[:, None, None]
        indexer, pooling, queries = None, None, Queries(q[..., :nope], q_rope, q[:, 0, :0])
        for name in pooling_names_of(traits)[1:]:
            pooling = tensors["index_gates"][tokens], tensors[name].detach()
        if own is not None and traits.indexer_pairing is not None:
            results = _IndexerResults(tensors, traits.indexer_pairing, features.index_turns_last)
            indexer = Indexer(results, q[:, 0, :0], angles, batch, own, pooling)
        if expanded is None and pooling is None:
            out = attend(heads, queries, cache, batch, layer.options, indexer)
        else:
            selection_for(batch, traits.top_k, indexer is not None)
            step = heads, cache, batch, layer.options
            paths = Paths(*step) if expanded is None else _ExpandedPaths(expanded, *step)
            if indexer is not None:
                paths.select(indexer.keys, *indexer.queries(q[:, 0, :0]))
            out = paths.values(queries.q, q_rope, absorbed=False)
        values.append(gated(out, tensors["gates"][tokens] if "gates" in tensors else None))
    return values


class _Expanded(NamedTuple):
    """The keys and values of each head, for every slot that a step reads."""

    both: Tensor  # [rows, H, N + V]
    rope: Tensor  # [rows, 1, R]
    slots: Tensor  # Sorted
    rows: Tensor  # Of each of those slots

    @classmethod
    def of(cls, layer: Layer, cache: LatentCache, slots: Tensor) -> "_Expanded":
        assert layer.expand is not None
        latent, rope = read_cache(cache, slots.flatten())
        both = layer.expand(latent.view(len(slots), 1, -1, cache.latent_dim)).to(rope.dtype)
        both = both.reshape(len(rope), layer.traits.heads, -1)
        return cls(both, rope[:, None], *slots.flatten().sort())

    def rows_of(self, slots: Tensor) -> Tensor:
        return self.rows[torch.searchsorted(self.slots, slots)].where(slots >= 0, -1)


class _ExpandedPaths(Paths):
    """Without the weight of `kv_up`, no query can enter the latent space."""

    def __init__(
        self,
        expanded: _Expanded,
        weights: HeadWeights,
        cache: LatentCache,
        batch: Batch,
        options: Options,
    ) -> None:
        super().__init__(weights, cache, batch, options)
        self.expanded = expanded

    def attend(self, route: Route, q_nope: Tensor, q_rope: Tensor) -> Tensor:
        if route.path is Path.SPARSE:
            return self._sparse_by_head(route, q_nope, q_rope)
        lengths = route.seq_lens.tolist()
        offsets = route.cu_seqlens_q.new_tensor([0, *accumulate(lengths)])
        places = torch.cat([torch.arange(length, device=offsets.device) for length in lengths])
        slots = slots_of(places, route.block_table, self.batch.page_size, cu_seqlens=offsets)
        rows = self.expanded.rows_of(slots)
        k, v = self.expanded.both[rows].split([q_nope.shape[2], self.weights.value_dim], 2)
        rope = {"q_rope": q_rope, "k_rope": self.expanded.rope[rows]}
        options = {"causal": self.batch.causal, **rope, **self.expanded_softmax}
        return varlen_attention(q_nope, k, v, route.cu_seqlens_q, offsets, **options).out

    def _sparse_by_head(self, route: Route, q_nope: Tensor, q_rope: Tensor) -> Tensor:
        """A head's key and value, side by side, are a latent whose query is zero on the value."""
        chosen = self.chosen(route)
        rows, (both, rope, *_) = self.expanded.rows_of(chosen.slots), self.expanded
        q = torch.nn.functional.pad(q_nope, (0, self.weights.value_dim))
        options = {"counts": chosen.counts, **self.softmax, "integer_products": False}
        outs, sink = [], self.weights.sink
        for head in (slice(h, h + 1) for h in range(q.shape[1])):
            options["sink"], cache = (
                None if sink is None else sink[head],
                LatentCache(both[:, head], rope),
            )
            outs.append(sparse_mla(q[:, head], q_rope[:, head], cache, rows, **options).out)
        return torch.cat(outs, 1)[..., q_nope.shape[2] :]
