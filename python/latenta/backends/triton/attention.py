"""The dense attention operators: how their work is cut, from shapes alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.backends.flags import fault, flag_of, report
from latenta.backends.triton.attention_kernel import attention_kernel
from latenta.backends.triton.launch import block, count, launch, options_of, processors_of
from latenta.backends.triton.merge import merge_stack
from latenta.backends.triton.options import Options, Tile
from latenta.backends.triton.trial import waiting_launch
from latenta.cache.nz import by_strip
from latenta.cache.paged import scales_by_row

SHORTEST_SPLIT = 256  # Keys
MOST_ROPE = 64  # Channels that are held at once
MOST_KEYS = 1 << 30


def _faults(op: str, lengths: str) -> int:
    texts = [
        "cu_seqlens_q did not rise from 0 to the number of queries, so all rows are NaN",
        "cu_seqlens_k did not rise from 0 to the number of keys, so all rows are NaN",
        f"{lengths} reached outside the keys, so a sequence's rows are NaN",
        "block_table had a page outside the cache, so rows that read it are NaN",
        "hide did not cover a sequence's queries and keys, so its rows are NaN",
    ]
    return min([fault(op, text) for text in texts])


_DECODE_FAULTS = _faults("mla_decode", "seq_lens")
_PAGED_FAULTS = _faults("paged_attention", "seq_lens")
_VARLEN_FAULTS = _faults("varlen_attention", "k_lens or k_starts")


class Keys(NamedTuple):
    k: Tensor  # [page, row, head, channel], like the next two
    rope: Tensor | None
    v: Tensor
    lengths: Tensor | None = None
    starts: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None
    scales: Tensor | None = None
    nz: bool = False

    @property
    def room(self) -> int:
        """The most keys that a sequence can have."""
        return min(self.k.shape[1] * (1 if self.table is None else self.table.shape[1]), MOST_KEYS)

    def row_starts(self, x: Tensor | None) -> Tensor | None:
        if x is None or x.shape[3] == 0:
            return x
        return (by_strip(x)[:, :, :, 0] if self.nz else x).expand(-1, -1, self.k.shape[2], -1)


def mla_decode(**given: Any) -> None:
    cache, table = given["cache"], given["block_table"]
    latent, rope = cache.latent[:, :, None], cache.rope[:, :, None]
    keys = Keys(
        latent,
        rope,
        latent,
        given["seq_lens"],
        table=table,
        scales=scales_by_row(cache),
        nz=cache.nz,
    )
    _attend(_DECODE_FAULTS, given["q_latent"], given.get("q_rope"), keys, given)


def paged_attention(**given: Any) -> None:
    caches = given["k_cache"], given.get("rope_cache"), given["v_cache"]
    keys = Keys(*caches, given["seq_lens"], table=given["block_table"], nz=given["nz"])
    _attend(_PAGED_FAULTS, given["q"], given.get("q_rope"), keys, given)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> None:
    names = "cu_seqlens_k", "k_lens", "k_starts", "q_rope", "k_rope"
    offsets, (key_offsets, lengths, starts, q_rope, k_rope) = (
        given["cu_seqlens_q"],
        map(given.get, names),
    )

    def by_page(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if key_offsets is None else x.expand(len(offsets), -1, -1, -1)

    k, v = by_page(k), by_page(v)
    width, whole = q.shape[2], block(q.shape[2] + 1, 1 << 30) // 2
    if k_rope is not None:
        k_rope = by_page(k_rope)
    elif 0 < width - whole <= min(MOST_ROPE, whole // 2):  # 192 is 128 + 64, and not 256 - 64.
        (q, q_rope), (k, k_rope) = (x.split([whole, width - whole], -1) for x in (q, k))
    keys = Keys(k, k_rope, v, lengths, starts, key_offsets)
    _attend(_VARLEN_FAULTS, q, q_rope, keys, given)


def _factors(scale: float, dtype: torch.dtype) -> tuple[float, float]:
    """Queries shrink first, by a power of two, as q . k may overflow where a score does not."""
    if dtype == torch.float16 or not 0 < abs(scale) < 1:
        return 1.0, scale
    first = math.ldexp(1, max(math.frexp(scale)[1] - 1, -32))
    return first, scale / first


def _rows(options: Options, tile: Tile, group: int, queries: int | None) -> tuple[str, int, int]:
    """The kernel's `order`, `per_token` and `height`, for so many queries in a typical sequence.
    Under batch invariance that is None."""
    if options.gathers:
        return "both", group, tile.rows if queries is None else block(group * queries, tile.rows)
    if group < (8 if queries is None else queries):
        return "one head", 1, block(queries or tile.rows, tile.rows)
    height = block(group, tile.rows)
    return "one token", count(group, height) * height, height


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _attend(
    first_fault: int, q: Tensor, q_rope: Tensor | None, keys: Keys, given: dict[str, Any]
) -> None:
    """`given` has the operator's arguments, by name."""
    out, lse, offsets, window = (
        given["out"],
        given["lse"],
        given["cu_seqlens_q"],
        given.get("window"),
    )
    batch_invariant, sink, hide = given.get("batch_invariant"), given.get("sink"), given.get("hide")
    (tokens, heads, width), value_width = q.shape, out.shape[2]
    sequences = tokens if offsets is None else len(offsets) - 1
    if tokens * heads == 0:
        return
    if sequences == 0:  # There is no length to read.
        report(first_fault, out.new_ones((), dtype=torch.bool))
        for result in (out, lse):
            result.fill_(math.nan)
        return
    options, group = options_of(q), heads // keys.k.shape[2]
    rope_width = 0 if q_rope is None else q_rope.shape[2]
    if keys.k.itemsize != 2:
        tile = options.exact
    else:
        tile = options.narrow if max(width, value_width) <= options.narrow.width else options.wide
    is_wide = tile is options.wide
    if (keys.nz or hide is not None) and not options.gathers:  # Either takes more of its buffer.
        tile = tile._replace(columns=tile.columns // 2)
    order, per_token, height = _rows(
        options, tile, group, None if batch_invariant else count(tokens, sequences)
    )
    if offsets is None:
        tiles = tokens * count(per_token, height)
    else:
        tiles = tokens * per_token // height + sequences
    least = 32 if keys.nz else 16  # A strip
    step, value_step = block(width, tile.width, least), block(value_width, tile.width, least)
    value_parts = max(count(value_width, value_step), 1)
    values_are_keys = keys.v is keys.k and value_parts == 1
    if (is_wide and not values_are_keys) or rope_width > MOST_ROPE:
        tile = tile._replace(stages=1)  # More operands than the table leaves room for
    programs = tiles * (heads if order == "one head" else keys.k.shape[2]) * value_parts
    window = window and min(window, MOST_KEYS)
    reach = min(keys.room, window or keys.room)
    splits = min(2 * processors_of(q.device) // programs, reach // SHORTEST_SPLIT)
    splits = 1 if batch_invariant else max(splits, 1)
    if (waiting := waiting_launch()) is not None:  # A sample is split if the real call is.
        splits = 1 if waiting["sums"] is None else 2

    means, tops, sums = out[None], lse[None], None
    if splits > 1:
        means = out.new_empty(splits, *out.shape, dtype=torch.float32)
        tops, sums = (lse.new_empty(splits, *lse.shape) for _ in range(2))
    page_size = 0 if keys.table is None else keys.k.shape[1]
    query_factor, score_factor = _factors(given["scale"], (q if q_rope is None else q_rope).dtype)
    launch(
        attention_kernel,
        q,
        programs * splits,
        tile,
        q=q,
        q_rope=q_rope if rope_width else None,
        q_scale=given.get("q_scale"),
        k=keys.row_starts(keys.k),
        k_rope=keys.row_starts(keys.rope),
        v=keys.row_starts(keys.v),
        scales=keys.scales,
        table=keys.table,
        hide=None if hide is None else hide.view(torch.int8).expand(sequences, -1, -1),
        out=means,
        lse=tops,
        sums=sums,
        query_offsets=_dense(offsets),
        key_offsets=_dense(keys.offsets),
        lengths=_dense(keys.lengths),
        starts=_dense(keys.starts),
        visible=_dense(given.get("visible")),
        first_visible=_dense(given.get("first_visible")),
        sink=_dense(sink if splits == 1 else None),
        window=window,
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
        hide_queries=None if hide is None else hide.shape[1],
        hide_keys=None if hide is None else hide.shape[2],
        page_size=page_size,
        nz_rows=page_size * keys.nz,
        group=group,
        order=order,
        per_token=per_token,
        width=width,
        rope_width=rope_width,
        value_width=value_width,
        per_scale=0 if keys.scales is None else max(width // keys.scales.shape[2], 1),
        causal=given["causal"],
        starts_late=window is not None or given.get("first_visible") is not None,
        terms=2 if keys.k.itemsize == 2 and not given["round_probabilities"] else 1,
        values_are_keys=values_are_keys,
        height=height,
        across=tile.columns if options.gathers or not page_size else block(page_size, tile.columns),
        step=step,
        rope_step=block(rope_width, MOST_ROPE),
        value_step=value_step,
        value_parts=value_parts,
        gathers=options.gathers,
    )
    if splits > 1:
        merge_stack(means, tops, sums, out, lse, sink)
