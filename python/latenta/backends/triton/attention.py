"""Attention over pages and ranges: how its work is cut, from shapes alone."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.backends.flags import fault, flag_of, report
from latenta.backends.segments import operator_of
from latenta.backends.triton.attention_kernel import attention_kernel
from latenta.backends.triton.launch import block, count, launch, options_of, processors_of
from latenta.backends.triton.merge import merge_stack
from latenta.backends.triton.options import Options, Tile
from latenta.backends.triton.trial import waiting_launch
from latenta.cache.paged import LatentCache, scales_by_row
from latenta.cache.segment import Segment, as_pages, has_ranges, key_heads, scales_as_pages
from latenta.cache.strips import STRIP, by_strip

SHORTEST_SPLIT = 256  # Keys
MOST_ROPE = 64  # Channels that are held at once
MOST_KEYS = 1 << 30


def _faults(op: str, lengths: str) -> int:
    texts = [
        "cu_seqlens_q did not rise from 0 to the number of queries, so all rows are NaN",
        "cu_seqlens_k did not rise from 0 to the number of keys, so all rows are NaN",
        f"{lengths} reached outside the keys, so a sequence's rows are NaN",
        "block_table had a page outside the cache, so rows that read it are NaN",
        "bias or hide did not cover a sequence's queries and keys, so its rows are NaN",
    ]
    return min([fault(op, text) for text in texts])


_FAULTS = {
    "mla_decode": _faults("mla_decode", "seq_lens"),
    "paged_attention": _faults("paged_attention", "seq_lens"),
    "varlen_attention": _faults("varlen_attention", "k_lens or k_starts"),
}


class Heads(NamedTuple):
    """Keys or values. Each tensor is [page, row, head, channel], or has groups for channels."""

    rows: Tensor
    rope: Tensor | None
    scales: Tensor | None
    nz: bool

    @property
    def per_scale(self) -> int:
        return 0 if self.scales is None else max(self.rows.shape[3] // self.scales.shape[3], 1)

    def starts(self, x: Tensor | None) -> Tensor | None:
        """Returns a view whose strides lead from row start to row start, with all the heads."""
        if x is None or x.shape[3] == 0:
            return x
        return (by_strip(x)[:, :, :, 0] if self.nz else x).expand(-1, -1, self.rows.shape[2], -1)


def _of_tensors(segment: Segment, rows: Tensor, rope: Tensor | None, scale: Any) -> Heads:
    views = [x if x is None else as_pages(segment, x) for x in (rows, rope)]
    views.append(scales_as_pages(segment, rows, scale))
    if segment.cu_seqlens_k is not None:  # Each sequence has the one page.
        views = [x if x is None else x.expand(len(segment.cu_seqlens_k), -1, -1, -1) for x in views]
    return Heads(*views, segment.nz)  # type: ignore[arg-type, call-arg]


def _of_cache(cache: LatentCache, heads: int, rope_dim: int) -> Heads | None:
    """Returns None if no strided view can cut the cache's rows into heads."""

    def cut(rows: Tensor, count: int) -> Tensor | None:
        width = rows.shape[2] // count
        if cache.nz and width * rows.itemsize % STRIP:
            return None
        if cache.nz:  # A head's strips are together, as they are in a tensor of heads.
            return rows.view(len(rows), count, cache.page_size, width).transpose(1, 2)
        return rows.view(*rows.shape[:2], count, width)

    if cache.parts or (cache.groups > 1 and cache.groups % heads):
        return None
    rows = cut(cache.latent, heads)
    rope = cut(cache.rope, cache.rope_dim // rope_dim) if rope_dim else None
    if (scales := scales_by_row(cache)) is not None:
        scales = scales.unflatten(2, (min(heads, cache.groups), -1)).expand(-1, -1, heads, -1)
    return (
        None if rows is None or (rope_dim and rope is None) else Heads(rows, rope, scales, cache.nz)
    )


def heads_of(segment: Segment, q: Tensor, q_rope: Tensor | None) -> tuple[Heads, Heads] | None:
    """Returns the keys and the values, or None if the kernel cannot read them."""
    has_cache = segment.k is None or segment.value_cache is not None
    if segment.indices is not None or (has_cache and has_ranges(segment)):
        return None
    heads, keys = key_heads(segment, q.shape[2]), None
    if segment.k is not None:
        keys = _of_tensors(segment, segment.k, segment.k_rope, segment.k_scale)
    elif segment.cache is not None:
        keys = _of_cache(segment.cache, heads, 0 if q_rope is None else q_rope.shape[2])
    values = keys
    if segment.value_cache is not None:
        values = _of_cache(segment.value_cache, heads, 0)
    elif segment.v is not None and (
        segment.v is not segment.k or segment.v_scale is not segment.k_scale
    ):
        values = _of_tensors(segment, segment.v, None, segment.v_scale)
    return None if keys is None or values is None or keys.nz != values.nz else (keys, values)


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


def attention(
    q: Tensor, q_rope: Tensor | None, segments: Sequence[Segment], out: Tensor, **given: Any
) -> None:
    """`heads_of` must take the segment."""
    (segment,) = segments
    stored = heads_of(segment, q, q_rope)
    assert stored is not None
    keys, values = stored
    width, whole = q.shape[2], block(q.shape[2] + 1, 1 << 30) // 2
    is_plain = q_rope is None and values is not keys and q.itemsize > 1 and keys.scales is None
    # A width of 192 is 128 + 64, and not 256 - 64.
    if is_plain and has_ranges(segment) and 0 < width - whole <= min(MOST_ROPE, whole // 2):
        (q, q_rope), (rows, rope) = (x.split([whole, width - whole], -1) for x in (q, keys.rows))
        keys = keys._replace(rows=rows, rope=rope)
    first_fault, table = _FAULTS[operator_of(segment)], segment.block_table
    offsets, window, hide, bias = segment.cu_seqlens_q, segment.window, segment.hide, segment.bias
    covered = [x.shape[-2:] for x in (hide, bias) if x is not None]
    batch_invariant, sink = given["batch_invariant"], given["sink"]
    lse, max_logits = given["lse"], given["max_logits"]
    if lse is None:
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    room = min(keys.rows.shape[1] * (1 if table is None else table.shape[1]), MOST_KEYS)
    (tokens, heads, width), value_width = q.shape, out.shape[2]
    sequences = tokens if offsets is None else len(offsets) - 1
    if tokens * heads == 0:
        return
    if sequences == 0:  # There is no length to read.
        report(first_fault, out.new_ones((), dtype=torch.bool))
        for result in (out, lse, max_logits):
            if result is not None:
                result.fill_(math.nan)
        return
    options, group = options_of(q), heads // keys.rows.shape[2]
    rope_width = 0 if q_rope is None else q_rope.shape[2]
    if any(x.itemsize != 2 for x in (q, keys.rows, values.rows)):
        tile = options.exact
    else:
        tile = options.narrow if max(width, value_width) <= options.narrow.width else options.wide
    is_wide = tile is options.wide
    if (keys.nz or covered) and not options.gathers:  # Either takes more of its buffer.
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
    values_are_keys = values is keys and value_parts == 1
    if (is_wide and not values_are_keys) or rope_width > MOST_ROPE or bias is not None:
        tile = tile._replace(stages=1)  # More operands than the table leaves room for
    programs = tiles * (heads if order == "one head" else keys.rows.shape[2]) * value_parts
    window = window and min(window, MOST_KEYS)
    reach = min(room, window or room)
    splits = min(2 * processors_of(q.device) // programs, reach // SHORTEST_SPLIT)
    splits = 1 if batch_invariant else max(splits, 1)
    # The kernel gives each row's largest score only with a state that is still to be merged.
    is_merged = splits > 1 or max_logits is not None
    if (waiting := waiting_launch()) is not None:  # A sample is split if the real call is.
        is_merged = waiting["sums"] is not None
        splits = 2 if is_merged else 1

    means, tops, sums = out[None], lse[None], None
    if is_merged:
        means = out.new_empty(splits, *out.shape, dtype=torch.float32)
        tops, sums = (lse.new_empty(splits, *lse.shape) for _ in range(2))
    page_size = 0 if table is None else keys.rows.shape[1]
    query_factor, score_factor = _factors(given["scale"], (q if q_rope is None else q_rope).dtype)
    terms = 1 if given["round_probabilities"] else 2
    if q.itemsize != 2 or values.rows.itemsize != 2:
        terms = 0
    launch(
        attention_kernel,
        q,
        programs * splits,
        tile,
        q=q,
        q_rope=q_rope if rope_width else None,
        q_scale=given["q_scale"],
        k=keys.starts(keys.rows),
        k_rope=keys.starts(keys.rope),
        v=values.starts(values.rows),
        k_scales=keys.scales,
        v_scales=values.scales,
        table=table,
        hide=None if hide is None else hide.view(torch.int8).expand(sequences, -1, -1),
        bias=None if bias is None else bias.expand(sequences, heads, -1, -1),
        slopes=_dense(segment.bias_slopes),
        out=means,
        lse=tops,
        sums=sums,
        query_offsets=_dense(offsets),
        key_offsets=_dense(segment.cu_seqlens_k),
        lengths=_dense(segment.k_lens if table is None else segment.seq_lens),
        starts=_dense(segment.k_starts),
        visible=_dense(segment.visible),
        first_visible=_dense(segment.first_visible),
        sink=_dense(None if is_merged else sink),
        window=window,
        flag=flag_of(q),
        first_fault=first_fault,
        query_factor=query_factor,
        score_factor=score_factor,
        softcap=given["softcap"],
        tokens=tokens,
        sequences=sequences,
        tiles=tiles,
        splits=splits,
        room=room,
        pages=len(keys.rows),
        mask_queries=min(x[0] for x in covered) if covered else None,
        mask_keys=min(x[1] for x in covered) if covered else None,
        page_size=page_size,
        strip_rows=page_size * keys.nz,
        group=group,
        order=order,
        per_token=per_token,
        width=width,
        rope_width=rope_width,
        value_width=value_width,
        per_key_scale=keys.per_scale,
        per_value_scale=values.per_scale,
        causal=segment.causal,
        starts_late=window is not None or segment.first_visible is not None,
        one_bias=bias is not None and order == "one token" and bias.shape[1] == 1,
        terms=terms,
        values_are_keys=values_are_keys,
        height=height,
        across=tile.columns if options.gathers or not page_size else block(page_size, tile.columns),
        step=step,
        rope_step=block(rope_width, MOST_ROPE),
        value_step=value_step,
        value_parts=value_parts,
        gathers=options.gathers,
    )
    if is_merged:
        merge_stack(means, tops, sums, out, lse, sink)
    if max_logits is not None:
        max_logits.copy_(tops.amax(0).masked_fill_(lse.isnan(), math.nan))
