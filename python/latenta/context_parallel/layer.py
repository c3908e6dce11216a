"""One MLA layer on a grid."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from latenta._core.types import AttentionState, CacheRows, Pairing
from latenta.cache.paged import LatentCache
from latenta.context_parallel.agreement import OwnWork
from latenta.context_parallel.attention import all_heads, merged
from latenta.context_parallel.batch import Decoded, GridBatch, own_slots
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.prefill import Prefill
from latenta.context_parallel.selection import best_positions
from latenta.layer.heads import Heads
from latenta.layer.indexer import require_selection
from latenta.layer.options import Options
from latenta.ops.attention import mla_decode
from latenta.ops.cache import write_cache
from latenta.ops.preprocess import mla_preprocess
from latenta.ops.project import project
from latenta.ops.sparse import index_scores, sparse_mla, topk_indices
from latenta.weights.mla import VARIATIONS, MLAWeights
from latenta.weights.projections import shape_of

_OP = "MLAAttention"


def _begin(
    weights: MLAWeights,
    options: Options,
    hidden: Tensor,
    cos_sin: Tensor | None,
    caches: dict[str, LatentCache | None],
    batch: GridBatch,
    after: Tensor,
) -> Link:
    parts = {name: getattr(weights, name) for name in ("q_up", "kv_down", "kv_up", "out")}
    shaped = {name: x.weight.new_empty(()).expand(shape_of(x)) for name, x in parts.items()}
    settings = {
        "scale": weights.scale,
        "latent_scale": weights.latent_scale,
        "pairing": get_args(Pairing).index(weights.pairing),
        "top_k": weights.top_k,
        "context_chunk": options.context_chunk,
        "fp8_bmm": options.fp8_heads is not None,
        **options.switches,
    }
    for name, each in caches.items():
        if each is not None:
            shaped[name], settings[f"{name}.groups"] = each.latent[:0, :0], each.groups
            shaped[f"{name}.rope"] = each.rope[:0, :0]
    # Every rank has the decoded tokens' rows, and the whole of the latent's norm.
    similar = {"hidden": hidden[: batch.decoded_tokens], "weights": weights.kv_norm.weight}
    if cos_sin is not None:
        similar["cos_sin"] = cos_sin[:16]
    return batch.begin(_OP, shaped, settings, similar, after)


def run_on_grid(
    weights: MLAWeights,
    options: Options,
    hidden: Tensor,
    cos_sin: Tensor | None,
    cache: LatentCache,
    batch: GridBatch,
    given_keys: object,
    check: Callable[[tuple[int, int]], LatentCache | None],
) -> Tensor:
    """`check` takes this rank's share of the heads. No cache is written until all ranks agree."""
    with OwnWork(_OP, batch.grid.group):
        weights.refuse(_OP, indexer=True, settings=VARIATIONS)
        key_cache = check((batch.grid.decode_rank, batch.grid.decode_ranks))
        heads, top_k, count = Heads(weights, options), weights.top_k, len(batch.tokens)
        if hidden.shape[:1] != (count,):
            raise ValueError(
                f"{_OP}: hidden must have this rank's {count} rows, which batch.local picks, "
                f"got shape {list(hidden.shape)}"
            )
        if top_k is not None and weights.indexer is None:
            require_selection(batch.selections, top_k)

        # A token's key may be another rank's to store, so all keys first go to a page of their own.
        dtype = torch.float32 if hidden.dtype == torch.float32 else cache.dtype
        page = cache.rope.new_empty(
            1, max(count, 1), cache.latent_dim + cache.rope_dim, dtype=dtype
        )
        new = LatentCache.from_packed(page, latent_dim=cache.latent_dim)
        absorb = batch.prefilled is None and options.fp8_heads is None
        q, q_rope, q_inner = mla_preprocess(
            hidden,
            weights,
            cos_sin,
            batch.positions,
            new,
            torch.arange(count, device=page.device),
            absorb=absorb,
            query_scale=batch.query_scale,
        )
        keys, index = [new.latent[0, :count], new.rope[0, :count]], None
        if weights.indexer is not None:
            angles = cos_sin if weights.rope_dim else None, batch.positions
            keys.append(weights.indexer.keys(hidden, *angles))
            index = weights.indexer.queries(hidden, hidden if q_inner is None else q_inner, *angles)
    caches = {"cache": cache, "key_cache": key_cache}
    world = _begin(weights, options, hidden, cos_sin, caches, batch, q_rope)

    def store(keys: list[Tensor], slots: Tensor) -> None:
        write_cache(keys[0], keys[1], cache, slots)
        if key_cache is not None:
            write_cache(keys[2], keys[2][:, :0], key_cache, slots)

    first, rest = slice(batch.decoded_tokens), slice(batch.decoded_tokens, None)
    slots, positions = batch.selections.get(top_k or 0, (None, {}))
    values = []
    if batch.decoded is not None:
        store([x[first] for x in keys], batch.decoded.slots)
        if index is not None and key_cache is not None and top_k is not None:
            slots = _select(world, batch, index[0][first], index[1][first], key_cache, top_k)
        q_latent = q if absorb else heads.into_latent(q[first])
        latent = _decode(world, batch, heads, q_latent, q_rope[first], cache, slots)
        values.append(heads.out_of_latent(latent))
    if batch.prefilled is not None:
        fresh = batch.all_prefilled(world, *[x[rest] for x in keys])
        store(fresh, batch.prefilled.slots)
        prefill = Prefill(world, batch, heads)
        if index is not None and key_cache is not None:
            positions = prefill.select(index[0][rest], index[1][rest], key_cache)
        values.append(
            prefill.attend(q[rest], q_rope[rest], cache, CacheRows(*fresh[:2]), positions)
        )
    if index is not None and top_k is not None:
        batch.selections[top_k] = slots, positions

    if not values:
        return hidden.new_empty(0, shape_of(weights.out)[0])
    joined = (values[0] if len(values) == 1 else torch.cat(values)).flatten(1)
    if batch.grid.decode_group is None:
        return project(joined, weights.out)
    share = project(joined, weights.out, out_dtype=torch.float32)
    return world._replace(group=batch.grid.decode_group).sum(share).to(hidden.dtype)


