"""Turns one forward pass of a padded batch into packed batches, once for all layers."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.batch import Batch
from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.arguments import angle_table
from latenta.integrations.transformers.caches import Rows
from latenta.integrations.transformers.masks import Layout, read_mask
from latenta.weights import MLAWeights


class Plan(NamedTuple):
    """`cos_sin` has a row for each token, so a pass's `positions` also name its tokens."""

    cos_sin: Tensor
    passes: list[Batch]  # The real tokens, then any padding
    key_places: list[tuple[Tensor, Tensor]]  # Each pass's block table and slots, for an indexer


class Step:
    def __init__(self, mask: Any, *, from_decoder: bool) -> None:
        self._mask = mask
        self._from_decoder = from_decoder
        self._plans: dict[tuple[int, int, torch.device], Plan] = {}

    def plan(
        self, rows: Rows, hidden: Tensor, weights: MLAWeights, arguments: dict[str, Any]
    ) -> Plan:
        key = rows.capacity, rows.past, hidden.device
        if key not in self._plans:
            batch, new = hidden.shape[:2]
            positions = arguments.get("position_ids")
            compacted = weights.top_k is not None and indexer_keys.COMPACTED
            may_pack = self._from_decoder and not rows.kept and not compacted
            mask = self._mask.to(hidden.device) if isinstance(self._mask, Tensor) else self._mask
            layout = read_mask(mask, batch, rows.past, new, positions if may_pack else None)
            scale = weights.query_scale(positions)
            if scale is not None:
                scale = scale.expand(batch, new).flatten()
            cos_sin = (
                angle_table(arguments["position_embeddings"]).expand(batch, new, -1).flatten(0, 1)
            )
            passes = _passes(layout, rows, batch, new, scale)
            places = [(each.block_table, each.slots) for each in passes]
            if compacted and layout.real is not None:
                moved = indexer_keys.key_slots(layout.real, rows.capacity)
                places = [(moved[table], moved[slots]) for table, slots in places]
            self._plans[key] = Plan(cos_sin, passes, places)
        return self._plans[key]


def _passes(layout: Layout, rows: Rows, batch: int, new: int, scale: Tensor | None) -> list[Batch]:
    total = rows.past + new
    arange = partial(torch.arange, device=rows.cache.latent.device)
    tokens = arange(batch * new)
    slots = arange(batch)[:, None] * rows.capacity + arange(total)
    if layout.real is None and layout.starts is None:
        lengths, counts = [total] * batch, [new] * batch
        return [
            Batch.build(slots, lengths, 1, new_tokens=counts, positions=tokens, query_scale=scale)
        ]

    # Each run of real tokens is a sequence: the real tokens of its row, up to the run's end. A run
    # of padding sees the real tokens before it, as in the stock model, but joins no sequence.
    real = torch.ones_like(slots, dtype=torch.bool) if layout.real is None else layout.real
    fresh = real[:, rows.past :]
    opens = fresh.diff(prepend=~fresh[:, :1])
    if layout.starts is not None:
        opens = opens | layout.starts
    firsts = opens.flatten().nonzero()[:, 0]
    sizes = firsts.diff(append=firsts.new_tensor([batch * new]))
    row, column = firsts // new, firsts % new + rows.past
    ends = real.cumsum(1)[row, column + sizes - 1]
    begins = torch.zeros_like(ends)
    if layout.starts is not None and layout.starts.any():
        begins = column
    real_first = slots.gather(1, (~real).argsort(dim=1, stable=True))

    passes = []
    for is_real in (True, False):
        runs = real[row, column] == is_real
        if not runs.any():
            continue
        seq_lens = (ends - begins)[runs]
        places = (begins[runs, None] + arange(int(seq_lens.max()))).clamp(max=total - 1)
        taken = tokens[fresh.flatten() == is_real]
        passes.append(
            Batch.build(
                real_first[row[runs, None], places],
                seq_lens,
                1,
                new_tokens=sizes[runs],
                positions=taken,
                query_scale=None if scale is None else scale[taken],
                slots=None if is_real else slots[:, rows.past :].flatten()[taken],
            )
        )
    return passes
