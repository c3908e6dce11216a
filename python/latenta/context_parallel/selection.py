"""The exact top-k of scores that are spread over ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.arguments import INDEX_DTYPES, Renamed, require_dtype, require_size, shape_of
from latenta.context_parallel.agreement import OwnWork, member_of, stamp_of
from latenta.context_parallel.exchange import Link
from latenta.context_parallel.ownership import Shard
from latenta.ops import sparse

_NONE = torch.iinfo(torch.int32).max  # Sorts after every position


def best_positions(world: Link, shard: Shard, scores: Tensor, places: Tensor) -> Tensor:
    """Each of the best k is among `places` [T, k], its own rank's best, so only those travel."""
    k = places.shape[1]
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
    with OwnWork(op, group), Renamed(op, {}):
        shape_of(op, "lengths", lengths, "T", shape_of(op, "scores", scores, "T, N")[0])
        require_dtype(op, INDEX_DTYPES, lengths=lengths)
        require_size(op, 1, interleave=interleave)
        shard = Shard(group.rank(), group.size(), interleave)
        places = sparse.topk_indices(scores, shard.count(lengths).where(lengths >= 0, lengths), k)
    stamp = stamp_of(
        op,
        group,
        places,
        shaped={"scores": scores[:, :0]},
        lengths={"lengths": lengths},
        settings={"k": k, "interleave": interleave},
        similar={},
    )
    return best_positions(Link(op, stamp, group), shard, scores, places)
