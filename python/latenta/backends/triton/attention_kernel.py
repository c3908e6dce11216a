"""One kernel for all dense attention.

A row is a query token and a head. A program takes a tile of the rows that share a key head, a split
of their keys, and some of the value channels. Keys and values are [page, row, head, channel]: a
paged cache, a padded batch whose pages are its sequences, or a packed one of a single page.
"""

import triton
import triton.language as tl

from latenta.backends.triton.tiles import (
    first_of,
    lanes,
    load_rows,
    program_at,
    store_rows,
    turns,
    within,
)
from latenta.backends.triton.values import INF, beside_sink, fp8_as_float16

# The faults, counted from an operator's first.
QUERY_OFFSETS, KEY_OFFSETS, LENGTH, PAGE, HIDE = (tl.constexpr(i) for i in range(5))


@triton.jit
def _scan(
    offsets: tl.tensor,
    sequences: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    per_token: tl.constexpr,
    height: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether offsets fail to rise from 0 to `total`; and the last sequence to start by `tile`."""
    wrong = ((tl.load(offsets) != 0) | (tl.load(offsets + sequences) != total)).to(tl.int32)
    started = tl.full([], 0, tl.int32)
    for first in range(0, sequences, 256):
        b, there = first + tl.arange(0, 256), first_of(256, sequences - first)
        begin = within(tl.load(offsets + b, there, 0), -1, total + 1)
        end = within(tl.load(offsets + b + 1, there, 0), -1, total + 1)
        wrong |= tl.max((end < begin).to(tl.int32), 0)
        started += tl.sum(
            ((_tiles_before(begin, per_token, height) + b <= tile) & there).to(tl.int32), 0
        )
    return wrong != 0, started - 1


@triton.jit
def _tiles_before(token: tl.tensor, per_token: tl.constexpr, height: tl.constexpr) -> tl.tensor:
    return token * (per_token // height) if per_token % height == 0 else token * per_token // height


@triton.jit
def _at(
    x: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    more_i: tl.tensor,
    more_j: tl.tensor,
) -> tl.tensor:
    """Of x[i + more_i, j + more_j], for scalars i and j."""
    return x + (i * x_0 + j * x_1) + (more_i * x_0 + more_j * x_1)


@triton.jit
def _for_rows(at: tl.tensor, more: tl.tensor, inside: tl.tensor, alike: tl.constexpr) -> tl.tensor:
    """If rows are `alike` it is a scalar, as Ascend has no load with a stride of 0."""
    return tl.load(at) if alike else tl.load(at + more, inside, 0)


@triton.jit
def _queries(
    at: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    step: tl.constexpr,
) -> tl.tensor:
    """Those in int8 have a factor for each row, and come as float32."""
    q = load_rows(at, inside, first, width, step)
    if q.dtype == tl.int8:
        scaled = q.to(tl.float32) * factor[:, None]
    else:
        scaled = (q.to(tl.float32) * factor).to(q.dtype)
    return scaled


@triton.jit
def _keys(
    at: tl.tensor,
    inside: tl.tensor,
    scales: tl.tensor,
    of_group: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    per_scale: tl.constexpr,
    step: tl.constexpr,
    strip_rows: tl.constexpr,
    gathers: tl.constexpr,
) -> tl.tensor:
    """Or values. 8-bit ones have so many channels `per_scale`, and come as float32."""
    values = load_rows(at, inside, first, width, step, strip_rows)
    if per_scale > 0:
        if values.dtype == tl.uint8:
            values = fp8_as_float16(values)
        channel = first + tl.arange(0, step)
        if gathers:
            wanted = inside[:, None] & (channel < width)[None, :]
            scale = tl.load(scales[:, None] + (channel // per_scale * of_group)[None, :], wanted, 0)
        else:
            scale = tl.zeros(values.shape, tl.float32)
            for group in range(
                first // per_scale, tl.cdiv(tl.minimum(first + step, width), per_scale)
            ):
                own = tl.load(scales + group * of_group, inside, 0)
                from_here = channel.to(tl.float32) >= group * per_scale
                scale = tl.where(from_here[None, :], own[:, None], scale)
        values = values.to(tl.float32) * scale
    return values


@triton.jit
def _add_scores(q: tl.tensor, k: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Float32 queries are never rounded: the keys are widened instead."""
    if q.dtype == tl.float32:
        k = k.to(tl.float32)
    return tl.dot(q.to(k.dtype), tl.trans(k), scores, input_precision="ieee")


@triton.jit
def _capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Returns cap * tanh(scores / cap). Not every chip has a tanh that is accurate in float32."""
    x = scores / cap
    square, e = x * x, tl.exp(-2 * tl.abs(x))
    # Below 0.75, a continued fraction gives 1 - tanh(x) / x, so a tiny score keeps all its digits.
    small = square < 0.5625
    above = tl.where(small, square * (14 * square + 315), 2 * e)
    below = tl.where(small, (15 * square + 420) * square + 945, 1 + e)
    bound = tl.where(small, scores, tl.where(x < 0, -cap, cap))
    return bound - bound * (above / below)


@triton.jit
def _add_values(p: tl.tensor, v: tl.tensor, total: tl.tensor, terms: tl.constexpr) -> tl.tensor:
    """A probability is a sum of `terms` numbers of the values' dtype; with 0, it stays float32."""
    if terms == 0:
        v = v.to(tl.float32)
    high = p.to(v.dtype)
    total = tl.dot(high, v, total, input_precision="ieee")
    if terms == 2:
        total = tl.dot((p - high.to(tl.float32)).to(v.dtype), v, total)
    return total


@triton.jit(
    do_not_specialize=[
        *("tokens", "sequences", "tiles", "splits", "programs", "room", "pages", "window"),
        *("mask_queries", "mask_keys"),
    ]
)
def attention_kernel(
    q: tl.tensor,
    q_0: tl.tensor,
    q_1: tl.tensor,
    q_rope: tl.tensor,
    q_rope_0: tl.tensor,
    q_rope_1: tl.tensor,
    q_scale: tl.tensor,
    q_scale_0: tl.tensor,
    q_scale_1: tl.tensor,
    k: tl.tensor,
    k_0: tl.tensor,
    k_1: tl.tensor,
    k_2: tl.tensor,
    k_rope: tl.tensor,
    k_rope_0: tl.tensor,
    k_rope_1: tl.tensor,
    k_rope_2: tl.tensor,
    v: tl.tensor,
    v_0: tl.tensor,
    v_1: tl.tensor,
    v_2: tl.tensor,
    k_scales: tl.tensor,
    k_scales_0: tl.tensor,
    k_scales_1: tl.tensor,
    k_scales_2: tl.tensor,
    k_scales_3: tl.tensor,
    v_scales: tl.tensor,
    v_scales_0: tl.tensor,
    v_scales_1: tl.tensor,
    v_scales_2: tl.tensor,
    v_scales_3: tl.tensor,
    table: tl.tensor,
    table_0: tl.tensor,
    table_1: tl.tensor,
    hide: tl.tensor,
    hide_0: tl.tensor,
    hide_1: tl.tensor,
    bias: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    lse: tl.tensor,
    lse_0: tl.tensor,
    lse_1: tl.tensor,
    lse_2: tl.tensor,
    sums: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    visible: tl.tensor,
    first_visible: tl.tensor,
    sink: tl.tensor,
    window: tl.tensor,
    flag: tl.tensor,
    first_fault: tl.tensor,
    query_factor: tl.tensor,
    score_factor: tl.tensor,
    softcap: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    programs: tl.tensor,
    room: tl.tensor,
    pages: tl.tensor,
    mask_queries: tl.tensor,
    mask_keys: tl.tensor,
    page_size: tl.constexpr,
    strip_rows: tl.constexpr,
    group: tl.constexpr,
    order: tl.constexpr,
    per_token: tl.constexpr,
    width: tl.constexpr,
    rope_width: tl.constexpr,
    value_width: tl.constexpr,
    per_key_scale: tl.constexpr,
    per_value_scale: tl.constexpr,
    causal: tl.constexpr,
    starts_late: tl.constexpr,
    one_bias: tl.constexpr,
    terms: tl.constexpr,
    values_are_keys: tl.constexpr,
    height: tl.constexpr,
    across: tl.constexpr,
    step: tl.constexpr,
    rope_step: tl.constexpr,
    value_step: tl.constexpr,
    value_parts: tl.constexpr,
    gathers: tl.constexpr,
    looped: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """A tile's rows run through the heads of "one token", the tokens of "one head", or "both"; a
    token counts as `per_token` rows. Unless the chip `gathers`, a tile's keys are in one page.
    With `one_bias`, all its rows have the same row of the bias."""
    lane, key = lanes(height, wide), lanes(across, wide)
    of_one_token: tl.constexpr = order == "one token"
    for turn in range(turns(programs, looped)):
        program = program_at(turn)
        tile = (tiles - 1 - program % tiles).to(tl.int32)  # Late queries see the most keys.
        rest = program // tiles
        part, split = (rest % value_parts).to(tl.int32), rest // value_parts % splits
        head = rest // value_parts // splits * (1 if order == "one head" else group)
        key_head = head // group

        # With offsets, a sequence starts at tile (its first row // height + its number).
        if query_offsets is None:
            b = (tile // tl.cdiv(per_token, height)).to(tl.int64)
            begin, end, first_row = b, b + 1, tile % tl.cdiv(per_token, height) * height
            fault = tl.full([], -1, tl.int32)
        else:
            wrong, found = _scan(query_offsets, sequences, tokens, tile, per_token, height)
            b = tl.maximum(found, 0).to(tl.int64)
            fault = tl.where(wrong, QUERY_OFFSETS, -1)
            begin = tl.where(wrong, 0, tl.load(query_offsets + b)).to(tl.int64)
            end = tl.where(wrong, tokens, tl.load(query_offsets + b + 1)).to(tl.int64)
            first_row = (
                tile - tl.where(wrong, 0, _tiles_before(begin, per_token, height) + b)
            ) * height

        if key_offsets is None:
            start = b * 0 if starts is None else tl.load(starts + b).to(tl.int64)
            claimed = tl.load(lengths + b).to(tl.int64)
            outside = (start < 0) | (start > room) | (claimed < 0) | (claimed > room - start)
            fault = tl.where(outside & (fault < 0), LENGTH, fault)
        else:
            unordered, _ = _scan(key_offsets, sequences, room, 0, 0, 1)
            start = tl.load(key_offsets + b).to(tl.int64)
            claimed = tl.load(key_offsets + b + 1) - start
            fault = tl.where(unordered & (fault < 0), KEY_OFFSETS, fault)
        if mask_keys is not None:
            beyond = (end > begin) & ((end - begin > mask_queries) | (claimed > mask_keys))
            fault = tl.where(beyond & (fault < 0), HIDE, fault)
        length = tl.where(fault < 0, claimed, 0).to(tl.int32)

        # Row i is of token + later[i], and of head + further[i].
        token, skipped = begin + first_row // per_token, (first_row % per_token).to(tl.int32)
        rows = (end - token) * per_token - skipped
        if order == "both":
            later, further = (skipped + lane) // per_token, (skipped + lane) % per_token
        elif order == "one head":
            later, further = lane, lane * 0
        else:
            later, further = lane * 0, lane
            head, rows = head + skipped, tl.minimum(rows, group - skipped)
        inside, token = first_of(height, rows), tl.minimum(token, tokens - 1)

        # It sees the keys from `since` on, and before `until`.
        until = tl.zeros([height], tl.int32) + length
        if causal:
            until += later.to(tl.int32) - (end - 1 - token).to(tl.int32)
        if visible is not None:
            until = tl.minimum(
                until, within(_for_rows(visible + token, later, inside, of_one_token), 0, length)
            )
        until = tl.where(inside, tl.maximum(until, 0), 0)
        since = tl.zeros([height], tl.int32)
        if window is not None:
            since = tl.maximum(until - window, 0)
        if first_visible is not None:
            since = tl.maximum(
                since,
                within(_for_rows(first_visible + token, later, inside, of_one_token), 0, length),
            )
        lowest = 0
        if starts_late:
            lowest = tl.min(tl.where(until > since, since, length), 0)
        share = tl.cdiv(tl.cdiv(length - lowest, splits), across) * across
        low = lowest + split.to(tl.int32) * share
        high = tl.minimum(tl.max(until, 0), low + share)

        q_at = _at(q, q_0, q_1, token, head, later, further)
        factor = query_factor
        if q_scale is not None:
            factor *= tl.load(
                _at(q_scale, q_scale_0, q_scale_1, token, head, later, further), inside, 0
            )
        held = _queries(q_at, inside, factor, 0, width, step)
        if q_rope is not None:
            rope_at = _at(q_rope, q_rope_0, q_rope_1, token, head, later, further)
            held_rope = _queries(rope_at, inside, query_factor, 0, rope_width, rope_step)

        if bias is not None:
            bias_at = bias + (b * bias_0 + head * bias_1 + (token - begin) * bias_2)
        if slopes is not None:
            slope = tl.zeros([height], tl.float32)
            slope += _for_rows(slopes + head, further, inside, order == "one head")

        # Small probabilities would vanish in float16.
        lift: tl.constexpr = 16384.0 if v.dtype.element_ty == tl.float16 else 1.0
        top = tl.full([height], -INF, tl.float32)
        weight = tl.zeros([height], tl.float32)
        total = tl.zeros([height, value_step], tl.float32)
        lost = tl.zeros([across], tl.int32) if gathers else tl.full([], 0, tl.int32)
        # Where tiles end with their pages, they are counted as if each page had whole ones.
        own_page: tl.constexpr = 0 if gathers else page_size
        padded: tl.constexpr = (own_page + across - 1) // across * across
        low_place, high_place = low, high
        if own_page > 0:
            low_place = low // own_page * padded + low % own_page // across * across
            high_place = tl.where(
                low < high, (high - 1) // own_page * padded + (high - 1) % own_page + 1, 0
            )
        for place in range(low_place, high_place, across):
            first, count = place, high - place
            page, row, more_pages, more_rows = b, start + place, key * 0, key
            if own_page > 0:
                origin = place // padded * own_page
                first = tl.maximum(origin + place % padded, low)
                count = (
                    tl.minimum(origin + tl.minimum(place % padded + across, own_page), high) - first
                )
                page = tl.load(
                    table + b * table_0 + tl.cast(place // padded, tl.int64) * table_1
                ).to(tl.int64)
                exists = (page >= 0) & (page < pages)
                lost |= tl.where(exists, 0, 1)
                page, row = tl.where(exists, page, 0), (first - origin).to(tl.int64)
                count = tl.where(exists, count, 0)
            there = first_of(across, count)
            if page_size > own_page:
                page, row, more_rows = b * 0, b * 0, (first + key) % page_size
                more_pages = tl.load(
                    table + b * table_0 + (first + key) // page_size * table_1, there, 0
                ).to(tl.int64)
                known = (more_pages >= 0) & (more_pages < pages)
                lost |= (there & ~known).to(tl.int32)
                there &= known

            k_at = _at(k + key_head * k_2, k_0, k_1, page, row, more_pages, more_rows)
            scale_at = k_at
            if k_scales is not None:
                own_scales = k_scales + key_head * k_scales_2
                scale_at = _at(own_scales, k_scales_0, k_scales_1, page, row, more_pages, more_rows)
            keys = _keys(
                k_at,
                there,
                scale_at,
                k_scales_3,
                0,
                width,
                per_key_scale,
                step,
                strip_rows,
                gathers,
            )
            scores = _add_scores(held, keys, tl.zeros([height, across], tl.float32))
            if width > step:
                for more in range(step, width, step):
                    others = _keys(
                        k_at,
                        there,
                        scale_at,
                        k_scales_3,
                        more,
                        width,
                        per_key_scale,
                        step,
                        strip_rows,
                        gathers,
                    )
                    scores = _add_scores(
                        _queries(q_at, inside, factor, more, width, step), others, scores
                    )
            if q_rope is not None:
                ropes = _at(
                    k_rope + key_head * k_rope_2,
                    k_rope_0,
                    k_rope_1,
                    page,
                    row,
                    more_pages,
                    more_rows,
                )
                scores = _add_scores(
                    held_rope, load_rows(ropes, there, 0, rope_width, rope_step, strip_rows), scores
                )
                if rope_width > rope_step:
                    for more in range(rope_step, rope_width, rope_step):
                        more_rope = _queries(
                            rope_at, inside, query_factor, more, rope_width, rope_step
                        )
                        scores = _add_scores(
                            more_rope,
                            load_rows(ropes, there, more, rope_width, rope_step, strip_rows),
                            scores,
                        )

            # In float32, as Ascend compares integers one at a time.
            j = tl.arange(0, across).to(tl.float32)[None, :]
            seen = j < within(until - first, 0, count).to(tl.float32)[:, None]
            if starts_late:
                seen &= j >= (since - first).to(tl.float32)[:, None]
            if hide is not None:
                hide_at = hide + (b * hide_0 + (token - begin) * hide_1)
                if of_one_token:
                    hidden = tl.load(hide_at + first + key, there, 0)[None, :]
                else:
                    hidden = load_rows(
                        hide_at + later * hide_1, inside, first, first + count, across
                    )
                seen &= hidden.to(tl.float16) == 0
            scores *= score_factor
            if softcap is not None:
                scores = _capped(scores, softcap)
            if bias is not None:
                if one_bias:
                    added = tl.load(bias_at + first + key, there, 0)[None, :].to(tl.float32)
                else:
                    bias_rows = bias_at + (later * bias_2 + further * bias_1)
                    added = load_rows(bias_rows, inside, first, first + count, across)
                    added = added.to(tl.float32)
                seen &= added != -INF
                if slopes is not None:
                    scores += added * slope[:, None]
                else:
                    scores += added
            scores = tl.where(seen, scores, -INF)
            new_top = tl.maximum(top, tl.max(scores, 1))
            base = tl.where(new_top == -INF, 0.0, new_top)
            p, fade = tl.exp(scores - base[:, None]), tl.exp(top - base)
            top, weight = new_top, weight * fade + tl.sum(p, 1)
            if values_are_keys:
                values = keys
            else:
                v_at = _at(v + key_head * v_2, v_0, v_1, page, row, more_pages, more_rows)
                v_scale_at = v_at
                if v_scales is not None:
                    of_head = v_scales + key_head * v_scales_2
                    v_scale_at = _at(
                        of_head, v_scales_0, v_scales_1, page, row, more_pages, more_rows
                    )
                values = _keys(
                    v_at,
                    there,
                    v_scale_at,
                    v_scales_3,
                    part * value_step,
                    value_width,
                    per_value_scale,
                    value_step,
                    strip_rows,
                    gathers,
                )
            total = _add_values(p * lift, values, total * fade[:, None], terms)

        fault = tl.where((tl.max(lost, 0) if gathers else lost) != 0, PAGE, fault)
        if fault >= 0:
            tl.store(flag, first_fault + fault)
        weight += tl.where(fault >= 0, float("nan"), 0.0)
        mean = tl.where(weight[:, None] == 0, 0.0, total / (weight * lift)[:, None])
        if sink is not None:
            mean *= beside_sink(
                _for_rows(sink + head, further, inside, order == "one head"), top + tl.log(weight)
            )[:, None]
        out_at = _at(out + split * out_0, out_1, out_2, token, head, later, further)
        store_rows(out_at, inside, part * value_step, value_width, mean)
        leads = first_of(height, tl.where(part == 0, rows, 0))
        lse_at = _at(lse + split * lse_0, lse_1, lse_2, token, head, later, further)
        if sums is None:
            tl.store(lse_at, top + tl.log(weight), leads)
        else:  # Beside a huge score, the logarithm of the sum would be lost.
            tl.store(lse_at, top, leads)
            tl.store(
                _at(sums + split * lse_0, lse_1, lse_2, token, head, later, further), weight, leads
            )
