"""The prefilled sequences of a step. Queries stay where they are, and the latents come to them."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.types import AttentionState, CacheRows
from latenta.cache.paged import LatentCache
from latenta.cache.places import page_of_bytes, stored_bytes
from latenta.context_parallel.batch import GridBatch, padded
from latenta.context_parallel.exchange import Link
from latenta.layer.heads import Heads
from latenta.layer.indexer import best_keys
from latenta.ops.cache import read_cache, slots_of


class Run(NamedTuple):
    """Some keys of each of several sequences that follow each other."""

    first: int  # Among the prefilled sequences
    keys: list[range]

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.keys))]

    def places(self, starts: list[int] | None = None) -> Tensor:
        """Returns the keys' positions on the host, each moved by its sequence's `starts`."""
        shifts = [0] * len(self.keys) if starts is None else starts[self.first :]
        pairs = zip(self.keys, shifts, strict=False)
        return torch.cat([torch.arange(x.start + n, x.stop + n, device="cpu") for x, n in pairs])


def runs_of(keys: list[range], size: int) -> Iterator[Run]:
    """Cuts the keys of all sequences into runs of at most `size`."""
    run, space = Run(0, []), size
    for sequence, left in enumerate(keys):
        if run.keys and not left:
            run.keys.append(left)
        while left:
            if not run.keys:
                run = Run(sequence, [])
            run.keys.append(left[:space])
            left, space = left[space:], space - len(left[:space])
            if space == 0:
                yield run
                run, space = Run(0, []), size
    if run.keys:
        yield run


class Prefill:
    """Computes the values of this rank's prefilled tokens, which follow the decoded ones."""

    def __init__(self, world: Link, batch: GridBatch, heads: Heads) -> None:
        assert batch.prefilled is not None
        self.world, self.shard, self.heads = world, batch.grid.shard, heads
        self.plan, self.device = batch.prefilled, batch.tokens.device
        self.first, top_k = batch.decoded_tokens, heads.weights.top_k
        self.sparse = [i for i, new in enumerate(self.plan.new) if top_k and new.stop > top_k]

    def attend(
        self, cache: LatentCache, fresh: CacheRows | None, chosen: dict[int, Tensor]
    ) -> None:
        """The caches hold all ranks' new keys, and so may `fresh`. `chosen` is `select`'s."""
        plan, heads, skipped = self.plan, self.heads, set(self.sparse)
        rows, window, dtype = slice(self.first, None), heads.weights.window, heads.values.dtype
        total = heads.no_keys(rows)

        def dense(keys: Callable[[range, range], range]) -> Iterator[Run]:
            pairs = enumerate(zip(plan.new, plan.reach, strict=True))
            each = [range(0) if i in skipped else keys(*pair) for i, pair in pairs]
            return runs_of(each, heads.options.context_chunk)

        def seen_from(tokens: range, first: int = 0) -> int:
            return first if window is None else max(tokens.start + 1 - window, first)

        # All ranks have as much to do for an earlier key, so they may wait for each other.
        for run in dense(lambda new, _: range(seen_from(new), new.start)):
            self._add(total, run, _all_rows(self._collected(cache, run), dtype))
        # For a new key they have not, so all of those arrive first. They count as they are stored.
        if fresh is None or cache.latent.dtype != dtype:
            fresh = _all_rows(self._collected(cache, Run(0, plan.new)), dtype)
        ends = accumulate(map(len, plan.new))
        starts = [end - new.stop for end, new in zip(ends, plan.new, strict=True)]
        for run in dense(lambda new, own: range(seen_from(own, new.start), own.stop)):
            at = run.places(starts).to(self.device)
            self._add(total, run, CacheRows(fresh.latent[at], fresh.rope[at]))
        heads.finish(rows, total)
        for i in self.sparse:
            heads.sparse(self.first + plan.offsets[i], self._whole(cache, i), chosen[i])

    def select(self, keys: LatentCache) -> dict[int, Tensor]:
        """Returns the positions that the indexer chooses, for each sparse sequence."""
        queries: Any = self.heads.queries
        q, head_weights = queries.index_q[self.first :], queries.index_weights[self.first :]
        tensor, top_k, chosen = self.plan.places.new_tensor, self.heads.weights.top_k or 0, {}
        for i in self.sparse:
            whole, rows = self._whole(keys, i), slice(*self.plan.offsets[i : i + 2])
            visible, length = self.plan.places[rows] + 1, whole.page_size
            chosen[i] = q.new_empty(len(visible), top_k, dtype=torch.int32)
            step = (whole, tensor([[0]]), tensor([length])), tensor([0, len(visible)]), visible
            best_keys(q[rows], head_weights[rows], *step, length, chosen[i])
        return chosen

    def _add(self, total: AttentionState, run: Run, keys: CacheRows) -> None:
        offsets = self.plan.offsets[run.first : run.first + len(run.keys) + 1]
        rows, tensor = slice(offsets[0], offsets[-1]), self.plan.places.new_tensor
        if rows.start == rows.stop:
            return
        cu_seqlens_q = tensor(offsets) - offsets[0]
        skipped = tensor([x.start for x in run.keys]).repeat_interleave(
            cu_seqlens_q.diff(), output_size=rows.stop - rows.start
        )
        masks = {"visible": self.plan.places[rows] + 1 - skipped}
        if (window := self.heads.weights.window) is not None:
            masks["first_visible"] = (masks["visible"] - min(window, 2**62)).clamp(min=0)
        self.heads.add_expanded(
            AttentionState(total.out[rows], total.lse[rows]),
            slice(self.first + rows.start, self.first + rows.stop),
            keys,
            cu_seqlens_q,
            tensor(run.offsets),
            causal=False,
            **masks,
        )

    def _whole(self, cache: LatentCache, sequence: int) -> LatentCache:
        """A sparse query may choose any key, so its rank needs all of them at once."""
        return self._collected(cache, Run(sequence, [range(self.plan.new[sequence].stop)]))

    def _collected(self, cache: LatentCache, run: Run) -> LatentCache:
        """Returns a run's keys from all shards, in order and as they are stored, on one page."""
        shard, places = self.shard, run.places()
        owners = shard.owner(places)
        counts = owners.bincount(minlength=shard.ranks)
        turns = owners.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[owners]
        own = owners == shard.rank
        offsets = torch.cat([own.new_zeros(1), own]).cumsum(0)[run.offsets]
        slots = slots_of(
            shard.local(places[own]).to(self.device),
            self.plan.block_table[run.first : run.first + len(run.keys)],
            cache.page_size,
            cu_seqlens=offsets.to(self.device),
        )
        most = int(counts.max())
        gathered = self.world.gather(*[padded(x, most) for x in stored_bytes(cache, slots)])
        at = owners.to(self.device), turns.to(self.device)
        return page_of_bytes(cache, [part[at] for part in gathered])


def _all_rows(page: LatentCache, dtype: torch.dtype) -> CacheRows:
    if page.latent.dtype == dtype:
        return CacheRows(page.latent[0], page.rope[0])
    return read_cache(page, torch.arange(page.page_size, device=page.rope.device), out_dtype=dtype)
