"""One MLA layer on a grid. Its stages are those of one rank, with exchanges between them."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from latenta._core.types import CacheRows, LayerQueries, Pairing
from latenta.cache.paged import LatentCache
from latenta.context_parallel.agreement import OwnWork
from latenta.context_parallel.attention import all_heads, merged, own_keys
from latenta.context_parallel.batch import Decoded, GridBatch, own_slots
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.grid import refuse_pooling
from latenta.context_parallel.prefill import Prefill
from latenta.context_parallel.selection import best_positions
from latenta.layer import stages
from latenta.layer.batch import Batch
from latenta.layer.heads import Heads
from latenta.layer.indexer import Keys, require_selection
from latenta.layer.options import Options
from latenta.ops.attention import mla_decode
from latenta.ops.cache import write_cache
from latenta.ops.sparse import index_scores, sparse_mla, topk_indices
from latenta.weights.mla import UNFUSED, MLAWeights
from latenta.weights.projections import shape_of

_OP = "MLAAttention"


def run_on_grid(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: GridBatch,
    options: Options,
    check: Callable[[tuple[int, int]], Keys | None],
) -> Tensor:
    """`check` takes this rank's share of the heads. No cache is written until all ranks agree."""
    grid, top_k, count = batch.grid, weights.top_k, len(batch.tokens)
    with OwnWork(_OP, grid.group):
        refuse_pooling(_OP, weights)
        keys = check((grid.decode_rank, grid.decode_ranks))
        if hidden.shape[:1] != (count,):
            raise ValueError(
                f"{_OP}: hidden must have this rank's {count} rows, which batch.local picks, "
                f"got shape {list(hidden.shape)}"
            )
        if top_k is not None and weights.indexer is None:
            require_selection(batch.selections, top_k)
        absorb = batch.prefilled is None and options.fp8_heads is None
        queries, new = _prepare(weights, hidden, cos_sin, cache.dtype, batch, absorb)
    key_cache = None if keys is None else keys.cache
    world = _begin(weights, options, hidden, cos_sin, cache, key_cache, batch, queries.q_rope)

    def store(rows: dict[str, Tensor], slots: Tensor) -> None:
        if "latent" in rows:
            write_cache(rows["latent"], rows["rope"], cache, slots)
        if key_cache is not None:
            write_cache(rows["index"], rows["index"][:, :0], key_cache, slots)

    heads = Heads(weights, options, queries)
    first, rest = slice(batch.decoded_tokens), slice(batch.decoded_tokens, None)
    slots, positions = batch.selections.get(top_k or 0, (None, {}))
    if (decoded := batch.decoded) is not None:
        store({name: x[first] for name, x in new.items()}, decoded.slots)
        if key_cache is not None:
            slots = _select(world, batch, decoded, heads, key_cache)
        heads.in_latent_space(first, partial(_decode, world, batch, decoded, heads, cache, slots))
    if batch.prefilled is not None:
        own = [x[rest] for x in new.values()]
        fresh = dict(zip(new, batch.all_prefilled(world, *own) if own else (), strict=True))
        store(fresh, batch.prefilled.slots)
        prefill = Prefill(world, batch, heads)
        if key_cache is not None:
            positions = prefill.select(key_cache)
        rows = CacheRows(fresh["latent"], fresh["rope"]) if "latent" in fresh else None
        prefill.attend(cache, rows, positions)
    if key_cache is not None and top_k is not None:
        batch.selections[top_k] = slots, positions

    if grid.decode_group is None or not len(batch.order):
        return stages.project_out(weights.out, heads.gated_values())
    share = stages.project_out(weights.out, heads.gated_values(), torch.float32)
    return world._replace(group=grid.decode_group).sum(share).to(hidden.dtype)


