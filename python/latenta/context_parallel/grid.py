"""Ranks as a grid of prefill ranks and decode ranks."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from latenta._core.arguments import require, require_size
from latenta._core.errors import UnsupportedError
from latenta._core.internals import timeout_of
from latenta._core.staleness import part_of
from latenta.context_parallel.agreement import OwnWork, agree, member_of
from latenta.context_parallel.ownership import Shard
from latenta.weights.indexer import HeadScaling
from latenta.weights.mla import MLAWeights
from latenta.weights.projections import WEIGHT_BLOCK, AnyProjection, has_block_scales, matrix_of


class Grid:
    """`rank = prefill_rank * decode_ranks + decode_rank`. All ranks make it together.

    The cache is spread over all ranks. Prefill ranks split a prompt's tokens, and decode ranks
    split the heads, as tensor parallelism does. By default all are prefill ranks.
    """

    def __init__(
        self,
        prefill_ranks: int | None = None,
        decode_ranks: int = 1,
        *,
        group: ProcessGroup | None = None,
        interleave: int = 1,
    ) -> None:
        op = "Grid"
        self.group = group = member_of(op, group)
        counts = {"decode_ranks": decode_ranks, "interleave": interleave}
        with OwnWork(op, group):
            require_size(op, 1, **counts)
            if prefill_ranks is None:
                prefill_ranks = max(group.size() // decode_ranks, 1)
            require_size(op, 1, prefill_ranks=prefill_ranks)
        agree(op, group, {**counts, "prefill_ranks": prefill_ranks})
        if prefill_ranks * decode_ranks != group.size():
            raise ValueError(
                f"{op}: prefill_ranks * decode_ranks must be the group's size, {group.size()}, "
                f"got {prefill_ranks} * {decode_ranks}"
            )
        self.prefill_ranks, self.decode_ranks = prefill_ranks, decode_ranks
        self.prefill_rank, self.decode_rank = divmod(group.rank(), decode_ranks)
        self.shard = Shard(group.rank(), group.size(), interleave)
        ranks = dist.get_process_group_ranks(group)
        columns = [ranks[i::decode_ranks] for i in range(decode_ranks)]
        rows = [ranks[i : i + decode_ranks] for i in range(0, len(ranks), decode_ranks)]
        self.prefill_group, self.decode_group = _own_of(group, columns), _own_of(group, rows)

    def share(self, weights: MLAWeights) -> MLAWeights:
        """Returns views of this rank's heads. `.map(Tensor.clone)` lets go of the others'."""
        op, rank, ranks = "Grid.share", self.decode_rank, self.decode_ranks
        require(op, MLAWeights, weights=weights)
        refuse_pooling(op, weights)
        if weights.head_share != (0, 1) or weights.heads % ranks:
            raise ValueError(
                f"{op}: weights must be a whole layer whose heads {ranks} decode ranks divide, "
                f"got share {weights.head_share} with {weights.heads} heads"
            )
        if ranks == 1:
            return weights
        heads, gate, scaling = weights.heads // ranks, weights.gate, weights.head_scaling

        def own(vector: Tensor) -> Tensor:
            return part_of(vector, 0, rank * heads, heads)

        return replace(
            weights,
            heads=heads,
            gate=None if gate is None else _part("gate", gate, 0, rank, ranks),
            sink=None if weights.sink is None else own(weights.sink),
            head_scaling=None if scaling is None else HeadScaling(*map(own, scaling)),
            head_share=(rank, ranks),
            q_up=_part("q_up", weights.q_up, 0, rank, ranks),
            kv_up=_part("kv_up", weights.kv_up, 0, rank, ranks),
            out=_part("out", weights.out, 1, rank, ranks),
        )

    def __repr__(self) -> str:
        return (
            f"Grid({self.prefill_ranks}, {self.decode_ranks}, interleave={self.shard.interleave})"
        )


def refuse_pooling(op: str, weights: MLAWeights) -> None:
    if weights.indexer is not None and weights.indexer.pooling is not None:
        raise UnsupportedError(
            f"{op}: weights.indexer.pooling is not supported on a grid, where the tokens of one "
            "index key are on several ranks"
        )


def _own_of(whole: ProcessGroup, parts: list[list[int]]) -> ProcessGroup | None:
    """The group of the part that has this rank; None if it is alone there."""
    if len(parts[0]) == 1:
        return None
    if len(parts) == 1:
        return whole
    own = next(part for part in parts if dist.get_rank() in part)
    options: dict[str, Any] = {
        "timeout": timeout_of(whole),
        "backend": dist.get_backend_config(whole),
    }
    if whole.size() < dist.get_world_size():  # The other processes are not here to take part.
        group: ProcessGroup = dist.new_group(own, use_local_synchronization=True, **options)
        return group
    groups: list[ProcessGroup] = [dist.new_group(part, **options) for part in parts]
    return groups[parts.index(own)]


def _part(name: str, whole: AnyProjection, axis: int, rank: int, ranks: int) -> AnyProjection:
    """A share of the outputs (axis 0), or of the inputs; the first of those adds the biases."""
    matrix = matrix_of(whole)
    size = matrix.shape[axis] // ranks
    fields: dict[str, Any] = {"weight": matrix.narrow(axis, rank * size, size)}
    for field in ("scale", "int_bias", "bias"):
        tensor: Tensor | None = getattr(whole, field, None)
        if tensor is None:
            continue
        if field == "scale" and has_block_scales(whole):
            if size % WEIGHT_BLOCK:
                raise ValueError(
                    f"Grid.share: weights.{name} must split into whole fp8 blocks of "
                    f"{WEIGHT_BLOCK}, got {size} for each of {ranks} decode ranks"
                )
            blocks = size // WEIGHT_BLOCK
            fields[field] = part_of(tensor, axis, rank * blocks, blocks)
        elif axis == 0:
            fields[field] = part_of(tensor, 0, rank * size, size)
        elif field != "scale" and rank > 0:
            fields[field] = None
    return whole._replace(**fields)
