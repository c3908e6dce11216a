"""Turns one forward pass of a padded batch into packed batches, once for all layers."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.caches import Rows
from latenta.integrations.transformers.masks import Layout, read_mask
from latenta.layer.batch import Batch
from latenta.models.families import Traits
from latenta.weights.mla import query_scale_of


class Plan(NamedTuple):
    """`cos_sin` has a row for each token, so a pass's `positions` also name its tokens."""

    cos_sin: Tensor
    passes: list[Batch]  # The real tokens, then any padding
    key_places: list[tuple[Tensor, Tensor]]  # Each pass's block table and slots, for an indexer
    slots: Tensor  # [B, keys]: those that the stock model would read, in its order


class Step:
    """What the layers of one forward pass share."""

    def __init__(self, mask: Any = None) -> None:
        self.mask = mask  # The decoder's, if the layers get a placeholder
        self.top_k: int | None = None  # Of the last indexer that ran
        self.ran_eagerly = False  # Whether a layer has, outside any graph
        self.undos: list[Callable[[], object]] = []
        self._plans: dict[Hashable, tuple[Plan, Any]] = {}

    def plan(self, key: Hashable, source: Any, make: Callable[[], Plan]) -> Plan:
        """`source` is the tensor that `make` reads. It is kept, so that its id stays its own."""
        if (key, id(source)) not in self._plans:
            self._plans[key, id(source)] = make(), source
        return self._plans[key, id(source)][0]


class Tokens(NamedTuple):
    """Of a padded batch [B, S]."""

    cos_sin: Tensor  # [1 or B, S, R]
    positions: Tensor | None
    mask: Any
    may_pack: bool  # Whether a jump in position starts a sequence, if there is no mask or cache


def plan_padded(rows: Rows, batch: int, new: int, tokens: Tokens, traits: Traits) -> Plan:
    device = rows.cache.rope.device
    compacted = traits.top_k is not None and indexer_keys.COMPACTED
    may_pack = tokens.may_pack and not rows.kept and not compacted
    mask = tokens.mask.to(device) if isinstance(tokens.mask, Tensor) else tokens.mask
    layout = read_mask(mask, batch, rows.past, new, tokens.positions if may_pack else None)
    scale = query_scale_of(traits.position_scaling, tokens.positions)
    if scale is not None:
        scale = scale.expand(batch, new).flatten()
    arange = partial(torch.arange, device=device)
    slots = arange(batch)[:, None] * rows.capacity + arange(rows.past + new)
    passes = _passes(layout, rows, slots, new, scale)
    places = [(each.block_table, each.slots) for each in passes]
    if compacted and layout.real is not None:
        moved = indexer_keys.key_slots(layout.real, rows.capacity)
        places = [(moved[table], moved[own]) for table, own in places]
    return Plan(tokens.cos_sin.expand(batch, new, -1).flatten(0, 1), passes, places, slots)


def _passes(
    layout: Layout, rows: Rows, slots: Tensor, new: int, scale: Tensor | None
) -> list[Batch]:
    batch, total = slots.shape
    arange = partial(torch.arange, device=rows.cache.latent.device)
    tokens = arange(batch * new)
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
