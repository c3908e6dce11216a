"""Attention for a layer whose `kv_b_proj` must be called, so that no query can be absorbed."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from latenta._core.types import LayerQueries
from latenta.cache.paged import LatentCache
from latenta.layer import stages
from latenta.layer.batch import Batch
from latenta.layer.indexer import Keys
from latenta.layer.options import Options
from latenta.ops.cache import read_cache
from latenta.weights.heads import HeadWeights
from latenta.weights.projections import Projection


class Expanded:
    """Holds each head's keys and values for `slots` [B, keys], which are all that a step reads.

    A head's key and value, side by side, are the latent of a layer of one head whose `kv_up` is the
    identity. So the attend stage runs once for each head, with a page for each row.
    """

    def __init__(
        self, expand: Callable[[Tensor], Tensor], heads: int, cache: LatentCache, slots: Tensor
    ) -> None:
        self.slots = slots.flatten()
        self.sorted, self.order = self.slots.sort()
        latent, self.rope = read_cache(cache, self.slots)
        both = expand(latent.view(len(slots), 1, -1, cache.latent_dim)).to(latent.dtype)
        self.both = both.reshape(len(latent), heads, -1).contiguous()

    def _rows_of(self, slots: Tensor) -> Tensor:
        """A slot that the step does not read gets any row."""
        found = torch.searchsorted(self.sorted, slots.contiguous()).clamp(max=len(self.order) - 1)
        return self.order[found].where(slots >= 0, -1)

    def attend(
        self,
        weights: HeadWeights,
        queries: LayerQueries,
        batch: Batch,
        keys: Keys | None,
        options: Options,
    ) -> Tensor:
        size, top_k, device = batch.page_size, weights.top_k or 0, self.both.device
        table = batch.block_table[..., None] * size + torch.arange(size, device=device)
        places = {
            "block_table": self._rows_of(table.flatten(1)),
            "slots": self._rows_of(batch.slots),
        }
        own = replace(batch, page_size=1, selections={}, **places)  # type: ignore[arg-type]
        if keys is None and top_k in batch.selections:
            own.selections[top_k] = self._rows_of(batch.selections[top_k])
        identity = torch.eye(self.both.shape[2], dtype=self.both.dtype, device=device)
        one, values = replace(weights, kv_up=Projection(identity), heads=1), []
        options, chooses = options._replace(integer_products=False), keys is not None
        for head in (slice(h, h + 1) for h in range(weights.heads)):
            one.sink = None if weights.sink is None else weights.sink[head]
            gates = None if queries.gates is None else queries.gates[:, head]
            q = LayerQueries(queries.q[:, head], queries.q_rope[:, head], gates=gates)
            if keys is not None:
                q = q._replace(index_q=queries.index_q, index_weights=queries.index_weights)
            cache = LatentCache(self.both[:, head], self.rope[:, None])
            values.append(stages.attend(one, q, cache, own, keys, options))
            one.indexer = keys = None  # The other heads take the first one's choice.
        if chooses and (rows := own.selections.get(top_k)) is not None:
            batch.selections[top_k] = self.slots[rows].where(rows >= 0, -1)
        return torch.cat(values, 1)
