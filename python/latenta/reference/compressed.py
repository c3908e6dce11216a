"""DeepSeek-V4's attention over one whole sequence, with no cache and no carried state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.types import CompressedQueries, HeadNorm
from latenta.reference.projections import apply
from latenta.reference.rope import normed, rotate
from latenta.reference.sparse import topk_indices
from latenta.weights.compressed import CompressedWeights, CompressorWeights
from latenta.weights.projections import shape_of
from latenta.weights.quantization import dequantize


class Keys(NamedTuple):
    """What a sequence's queries see. `rows` may lack the oldest tokens."""

    length: int
    rows: Tensor  # [tokens, D]
    entries: Tensor | None = None  # [length // rate, D]
    index_keys: Tensor | None = None  # [length // rate, W]


class Choice(NamedTuple):
    """What a layer leaves for later ones; -1 is none."""

    entries: Tensor | None = None  # [T, top_k]
    blocks: Tensor | None = None  # [T, blocks]


def turned(x: Tensor, angles: Tensor, inverse: bool = False) -> Tensor:
    """The last R channels of `x` [T, ..., D], by `angles` [T, R]."""
    cos, sin = angles.view(len(x), *[1] * (x.dim() - 2), angles.shape[1]).tensor_split(2, -1)
    first = x.shape[-1] - angles.shape[1]
    last = rotate(x[..., first:], torch.cat([cos, -sin if inverse else sin], -1), "adjacent")
    return torch.cat([x[..., :first], last], -1)


def pooled(
    values: Tensor, gates: Tensor | None, rate: int, overlap: bool, position_bias: Tensor | None
) -> Tensor:
    shape = len(values) // rate, rate, values.shape[1]
    a = values[: shape[0] * rate].reshape(shape)
    z = torch.zeros_like(a) if gates is None else gates[: shape[0] * rate].reshape(shape)
    z = z if position_bias is None else z + position_bias.to(z.dtype)
    if overlap:
        width = shape[2] // 2
        a, z = (
            torch.cat([pad(x, (0, 0, 0, 0, 1, 0), value=none)[:-1, :, :width], x[..., width:]], 1)
            for x, none in ((a, 0), (z, -math.inf))
        )
    return (z.softmax(1) * a).sum(1)


def compress(
    values: Tensor,
    gates: Tensor | None,
    cos_sin: Tensor,
    *,
    rate: int,
    norm: HeadNorm | None,
    overlap: bool = False,
    position_bias: Tensor | None = None,
) -> Tensor:
    """The entries [L // rate, D] of a sequence's L tokens."""
    sums = pooled(
        values.double(), None if gates is None else gates.double(), rate, overlap, position_bias
    )
    return turned(normed(sums, norm), cos_sin[::rate][: len(sums)])


def _unturned(hidden: Tensor, weights: CompressorWeights, rate: int) -> Tensor:
    gates = None if weights.gates is None else apply(hidden, weights.gates)
    sums = pooled(
        apply(hidden, weights.values), gates, rate, weights.overlap, weights.position_bias
    )
    return normed(sums, weights.norm)


def compressed_prepare(
    hidden: Tensor,
    weights: CompressedWeights,
    cos_sin: Tensor,
    *,
    dtype: torch.dtype = torch.float64,
) -> tuple[CompressedQueries, Keys]:
    """Token t takes row t of `cos_sin`. Another `dtype` rounds as unfused PyTorch steps do."""
    x, angles, indexer = hidden.to(dtype), cos_sin[: len(hidden)], weights.indexer
    inner = normed(apply(x, weights.q_down), weights.q_norm)
    q = apply(inner, weights.q_up).unflatten(1, (weights.heads, weights.head_dim))
    q = q if weights.head_eps is None else normed(q, HeadNorm(None, weights.head_eps))
    queries = CompressedQueries(turned(q, angles))
    entries = keys = None
    if weights.compressor is not None:
        entries = _unturned(x, weights.compressor, weights.rate)
    if indexer is not None:
        index_q = apply(inner, indexer.q).unflatten(1, (-1, weights.index_dim))
        head_weights = apply(x, indexer.head_weights)
        queries = CompressedQueries(queries.q, turned(index_q, angles), head_weights)
        if indexer.compressor is not None:
            keys = _unturned(x, indexer.compressor, weights.rate)
        if indexer.k is not None and indexer.k_norm is not None and entries is not None:
            keys = normed(apply(entries, indexer.k), indexer.k_norm)
    entries, keys = (
        None if each is None else turned(each, angles[:: weights.rate][: len(each)])
        for each in (entries, keys)
    )
    rows = turned(normed(apply(x, weights.kv), weights.kv_norm), angles)
    return queries, Keys(len(x), rows, entries, keys)


def chosen(
    scores: Tensor, visible: Tensor, weights: CompressedWeights, blocks: Tensor | None
) -> Choice:
    """From index scores [T, N], of which each token sees the first `visible`."""
    assert weights.top_k is not None
    if weights.candidates is not None:
        size, count, picks = weights.candidates
        of_block = torch.arange(scores.shape[1], device=scores.device) // size
        if picks:
            best = pad(scores, (0, -scores.shape[1] % size)).unflatten(1, (-1, size)).amax(2)
            seen = -(-visible // size)
            newest = torch.arange(best.shape[1], device=best.device) == seen[:, None] - 1
            blocks = topk_indices(best.masked_fill(newest, math.inf), seen, count)
        else:
            assert blocks is not None
            scores = scores.where((of_block[:, None] == blocks[:, None]).any(2), -math.inf)
    return Choice(topk_indices(scores, visible, weights.top_k), blocks)


def compressed_attend(
    queries: CompressedQueries,
    keys: Keys,
    weights: CompressedWeights,
    earlier: Choice | None = None,
) -> tuple[Tensor, Choice]:
    """The values [T, H, D] of a sequence's last T tokens."""
    q, choice = queries.q.double(), earlier or Choice()
    ends = torch.arange(keys.length - len(q), keys.length, device=q.device) + 1
    if queries.index_q is not None and queries.index_weights is not None:
        assert keys.index_keys is not None
        products = (queries.index_q.double() @ keys.index_keys.double().T).relu()
        scores = (queries.index_weights.double()[:, None] @ products)[:, 0]
        choice = chosen(scores, ends // weights.rate, weights, choice.blocks)
    values = torch.empty_like(q)
    for t, end in enumerate(ends.tolist()):
        rows = keys.rows[: len(keys.rows) - (keys.length - end)][-weights.window :].double()
        if keys.entries is not None:
            entries = keys.entries[: end // weights.rate]
            if weights.top_k is not None and choice.entries is not None:
                entries = entries[choice.entries[t][choice.entries[t] >= 0]]
            rows = torch.cat([rows, entries.double()])
        logits = torch.cat([weights.scale * q[t] @ rows.T, weights.sink.double()[:, None]], 1)
        values[t] = logits.softmax(1)[:, :-1] @ rows
    return values, choice


def compressed_project_out(
    values: Tensor,
    weights: CompressedWeights,
    cos_sin: Tensor,
    positions: Tensor,
    *,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    back = turned(values.to(dtype), cos_sin[positions], inverse=True)
    by_group = dequantize(weights.out_down, dtype).unflatten(0, (weights.groups, -1))
    grouped = back.reshape(len(back), weights.groups, shape_of(weights.out_down)[1])
    return apply(torch.einsum("tgk,gok->tgo", grouped, by_group).flatten(1), weights.out_up)
