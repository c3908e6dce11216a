"""The compressor of DeepSeek-V4's entries, and of pooled index keys."""

from functools import partial

import torch
from torch import Tensor

from latenta._core.arguments import allow, require
from latenta._core.types import HeadNorm
from latenta.backends.dispatch import register
from latenta.cache.paged import LatentCache, buffers_of
from latenta.cache.rings import refusing_repeats
from latenta.ops.rope import check_norm

_compress = register("compress")


def compress(
    values: Tensor,
    gates: Tensor | None,
    cos_sin: Tensor,
    cache: LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    *,
    rate: int,
    norm: HeadNorm | None,
    overlap: bool = False,
    position_bias: Tensor | None = None,
    state: Tensor | None = None,
    state_table: Tensor | None = None,
    positions: Tensor | None = None,
    unturned: Tensor | None = None,
) -> None:
    """Caches an entry for each group of `rate` tokens that the new tokens complete.

    `entry = rotate(norm(sum_i softmax_i(gates[i] + position_bias[i % rate]) * values[i]))`, with a
    softmax for each of its D channels. n is 2 with `overlap`, else 1.

    Args:
        values, gates: [T, n * D]. An entry of one token needs no gates.
        cos_sin: [P, R]. It rotates the last R channels, in adjacent pairs.
        cache, block_table: The entries, in any format with no rope part, and their pages.
        seq_lens, cu_seqlens_q: In tokens, as in `mla_decode`.
        overlap: An entry pools the first D channels of the group before, and the last D of its own.
        position_bias: [rate, n * D].
        state: [pages, page_size, 2 * n * D]; needed with `gates`. It has the dtype of `values`, or
            else float32 values and gates are rounded to its dtype. It keeps those of each
            sequence's last tokens. It may be stored in one pool of
            blocks with `cache`, page p of each in block p, if the two tables use different pages.
        state_table: [B, columns]. Token p is in page `state_table[b, p // page_size % columns]`.
            That ring needs n * rate - 1 rows, and each further row lets a token be taken back.
            On a CPU, a second run of a step is refused if the first overwrote rows that it needs.
        positions: [T], the row of `cos_sin` for the entry that a token closes; by default the place
            of its group's first token.
        unturned: A tensor [T, D] that gets those entries before they are rotated, and else zeros.
    """
    op = "compress"
    require(op, Tensor, values=values, cos_sin=cos_sin, block_table=block_table)
    require(op, Tensor, seq_lens=seq_lens, cu_seqlens_q=cu_seqlens_q)
    allow(op, Tensor, gates=gates, position_bias=position_bias, positions=positions)
    allow(op, Tensor, state=state, state_table=state_table, unturned=unturned)
    require(op, LatentCache, cache=cache)
    require(op, int, rate=rate)
    require(op, bool, overlap=overlap)
    check_norm(op, "norm", norm)
    run = partial(
        _compress,
        (state, unturned, *buffers_of(cache)),
        values=values,
        gates=gates,
        rate=rate,
        overlap=overlap,
        position_bias=position_bias,
        norm=norm,
        cos_sin=cos_sin,
        positions=positions,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        state=state,
        state_table=state_table,
        cache=cache,
        block_table=block_table,
        unturned=unturned,
    )
    if torch.compiler.is_compiling():
        return run()
    with refusing_repeats(op, state, state_table, seq_lens, cu_seqlens_q, rate, overlap):
        return run()
