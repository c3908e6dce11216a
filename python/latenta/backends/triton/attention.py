"""mla_decode and varlen_attention: how their work is cut, from shapes alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.library import by_name
from latenta.backends.flags import fault, flag_of
from latenta.backends.operands import cache_of
from latenta.backends.triton.attention_kernels import attention_kernel, join_kernel
from latenta.backends.triton.launch import block, count, launch, options_of, processors_of, strided

SHORTEST_SPLIT = 256  # Keys
MOST_ROPE = 64  # Channels that are held at once


def _faults(op: str, lengths: str) -> int:
    texts = [
        "cu_seqlens_q did not rise from 0 to the number of queries, so all rows are NaN",
        "cu_seqlens_k did not rise from 0 to the number of keys, so all rows are NaN",
        f"{lengths} reached outside the keys, so a sequence's rows are NaN",
        "block_table had a page outside the cache, so rows that read it are NaN",
    ]
    return min([fault(op, text) for text in texts])


_DECODE_FAULTS = _faults("mla_decode", "seq_lens")
_VARLEN_FAULTS = _faults("varlen_attention", "k_lens or k_starts")


class Keys(NamedTuple):
    k: Tensor  # [page, head, row, channel], like the next two
    rope: Tensor | None
    v: Tensor
    room: int  # The most keys that a sequence can have
    lengths: Tensor | None = None
    starts: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None
    scales: Tensor | None = None


def mla_decode(*args: Any) -> None:
    given = by_name("mla_decode", args)
    parts = ("cache_latent", "cache_rope", "cache_scale", "static_scale", "entry")
    cache, table = cache_of(*(given[name] for name in parts)), given["block_table"]
    latent, rope, room = (
        cache.latent[:, None],
        cache.rope[:, None],
        table.shape[1] * cache.page_size,
    )
    keys = Keys(latent, rope, latent, room, given["seq_lens"], table=table, scales=cache.scale)
    _attend(_DECODE_FAULTS, given["q_latent"], given["q_rope"], keys, given)


def varlen_attention(*args: Any) -> None:
    q, k, v, offsets, key_offsets, lengths, starts, q_rope, k_rope = args[:9]

    def by_page(x: Tensor) -> Tensor:
        return x if key_offsets is None else x.transpose(0, 1).expand(len(offsets), -1, -1, -1)

    k, v = by_page(k), by_page(v)
    width, whole = q.shape[2], block(q.shape[2] + 1, 1 << 30) // 2
    if k_rope is not None:
        k_rope = by_page(k_rope).expand(-1, k.shape[1], -1, -1)
    elif 0 < width - whole <= min(MOST_ROPE, whole // 2):  # 192 is 128 + 64, and not 256 - 64.
        (q, q_rope), (k, k_rope) = (x.split([whole, width - whole], -1) for x in (q, k))
    keys = Keys(k, k_rope, v, k.shape[2], lengths, starts, key_offsets)
    _attend(_VARLEN_FAULTS, q, q_rope, keys, by_name("varlen_attention", args))


def _factors(scale: float, dtype: torch.dtype) -> tuple[float, float]:
    """Queries shrink first, by a power of two, as q . k may overflow where a score does not."""
    if dtype == torch.float16 or not 0 < abs(scale) < 1:
        return 1.0, scale
    first = math.ldexp(1, max(math.frexp(scale)[1] - 1, -32))
    return first, scale / first


def _attend(
    first_fault: int, q: Tensor, q_rope: Tensor | None, keys: Keys, given: dict[str, Any]
) -> None:
    """`given` has the operator's arguments, by name."""
    out, lse, offsets, window = (given[name] for name in ("out", "lse", "cu_seqlens_q", "window"))
    batch_invariant, sink = given["batch_invariant"], given["sink"]
    (tokens, heads, width), value_width = q.shape, out.shape[2]
    if tokens * heads == 0:
        return
    options, key_heads = options_of(q), keys.k.shape[1]
    group, rope_width = heads // key_heads, 0 if q_rope is None else q_rope.shape[2]
    if keys.k.itemsize != 2:
        tile = options.exact
    else:
        tile = options.narrow if max(width, value_width) <= options.narrow.width else options.wide
    sequences = tokens if offsets is None else len(offsets) - 1
    typical_rows = group * count(tokens, max(sequences, 1))
    height = tile.rows if batch_invariant else block(typical_rows, tile.rows)
    if offsets is None:
        tiles = tokens * count(group, height)
    else:
        tiles = tokens * group // height + max(sequences, 1)
    step, value_step = block(width, tile.width), block(value_width, tile.width)
    value_parts = max(count(value_width, value_step), 1)
    values_are_keys = keys.v is keys.k and value_parts == 1
    if (tile is options.wide and not values_are_keys) or rope_width > MOST_ROPE:
        tile = tile._replace(stages=1)  # More operands than the table leaves room for
    programs = tiles * key_heads * value_parts
    reach = min(keys.room, window or keys.room)
    splits = min(2 * processors_of(q.device) // programs, reach // SHORTEST_SPLIT)
    splits = 1 if batch_invariant else max(splits, 1)

    means, tops, sums = out[None], lse[None], None
    if splits > 1:
        means = out.new_empty(splits, *out.shape, dtype=torch.float32)
        tops, sums = (lse.new_empty(splits, *lse.shape) for _ in range(2))
    query_factor, score_factor = _factors(given["scale"], q.dtype)
    launch(
        attention_kernel,
        q,
        programs * splits,
        tile,
        q=strided(q),
        q_rope=strided(q_rope if rope_width else None),
        k=strided(keys.k),
        k_rope=strided(keys.rope),
        v=strided(keys.v),
        scales=strided(keys.scales),
        query_offsets=strided(offsets),
        key_offsets=strided(keys.offsets),
        lengths=strided(keys.lengths),
        starts=strided(keys.starts),
        table=strided(keys.table),
        visible=strided(given["visible"]),
        sink=strided(sink if splits == 1 else None),
        window=window,
        out=(means, means.stride(0) if splits > 1 else 0, *means.stride()[1:]),
        lse=(tops, tops.stride(0) if splits > 1 else 0, *tops.stride()[1:]),
        sums=sums,
        flag=flag_of(q),
        first_fault=first_fault,
        query_factor=query_factor,
        score_factor=score_factor,
        tokens=tokens,
        sequences=sequences,
        tiles=tiles,
        splits=splits,
        room=keys.room,
        pages=len(keys.k),
        page_size=0 if keys.table is None else keys.k.shape[2],
        group=group,
        width=width,
        rope_width=rope_width,
        value_width=value_width,
        per_scale=1 if keys.scales is None else max(width // keys.scales.shape[2], 1),
        causal=given["causal"],
        rounded=given["round_probabilities"],
        values_are_keys=values_are_keys,
        height=height,
        across=tile.columns,
        step=step,
        rope_step=block(rope_width, MOST_ROPE),
        value_step=value_step,
        value_parts=value_parts,
    )
    if splits > 1:
        join_step = block(value_width, 512)
        launch(
            join_kernel,
            q,
            count(tokens * heads, 1024 // join_step),
            None,
            means=means,
            tops=tops,
            sums=sums,
            out=strided(out),
            lse=strided(lse),
            sink=strided(sink),
            rows=tokens * heads,
            splits=splits,
            heads=heads,
            width=value_width,
            height=1024 // join_step,
            step=join_step,
        )