def _decoded(batch: GridBatch) -> Decoded:
    assert batch.decoded is not None
    return batch.decoded


def _select(
    world: Link, batch: GridBatch, q: Tensor, head_weights: Tensor, keys: LatentCache, top_k: int
) -> Tensor:
    """The slots of those chosen keys that this rank holds."""
    (offsets, table, lengths, visible, _), shard = _decoded(batch), batch.grid.shard
    if lengths.is_cpu and not torch.compiler.is_compiling():  # The scores are as wide as the table.
        table = table[:, : int(lengths.max()) // batch.page_size + 1]
    scores = index_scores(q, head_weights, keys, table, lengths, cu_seqlens_q=offsets, causal=False)
    places = best_positions(world, shard, scores, topk_indices(scores, visible, top_k))
    slots = own_slots(shard, places.flatten(), table, batch.page_size, offsets * top_k)
    return slots.view_as(places)


def _decode(
    world: Link,
    batch: GridBatch,
    heads: Heads,
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    slots: Tensor | None,
) -> Tensor:
    offsets, table, lengths, visible, _ = _decoded(batch)
    q = all_heads(world._replace(group=batch.grid.decode_group), q_latent, q_rope)
    options = {**heads.softmax, "out_dtype": torch.float32}
    state: AttentionState
    if slots is None:
        options |= {"cu_seqlens_q": offsets, "causal": False, "visible": visible}
        state = mla_decode(*q, cache, table, lengths, **options)
    else:
        state = sparse_mla(*q, cache, slots, **options)
    return merged(world, state, batch.grid.decode_ranks, out_dtype=q_latent.dtype).out
