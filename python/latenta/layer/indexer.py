"""How the indexers of both layers choose keys, and where an MLA layer's index keys are stored."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.cache.paged import LatentCache
from latenta.ops.sparse import index_scores, topk_indices

# A prefill stores at most this many scores at once.
CHUNK_SCORES = 1 << 22


def require_selection(selections: Container[int], top_k: int | None) -> None:
    if top_k not in selections:
        raise ValueError(
            f"MLAAttention: batch must first pass a layer whose indexer has top_k={top_k}, "
            "as this layer has none"
        )


class Choosing:
    """Withdraws what a failed step has added to `selections`, so that no later layer takes it."""

    def __init__(self, selections: dict[Any, Tensor]) -> None:
        self.selections, self.before = selections, dict(selections)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> None:
        for key, made in list(self.selections.items()) if kind is not None else ():
            if made is not self.before.get(key):
                del self.selections[key]


class Keys(NamedTuple):
    """Where a batch's index keys are stored; usually at the places of its latents."""

    cache: LatentCache
    block_table: Tensor
    slots: Tensor
    state: Tensor | None = None  # If the indexer pools, these two are as `compress` takes them.
    state_table: Tensor | None = None


class PooledKeys(NamedTuple):
    """The `key_cache` of a layer whose indexer pools m tokens, on the pages of its `cache`."""

    keys: LatentCache  # With page_size / m keys in a page
    state: Tensor  # [pages, page_size, 2 * W]: each token's own key and gates


class Selection(NamedTuple):
    """Batches of the first release hold these."""

    slots: Tensor  # [T, top_k]
    counts: Tensor  # [T]


def best_keys(
    q: Tensor,
    head_weights: Tensor,
    pages: tuple[LatentCache, Tensor, Tensor],
    cu_seqlens_q: Tensor,
    visible: Tensor,
    width: int,
    out: Tensor,
    adjust: Callable[[Tensor, slice], None] | None = None,
) -> None:
    """Writes to `out` [T, k] the places of each token's best keys among its `visible` ones.

    Args:
        pages: The keys' cache, block table and lengths, of which none is above `width`.
        adjust: Gets the scores of some rows before the choice, and may change them.
    """
    step = max(CHUNK_SCORES // max(width, 1), 1)
    for first in range(0, len(q), step):
        rows, count = slice(first, first + step), min(step, len(q) - first)
        scores = q.new_empty(count, width, dtype=torch.float32)
        own: dict[str, Any] = {"cu_seqlens_q": (cu_seqlens_q - first).clamp(0, count)}
        own |= {"causal": False, "visible": visible[rows], "out": scores}
        index_scores(q[rows], head_weights[rows], *pages, **own)
        if adjust is not None:
            adjust(scores, rows)
        topk_indices(scores, visible[rows], out.shape[1], out=out[rows])


def tokens_of_groups(groups: Tensor, visible: Tensor, rate: int) -> Tensor:
    """Returns the places of all tokens of `groups` [T, k] and of the unfinished group; then -1."""
    i = torch.arange((groups.shape[1] + 1) * rate - 1, device=groups.device)
    whole = (visible // rate).clamp(max=groups.shape[1]) * rate
    chosen = groups[:, (i // rate).clamp(max=groups.shape[1] - 1)] * rate + i % rate
    last = visible // rate * rate + i - whole
    return chosen.where(i < whole, last.where(last < visible, -1))
