"""One kernel for both attention operators, and one that joins its splits.

A row is a query token and a head. A program takes a tile of the rows that share a key head, a split
of their keys, and some of the value channels. Keys and values are [page, head, row, channel]: a
paged cache, a padded batch whose pages are its sequences, or a packed one of a single page.
"""

import triton
import triton.language as tl

from latenta.backends.triton.values import INF, beside_sink, fp8_as_float16, index_at, span

# The faults, counted from an operator's first.
QUERY_OFFSETS, KEY_OFFSETS, LENGTH, PAGE = (tl.constexpr(i) for i in range(4))


@triton.jit
def _scan(
    offsets: tl.tuple,
    sequences: tl.tensor,
    total: tl.tensor,
    group: tl.tensor,
    height: tl.tensor,
    tile: tl.tensor,
) -> tl.tuple:
    """Whether offsets fail to rise from 0 to `total`; and the last sequence to start by `tile`."""
    wrong = ((index_at(offsets, 0) != 0) | (index_at(offsets, sequences) != total)).to(tl.int32)
    started = tl.full([], 0, tl.int32)
    for first in range(0, sequences, 256):
        b = span(first, 256)
        begin, end = index_at(offsets, b, b < sequences), index_at(offsets, b + 1, b < sequences)
        wrong |= tl.max((end < begin).to(tl.int32), 0)
        started += tl.sum(((begin * group // height + b <= tile) & (b < sequences)).to(tl.int32), 0)
    return wrong != 0, (started - 1).to(tl.int64)


@triton.jit
def _queries(
    at: tl.tensor, inside: tl.tensor, channel: tl.tensor, width: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    q = tl.load(at[:, None] + channel[None, :], inside[:, None] & (channel < width)[None, :], 0)
    return (q.to(tl.float32) * factor).to(q.dtype)


@triton.jit
def _keys(
    x: tl.tuple,
    scales: tl.tuple,
    place: tl.tuple,
    channel: tl.tensor,
    width: tl.tensor,
    per_scale: tl.tensor,
) -> tl.tensor:
    """Or values. 8-bit ones come as float32."""
    page, head, row, inside = place
    wanted = inside[:, None] & (channel < width)[None, :]
    at = x[0] + page * x[1] + head * x[2] + row * x[3]
    values = tl.load(at[:, None] + channel[None, :], wanted, 0)
    if scales is not None:
        if values.dtype == tl.uint8:
            values = fp8_as_float16(values)
        scale_at = (scales[0] + page * scales[1] + row * scales[2])[:, None]
        scale = tl.load(scale_at + (channel // per_scale * scales[3])[None, :], wanted, 0)
        values = values.to(tl.float32) * scale
    return values


@triton.jit
def _add_scores(q: tl.tensor, k: tl.tensor, scores: tl.tensor) -> tl.tensor:
    return tl.dot(q.to(k.dtype), tl.trans(k), scores, input_precision="ieee")


@triton.jit
def _add_values(p: tl.tensor, v: tl.tensor, total: tl.tensor, rounded: tl.constexpr) -> tl.tensor:
    """Probabilities are two terms of 16 bits, unless one may do."""
    high = p.to(v.dtype)
    total = tl.dot(high, v, total, input_precision="ieee")
    if v.dtype != tl.float32 and not rounded:
        total = tl.dot((p - high.to(tl.float32)).to(v.dtype), v, total)
    return total


@triton.jit(do_not_specialize=["tokens", "sequences", "tiles", "splits", "room", "pages", "window"])
def attention_kernel(
    q: tl.tuple,
    q_rope: tl.tuple,
    k: tl.tuple,
    k_rope: tl.tuple,
    v: tl.tuple,
    scales: tl.tuple,
    query_offsets: tl.tuple,
    key_offsets: tl.tuple,
    lengths: tl.tuple,
    starts: tl.tuple,
    table: tl.tuple,
    visible: tl.tuple,
    sink: tl.tuple,
    window: tl.tensor,
    out: tl.tuple,
    lse: tl.tuple,
    sums: tl.tensor,
    flag: tl.tensor,
    first_fault: tl.tensor,
    query_factor: tl.tensor,
    score_factor: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    room: tl.tensor,
    pages: tl.tensor,
    page_size: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    rope_width: tl.constexpr,
    value_width: tl.constexpr,
    per_scale: tl.constexpr,
    causal: tl.constexpr,
    rounded: tl.constexpr,
    values_are_keys: tl.constexpr,
    height: tl.constexpr,
    across: tl.constexpr,
    step: tl.constexpr,
    rope_step: tl.constexpr,
    value_step: tl.constexpr,
    value_parts: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    tile, rest = tiles - 1 - program % tiles, program // tiles  # Late queries see the most keys.
    part, split = rest % value_parts, rest // value_parts % splits
    key_head = rest // value_parts // splits

    # With offsets, a sequence starts at tile (its first row // height + its number).
    fault = -1
    if query_offsets is None:
        b = tile // tl.cdiv(group, height)
        begin, end, first_row = b, b + 1, tile % tl.cdiv(group, height) * height
        known = True
    else:
        wrong, b = _scan(query_offsets, sequences, tokens, group, height, tile)
        fault = tl.where(wrong, QUERY_OFFSETS, fault)
        known = (fault < 0) & (b >= 0)
        begin = index_at(query_offsets, b, known)
        end = tl.where(known, index_at(query_offsets, b + 1, known), tokens)
        first_row = (tile - tl.where(known, begin * group // height + b, 0)) * height

    if key_offsets is None:
        start = b * 0 if starts is None else index_at(starts, b, known)
        length = index_at(lengths, b, known)
        outside = (start < 0) | (start > room) | (length < 0) | (length > room - start)
        fault = tl.where(outside, LENGTH, fault)
    else:
        unordered, _ = _scan(key_offsets, sequences, room, 0, 1, 0)
        start = index_at(key_offsets, b, known)
        length = index_at(key_offsets, b + 1, known) - start
        fault = tl.where(unordered & (fault < 0), KEY_OFFSETS, fault)
    tl.store(flag, first_fault + fault, fault >= 0)
    length = tl.where(fault < 0, length, 0)

    row = span(first_row, height)
    token, head = begin + row // group, key_head * group + row % group
    inside = token < end
    sees = tl.where(inside, length - (end - 1 - token) if causal else length, 0)
    if visible is not None:
        sees = tl.minimum(sees, index_at(visible, token, inside))
    lowest = 0  # No row sees a key before it.
    if window is not None:
        lowest = tl.maximum(tl.min(tl.where(sees > 0, sees - window, length), 0), 0)
    share = tl.cdiv(tl.cdiv(length - lowest, splits), across) * across
    last = tl.minimum(tl.maximum(tl.max(sees, 0), 0), lowest + (split + 1) * share)

    channel, rope_channel = span(0, step), span(0, rope_step)
    value_channel = span(part * value_step, value_step)
    q_at = q[0] + token * q[1] + head * q[2]
    held = _queries(q_at, inside, channel, width, query_factor)
    if q_rope is not None:
        rope_at = q_rope[0] + token * q_rope[1] + head * q_rope[2]
        held_rope = _queries(rope_at, inside, rope_channel, rope_width, query_factor)

    # Small probabilities would vanish in float16.
    lift: tl.constexpr = 16384.0 if v[0].dtype.element_ty == tl.float16 else 1.0
    top = tl.full([height], -INF, tl.float32)
    weight = tl.zeros([height], tl.float32)
    total = tl.zeros([height, value_step], tl.float32)
    lost = tl.zeros([across], tl.int1)
    for first in range(lowest + split * share, last, across):
        j = span(first, across)
        there = j < last
        if table is None:
            place = (b + j * 0, key_head, start + j, there)
        else:
            page = index_at((table[0] + b * table[1], table[2]), j // page_size, there)
            found = (page >= 0) & (page < pages)
            lost |= there & ~found
            place = (page, key_head, j % page_size, there & found)

        keys = _keys(k, scales, place, channel, width, per_scale)
        scores = _add_scores(held, keys, tl.zeros([height, across], tl.float32))
        if width > step:
            for more in range(step, width, step):
                others = _queries(q_at, inside, more + channel, width, query_factor)
                further = _keys(k, scales, place, more + channel, width, per_scale)
                scores = _add_scores(others, further, scores)
        if q_rope is not None:
            ropes = _keys(k_rope, None, place, rope_channel, rope_width, 1)
            scores = _add_scores(held_rope, ropes, scores)
            if rope_width > rope_step:
                for more in range(rope_step, rope_width, rope_step):
                    turned = _queries(
                        rope_at, inside, more + rope_channel, rope_width, query_factor
                    )
                    ropes = _keys(k_rope, None, place, more + rope_channel, rope_width, 1)
                    scores = _add_scores(turned, ropes, scores)

        seen = there[None, :] & (j[None, :] < sees[:, None])
        if window is not None:
            seen &= j[None, :] >= (sees - window)[:, None]
        scores = tl.where(seen, scores * score_factor, -INF)
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == -INF, 0.0, new_top)
        p, fade = tl.exp(scores - base[:, None]), tl.exp(top - base)
        top, weight = new_top, weight * fade + tl.sum(p, 1)
        if values_are_keys:
            values = keys
        else:
            values = _keys(v, scales, place, value_channel, value_width, per_scale)
        total = _add_values(p * lift, values, total * fade[:, None], rounded)

    any_lost = tl.max(lost.to(tl.int32), 0) != 0
    tl.store(flag, first_fault + PAGE, any_lost)
    weight = tl.where(any_lost | (fault >= 0), float("nan"), weight)
    mean = tl.where(weight[:, None] == 0, 0.0, total / (weight * lift)[:, None])
    if sink is not None:
        mean *= beside_sink(sink, head, inside, top + tl.log(weight))[:, None]
    at = out[0] + split * out[1] + token * out[2] + head * out[3]
    wanted = inside[:, None] & (value_channel < value_width)[None, :]
    tl.store(at[:, None] + value_channel[None, :], mean, wanted)
    offset = split * lse[1] + token * lse[2] + head * lse[3]
    if sums is None:
        tl.store(lse[0] + offset, top + tl.log(weight), inside & (part == 0))
    else:  # Beside a huge score, the logarithm of the sum would be lost.
        tl.store(lse[0] + offset, top, inside & (part == 0))
        tl.store(sums + offset, weight, inside & (part == 0))


@triton.jit(do_not_specialize=["rows", "splits"])
def join_kernel(
    means: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    out: tl.tuple,
    lse: tl.tuple,
    sink: tl.tuple,
    rows: tl.tensor,
    splits: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    step: tl.constexpr,
) -> None:
    row = span(tl.program_id(0).to(tl.int64) * height, height)
    inside = row < rows
    top = tl.full([height], -INF, tl.float32)
    for split in range(splits):
        top = tl.maximum(top, tl.load(tops + split * rows + row, inside, 0))
    base = tl.where(top == -INF, 0.0, top)
    for first in range(0, width + (width == 0), step):
        channel = span(first, step)[None, :]
        wanted = inside[:, None] & (channel < width)
        weight, total = tl.zeros([height], tl.float32), tl.zeros([height, step], tl.float32)
        for split in range(splits):
            at = split * rows + row
            share = tl.exp(tl.load(tops + at, inside, 0) - base) * tl.load(sums + at, inside, 0)
            weight += share
            total += share[:, None] * tl.load(means + at[:, None] * width + channel, wanted, 0)
        if sink is not None:
            total *= beside_sink(sink, row % heads, inside, base + tl.log(weight))[:, None]
        target = out[0] + row // heads * out[1] + row % heads * out[2]
        tl.store(
            target[:, None] + channel, total / tl.where(weight == 0, 1.0, weight)[:, None], wanted
        )
        tl.store(
            lse[0] + row // heads * lse[1] + row % heads * lse[2], base + tl.log(weight), inside
        )
