"""The exact top-k of scores that are spread over ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.arguments import require, require_count
from latenta.context_parallel.agreement import member_of, stamp_of
from latenta.context_parallel.attention import require_indices
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.ownership import Shard
from latenta.ops import sparse

_NONE = torch.iinfo(torch.int32).max  # Sorts after every position


def best_positions(
    world: Link, shard: Shard, scores: Tensor, own_lengths: Tensor, k: int
) -> Tensor:
    """Each of the best k is among its own rank's best k, so only those travel."""
    places = sparse.topk_indices(scores, own_lengths, k)
    if scores.shape[1] == 0:
        scores = scores.new_zeros(len(scores), 1)
    values = scores.gather(1, places.clamp(min=0).long())
    positions = shard.position(places).where(places >= 0, _NONE)
    values, positions = (x.transpose(0, 1).flatten(1) for x in world.gather(values, positions))
    positions, order = positions.sort(1)  # Ties go to the lower position, as on one rank.
    best = sparse.topk_indices(values.gather(1, order), (positions != _NONE).sum(1), k)
    return positions.gather(1, best.clamp(min=0).long()).where(best >= 0, -1)


def topk_indices(
    scores: Tensor, lengths: Tensor, k: int, *, group: ProcessGroup | None, interleave: int = 1
) -> Tensor:
    """`latenta.topk_indices` of the whole rows; every rank gets the same int32 positions [T, k].

    Args:
        scores: [T, N], of this rank's tokens.
        lengths: [T], of the whole rows.
        group, interleave: As in `decode`.
    """
    op = "context_parallel.topk_indices"
    group = member_of(op, group)
    shaped = {"scores": scores[..., :0] if isinstance(scores, Tensor) and scores.dim() else None}
    stamp = stamp_of(op, group, shaped, {"lengths": lengths}, {"k": k, "interleave": interleave})
    require(op, Tensor, scores=scores, lengths=lengths)
    require_indices(op, lengths=lengths)
    require_count(op, 1, interleave=interleave)
    shard = Shard(group.rank(), group.size(), interleave)
    own_lengths = shard.count(lengths).where(lengths >= 0, lengths)
    return best_positions(Link(op, stamp, group), shard, scores, own_lengths, k)