def _prepare(
    weights: MLAWeights,
    hidden: Tensor,
    cos_sin: Tensor | None,
    dtype: torch.dtype,
    batch: GridBatch,
    absorb: bool,
) -> tuple[LayerQueries, dict[str, Tensor]]:
    """Returns the queries and the new keys, which another rank may have to store.

    So the stage caches the keys on pages of their own, as tokens that join no sequence.
    """
    count, size = len(hidden), max(len(hidden), 1)
    arange = partial(torch.arange, device=batch.tokens.device)
    slots, offsets = arange(count), arange(2) * count
    alone = Batch(
        positions=batch.positions,
        slots=slots,
        seq_lens=offsets[:1],
        cu_seqlens_q=offsets,
        block_table=offsets.new_empty(1, 0),
        page_size=size,
        query_scale=batch.query_scale,
        causal=False,
        new_tokens=(count,),
        lengths=(0,),
        decode_only=True,
        pages_needed=0,
    )

    def page(*widths: int) -> LatentCache:
        own = torch.float32 if hidden.dtype == torch.float32 else dtype
        return LatentCache(*[slots.new_empty(1, size, width, dtype=own) for width in widths])

    cache, keys = page(weights.latent_dim, weights.rope_dim), None
    new = {} if weights.shares_latents else {"latent": cache.latent, "rope": cache.rope}
    if weights.indexer is not None:
        keys = Keys(page(weights.indexer.width, 0), alone.block_table, slots)
        new["index"] = keys.cache.latent
    queries = stages.prepare(weights, hidden, cos_sin, cache, alone, keys, absorb=absorb)
    return queries, {name: x[0, :count] for name, x in new.items()}


def _begin(
    weights: MLAWeights,
    options: Options,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    key_cache: LatentCache | None,
    batch: GridBatch,
    after: Tensor,
) -> Link:
    """Makes sure that all ranks run the same layer on the same step."""
    parts = {name: getattr(weights, name) for name in ("q_up", "kv_down", "kv_up", "out")}
    shaped = {name: x.weight.new_empty(()).expand(shape_of(x)) for name, x in parts.items()}
    settings = {
        "scale": weights.scale,
        "latent_scale": weights.latent_scale,
        "pairing": get_args(Pairing).index(weights.pairing),
        "top_k": weights.top_k,
        "window": weights.window,
        "sink": None if weights.sink is None else True,
        **{name: True for name in (*UNFUSED, "gate") if getattr(weights, name)},
        "context_chunk": options.context_chunk,
        "fp8_bmm": options.fp8_heads is not None,
        **options.switches,
    }
    for name, each in (("cache", cache), ("key_cache", key_cache)):
        if each is not None:
            shaped[name], settings[f"{name}.groups"] = each.latent[:0, :0], each.groups
            shaped[f"{name}.rope"] = each.rope[:0, :0]
    # Every rank has the decoded tokens' rows, and the whole of the latent's norm.
    similar = {"hidden": hidden[: batch.decoded_tokens], "weights": weights.kv_norm.weight}
    if cos_sin is not None:
        similar["cos_sin"] = cos_sin[:16]
    return batch.begin(_OP, shaped, settings, similar, after)


def _select(
    world: Link, batch: GridBatch, decoded: Decoded, heads: Heads, keys: LatentCache
) -> Tensor:
    """Returns the slots of those chosen keys that this rank holds."""
    (offsets, table, lengths, visible, *_), shard = decoded, batch.grid.shard
    queries: Any = heads.queries
    index = queries.index_q[: len(visible)], queries.index_weights[: len(visible)]
    top_k = heads.weights.top_k or 0
    if lengths.is_cpu and not torch.compiler.is_compiling():  # The scores are as wide as the table.
        table = table[:, : int(lengths.max()) // batch.page_size + 1]
    scores = index_scores(*index, keys, table, lengths, cu_seqlens_q=offsets, causal=False)
    places = best_positions(world, shard, scores, topk_indices(scores, visible, top_k))
    slots = own_slots(shard, places.flatten(), table, batch.page_size, offsets * top_k)
    return slots.view_as(places)


def _decode(
    world: Link,
    batch: GridBatch,
    decoded: Decoded,
    heads: Heads,
    cache: LatentCache,
    slots: Tensor | None,
    q_latent: Tensor,
    q_rope: Tensor,
) -> Tensor:
    """Attends with all heads to this rank's keys, and merges all ranks' states of its own heads."""
    grid, weights = batch.grid, heads.weights
    q = all_heads(world._replace(group=grid.decode_group), q_latent, q_rope)
    options = {**heads.softmax, "out_dtype": torch.float32}
    if slots is None:
        options |= own_keys(grid.shard, decoded.ends, weights.window, decoded.visible)
        options |= {"cu_seqlens_q": decoded.cu_seqlens_q, "causal": False}
        state = mla_decode(*q, cache, decoded.block_table, decoded.lengths, **options)
    else:
        state = sparse_mla(*q, cache, slots, **options)
    return merged(world, state, grid.decode_ranks, sink=weights.sink, out_dtype=q_latent.dtype).out
