"""Leaves long plain prefill to PyTorch's SDPA on GPUs for which that has kernels of their own.

From sm_90 on, those use instructions that latenta's prefill kernel does not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from latenta._core.types import LayerQueries
from latenta.backends import choice
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch
from latenta.layer.options import Options
from latenta.ops.cache import read_cache
from latenta.ops.project import project_heads
from latenta.weights.heads import StageWeights
from latenta.weights.projections import shape_of

LEAST_TOKENS = 512


def has_faster_sdpa(like: Tensor) -> bool:
    """A back end that was chosen by name is not passed over."""
    if not like.is_cuda or like.itemsize != 2 or torch.version.hip or choice.forced:
        return False
    return torch.cuda.get_device_capability(like.device) >= (9, 0)


def suits_sdpa(like: Tensor, tokens: int, sequences: int, options: Options) -> bool:
    """SDPA rounds probabilities, and promises no batch invariance."""
    is_long = tokens >= LEAST_TOKENS * max(sequences, 1)
    is_allowed = options.round_probabilities and not options.batch_invariant
    return is_long and is_allowed and has_faster_sdpa(like)


def by_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    """From [B, heads, S, D] to [B, S, H, D]."""
    grouped = k.shape[1] != q.shape[1]
    out = scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2).contiguous()


def packed_by_sdpa(
    heads: Sequence[Tensor], sizes: Sequence[int], scale: float, causal: bool
) -> Tensor:
    """Takes queries, keys and values [T, heads, D] of sequences that each attend to themselves."""
    if len(set(sizes)) == 1:
        q, k, v = (x.unflatten(0, (len(sizes), -1)).transpose(1, 2) for x in heads)
        return by_sdpa(q, k, v, scale, causal).flatten(0, 1)
    each = zip(*(torch.split(x, list(sizes)) for x in heads), strict=True)
    return torch.cat([packed_by_sdpa(x, [len(x[0])], scale, causal) for x in each if len(x[0])])


def is_long_and_plain(
    weights: StageWeights, cache: LatentCache, batch: Batch, options: Options
) -> bool:
    """Whether `attend` takes this pass of an MLA layer."""
    if not batch.causal or batch.new_tokens != batch.lengths:
        return False
    is_plain = weights.top_k is None and weights.window is None and weights.sink is None
    return is_plain and suits_sdpa(cache.rope, sum(batch.lengths), len(batch.lengths), options)


def attend(
    weights: StageWeights, queries: LayerQueries, cache: LatentCache, batch: Batch
) -> Tensor:
    """Returns the gated values [T, H, V], as the layer's own stage does."""
    latent, rope = read_cache(cache, batch.slots)
    both = project_heads(latent[:, None], weights.kv_up, range(shape_of(weights.kv_up)[0]), False)
    both = both.view(len(both), weights.heads, -1)
    nope = queries.q.shape[2]
    k = torch.cat([both[..., :nope], rope[:, None].expand(-1, weights.heads, -1)], 2)
    q = torch.cat([queries.q, queries.q_rope], 2)
    values = packed_by_sdpa((q, k, both[..., nope:]), batch.lengths, weights.scale, True)
    return values if queries.gates is None else values * queries.gates.sigmoid()
