"""The prefilled sequences of a step. Queries stay where they are, and the latents come to them."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from latenta._core.types import AttentionState, CacheRows
from latenta.cache.paged import LatentCache
from latenta.cache.places import page_of_bytes, stored_bytes
from latenta.context_parallel.batch import GridBatch, padded
from latenta.context_parallel.exchange import Link
from latenta.layer import indexer
from latenta.layer.heads import SPARSE_CHUNK, Heads
from latenta.ops.attention import merge_states
from latenta.ops.cache import read_cache, slots_of
from latenta.ops.sparse import index_scores, sparse_mla, topk_indices


class Run(NamedTuple):
    """Some keys of each of several sequences that follow each other."""

    first: int  # Among the prefilled sequences
    keys: list[range]

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.keys))]

    def places(self, starts: list[int] | None = None) -> Tensor:
        """On the host: positions in the sequences, each moved by its sequence's `starts`."""
        shifts = [0] * len(self.keys) if starts is None else starts[self.first :]
        pairs = zip(self.keys, shifts, strict=False)
        return torch.cat([torch.arange(x.start + n, x.stop + n, device="cpu") for x, n in pairs])


def runs_of(keys: list[range], size: int) -> Iterator[Run]:
    """Cuts the keys of all sequences into runs of at most `size`."""
    run, room = Run(0, []), size
    for sequence, left in enumerate(keys):
        if run.keys and not left:
            run.keys.append(left)
        while left:
            if not run.keys:
                run = Run(sequence, [])
            run.keys.append(left[:room])
            left, room = left[room:], room - len(left[:room])
            if room == 0:
                yield run
                run, room = Run(0, []), size
    if run.keys:
        yield run


class Prefill:
    """Its methods take and give the rows of this rank's prefilled tokens."""

    def __init__(self, world: Link, batch: GridBatch, heads: Heads) -> None:
        assert batch.prefilled is not None
        self.world, self.shard, self.heads = world, batch.grid.shard, heads
        self.plan, self.device = batch.prefilled, batch.tokens.device
        top_k = heads.weights.top_k
        self.sparse = [i for i, new in enumerate(self.plan.new) if top_k and new.stop > top_k]

    def attend(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        cache: LatentCache,
        fresh: CacheRows,
        chosen: dict[int, Tensor],
    ) -> Tensor:
        """`fresh` has all ranks' new keys, which the caches hold too. `chosen` is `select`'s."""
        plan, chunk, skipped = self.plan, self.heads.options.context_chunk, set(self.sparse)
        shape = q_nope.shape[:2]
        total = AttentionState(
            q_nope.new_zeros(*shape, self.heads.weights.value_dim, dtype=torch.float32),
            q_nope.new_full(shape, -torch.inf, dtype=torch.float32),
        )

        def dense(keys: Callable[[int], range]) -> Iterator[Run]:
            each = [range(0) if i in skipped else keys(i) for i in range(len(plan.new))]
            return runs_of(each, chunk)

        # All ranks have as much to do for an earlier key, so they may wait for each other.
        for run in dense(lambda i: range(plan.new[i].start)):
            self._add(
                total, q_nope, q_rope, run, _all_rows(self._collected(cache, run), q_nope.dtype)
            )
        # For a new key they have not, so all of those arrive first.
        if cache.latent.dtype != q_nope.dtype:  # They count as they were stored, as on one rank.
            fresh = _all_rows(self._collected(cache, Run(0, plan.new)), q_nope.dtype)
        ends = accumulate(map(len, plan.new))
        starts = [end - new.stop for end, new in zip(ends, plan.new, strict=True)]
        for run in dense(lambda i: range(plan.new[i].start, plan.reach[i])):
            at = run.places(starts).to(self.device)
            self._add(total, q_nope, q_rope, run, CacheRows(fresh.latent[at], fresh.rope[at]))

        values = total.out.to(q_nope.dtype)
        for i in self.sparse:
            whole = self._whole(cache, i)
            for rows, places in self._chunks(i, SPARSE_CHUNK):
                q = self.heads.into_latent(q_nope[rows]), q_rope[rows]
                state = sparse_mla(*q, whole, chosen[i][places], **self.heads.softmax)
                values[rows] = self.heads.out_of_latent(state.out)
        return values

    def select(self, q: Tensor, head_weights: Tensor, keys: LatentCache) -> dict[int, Tensor]:
        """The positions that the indexer chooses, for each sparse sequence."""
        top_k, chosen = self.heads.weights.top_k, {}
        assert top_k is not None
        for i in self.sparse:
            whole, offsets = self._whole(keys, i), self.plan.offsets
            chosen[i] = q.new_empty(offsets[i + 1] - offsets[i], top_k, dtype=torch.int32)
            for rows, places in self._chunks(i, max(indexer.CHUNK_SCORES // whole.page_size, 1)):
                visible = self.plan.places[rows] + 1
                scores = index_scores(
                    q[rows],
                    head_weights[rows],
                    whole,
                    visible.new_zeros(1, 1),
                    visible[-1:],
                    cu_seqlens_q=visible.new_tensor([0, len(visible)]),
                    causal=False,
                )
                topk_indices(scores, visible, top_k, out=chosen[i][places])
        return chosen

    def _chunks(self, sequence: int, size: int) -> Iterator[tuple[slice, slice]]:
        """Of this rank's tokens of a sequence: counted among all its tokens, and among these."""
        first, end = self.plan.offsets[sequence : sequence + 2]
        for start in range(first, end, size):
            stop = min(start + size, end)
            yield slice(start, stop), slice(start - first, stop - first)

    def _add(
        self, total: AttentionState, q_nope: Tensor, q_rope: Tensor, run: Run, keys: CacheRows
    ) -> None:
        offsets = self.plan.offsets[run.first : run.first + len(run.keys) + 1]
        rows, tensor = slice(offsets[0], offsets[-1]), self.plan.places.new_tensor
        if rows.start == rows.stop:
            return
        cu_seqlens_q = tensor(offsets) - offsets[0]
        skipped = tensor([x.start for x in run.keys]).repeat_interleave(
            cu_seqlens_q.diff(), output_size=rows.stop - rows.start
        )
        state = self.heads.attend_expanded(
            q_nope[rows],
            q_rope[rows],
            keys,
            cu_seqlens_q,
            tensor(run.offsets),
            causal=False,
            visible=self.plan.places[rows] + 1 - skipped,
            out_dtype=torch.float32,
        )
        out, lse = total.out[rows], total.lse[rows]
        merge_states([out, state.out], [lse, state.lse], out=out, lse=lse)

    def _whole(self, cache: LatentCache, sequence: int) -> LatentCache:
        """A sparse query may choose any key, so its rank needs all of them at once."""
        return self._collected(cache, Run(sequence, [range(self.plan.new[sequence].stop)]))

    def _collected(self, cache: LatentCache, run: Run) -> LatentCache:
        """A run's keys from all shards, in order and as they are stored, on one page."""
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
