"""Turns one forward pass of a padded batch into packed batches, once for all layers."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers import indexer_keys
from latenta.integrations.transformers.masks import Layout, read_mask
from latenta.integrations.transformers.rows import Rows
from latenta.integrations.transformers.snapshots import Snapshot
from latenta.layer.batch import Batch
from latenta.models.families import Traits
from latenta.weights.mla import query_scale_of

Planned = TypeVar("Planned")


class Plan(NamedTuple):
    """A layer's `cos_sin` has a row for each token, so a pass's `positions` name its tokens."""

    passes: list[Batch]  # The real tokens, then any padding
    key_places: list[tuple[Tensor, Tensor]]  # Each pass's block table and slots, for an indexer
    slots: Tensor  # [B, keys]: those that the stock model would read, in its order


class Step:
    """What the layers of one forward pass share."""

    def __init__(self, mask: Any = None) -> None:
        self.mask = mask  # The decoder's, if the layers get a placeholder
        self.top_k: int | None = None  # Of the last indexer that ran
        self.latents: dict[int, Rows] = {}  # By R, those that later layers share
        self.ran_eagerly = False  # Whether a layer has, outside any graph
        # By the cache's shape: a layer's length and its `Places`, in a step that may be captured
        self.places: dict[Hashable, tuple[Tensor, Any]] = {}
        self._plans: dict[Hashable, tuple[Any, list[Snapshot]]] = {}

    def plan(self, key: Hashable, sources: list[Any], make: Callable[[], Planned]) -> Planned:
        """`sources` are those of a layer's arguments that `make` reads."""
        known = self._plans.get(key)
        if known is None or not all(map(Snapshot.matches, known[1], sources)):
            known = self._plans[key] = make(), [Snapshot(source) for source in sources]
        planned: Planned = known[0]
        return planned


class Tokens(NamedTuple):
    """Of a padded batch [B, S]."""

    positions: Tensor | None
    mask: Any
    may_pack: bool  # Whether a jump in position starts a sequence, if there is no mask or cache


def plan_padded(rows: Rows, batch: int, new: int, tokens: Tokens, traits: Traits) -> Plan:
    device = rows.cache.rope.device
    compacted = traits.top_k is not None and indexer_keys.COMPACTED
    may_pack = tokens.may_pack and not rows.kept and not compacted
    mask = tokens.mask.to(device) if isinstance(tokens.mask, Tensor) else tokens.mask
    if traits.window is not None and isinstance(mask, Tensor):
        if mask.dim() != 2:
            raise UnsupportedError("latenta: a sliding layer's attention_mask must be [B, length]")
        mask = mask[:, rows.forgotten :]
    layout = read_mask(mask, batch, rows.past, new, tokens.positions if may_pack else None)
    scale = query_scale_of(traits.position_scaling, tokens.positions)
    if scale is not None:
        scale = scale.expand(batch, new).flatten()
    arange = partial(torch.arange, device=device)
    slots = arange(batch)[:, None] * rows.capacity + arange(rows.past + new)
    passes = _passes(layout, rows, slots, new, scale, traits.window)
    places = [(each.block_table, each.slots) for each in passes]
    if traits.features.index_pooling is not None:  # Each row of the batch is a page.
        firsts = (each.positions[each.cu_seqlens_q[:-1], None] for each in passes)
        places = [(x // new, each.slots) for x, each in zip(firsts, passes, strict=True)]
    elif compacted and layout.real is not None:
        moved = indexer_keys.key_slots(layout.real, rows.capacity)
        places = [(moved[table], moved[own]) for table, own in places]
    return Plan(passes, places, slots)


def _passes(
    layout: Layout, rows: Rows, slots: Tensor, new: int, scale: Tensor | None, window: int | None
) -> list[Batch]:
    batch, total = slots.shape
    arange = partial(torch.arange, device=rows.cache.latent.device)
    tokens = arange(batch * new)
    if layout.real is None and layout.starts is None:
        lengths, news = [total] * batch, [new] * batch
        return [
            Batch.build(slots, lengths, 1, new_tokens=news, positions=tokens, query_scale=scale)
        ]

    # A row's real tokens are a sequence, unless several are packed there. A run of padding sees
    # the real tokens before it, as in the stock model, but joins no sequence.
    real = torch.ones_like(slots, dtype=torch.bool) if layout.real is None else layout.real
    fresh, counts = real[:, rows.past :], pad(real.cumsum(1), (1, 0))
    opens = fresh.diff(prepend=~fresh[:, :1]) & (~fresh | (fresh.cumsum(1) == 1))
    if layout.starts is not None:
        opens = opens | layout.starts
    if window is not None:  # It counts columns, so past padding each token has its own keys.
        opens = opens | ~fresh | (real[:, 1:] & ~real[:, :-1] & (counts[:, 1:-1] > 0)).any()
    real_first = slots.gather(1, (~real).argsort(dim=1, stable=True))

    passes = []
    for is_real in (True, False):
        if not len(taken := tokens[fresh.flatten() == is_real]):
            continue
        firsts = opens.flatten()[taken].nonzero()[:, 0]
        sizes = firsts.diff(append=firsts.new_tensor([len(taken)]))
        row, column = taken[firsts] // new, taken[firsts] % new + rows.past
        ends = counts[row, column] + sizes * is_real
        begins = torch.zeros_like(ends)
        if layout.starts is not None and layout.starts.any():
            begins = column
        elif window is not None:
            begins = counts[row, (column + 1 - window).clamp(min=0)]
        seq_lens = ends - begins
        places = (begins[:, None] + arange(int(seq_lens.max()))).clamp(max=total - 1)
        passes.append(
            Batch.build(
                real_first[row[:, None], places],
                seq_lens,
                1,
                new_tokens=sizes,
                positions=taken,
                query_scale=None if scale is None else scale[taken],
                slots=None if is_real else slots[:, rows.past :].flatten()[taken],
            )
        )
    return passes
