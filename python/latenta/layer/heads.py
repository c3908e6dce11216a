"""The parts of the attend stage that do not depend on where keys are stored.

`layer/attend.py` runs them over one cache, and context parallelism over the caches of all ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latenta._core.types import AttentionState, CacheRows, LayerQueries
from latenta.cache.paged import LatentCache
from latenta.layer.options import Options
from latenta.ops.attention import merge_states, varlen_attention
from latenta.ops.bmm import bmm_transpose_fp8
from latenta.ops.project import project_heads
from latenta.ops.sparse import sparse_mla
from latenta.weights.heads import StageWeights

# A sparse prefill takes this many tokens into the latent space at once.
SPARSE_CHUNK = 256


class Heads:
    """One layer's queries in one step. `rows` are some of their tokens."""

    def __init__(self, weights: StageWeights, options: Options, queries: LayerQueries) -> None:
        self.weights, self.options, self.queries = weights, options, queries
        self.softmax: dict[str, Any] = {"scale": weights.scale, **options.switches}
        self.values = queries.q.new_empty(*queries.q.shape[:2], weights.value_dim)

    def in_latent_space(self, rows: slice, attend: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Sets the rows' values from `attend(q_latent, q_rope)`, which returns [rows, H, C]."""
        weights, fp8, q = self.weights, self.options.fp8_heads, self.queries.q[rows]
        nope, end = weights.nope_dim, weights.nope_dim + weights.value_dim
        if not self.queries.absorbed and fp8 is not None:
            q = bmm_transpose_fp8(q, *fp8.absorb)
        elif not self.queries.absorbed:
            q = project_heads(q, weights.kv_up, range(nope), True)
        out = attend(q, self.queries.q_rope[rows])
        if fp8 is not None:
            self.values[rows] = bmm_transpose_fp8(out, *fp8.expand)
        else:
            self.values[rows] = project_heads(out, weights.kv_up, range(nope, end), False)

    def sparse(
        self, first: int, cache: LatentCache, slots: Tensor, counts: Tensor | None = None
    ) -> None:
        """Sets the values of the tokens from `first` on, which have chosen `slots` [T, top_k]."""
        for start in range(0, len(slots), SPARSE_CHUNK):
            own = slice(start, min(start + SPARSE_CHUNK, len(slots)))

            def attend(q: Tensor, q_rope: Tensor, own: slice = own) -> Tensor:
                more = {
                    "counts": None if counts is None else counts[own],
                    "lse": False,
                    **self.softmax,
                }
                return sparse_mla(q, q_rope, cache, slots[own], sink=self.weights.sink, **more).out

            self.in_latent_space(slice(first + own.start, first + own.stop), attend)

    def expanded(
        self, rows: slice, keys: CacheRows, offsets: Tensor, key_offsets: Tensor, **more: Any
    ) -> AttentionState:
        """Attends to `keys`, expanded for each head. `more` goes to `varlen_attention`."""
        weights, (q, q_rope, *_) = self.weights, self.queries
        outputs = range(len(weights.kv_up.weight))
        both = project_heads(keys.latent[:, None], weights.kv_up, outputs, False)
        k, v = both[:, 0].unflatten(1, (weights.heads, -1)).tensor_split([weights.nope_dim], 2)
        more |= {name: x for name, x in self.softmax.items() if name != "integer_products"}
        more |= {"q_rope": q_rope[rows], "k_rope": keys.rope[:, None], "window": weights.window}
        return varlen_attention(q[rows], k, v, offsets, key_offsets, **more)

    def no_keys(self, rows: slice) -> AttentionState:
        """Returns a state to which `add_expanded` adds one chunk of keys after another."""
        shape = self.values[rows].shape
        out = self.values.new_zeros(shape, dtype=torch.float32)
        return AttentionState(out, out.new_full(shape[:2], -torch.inf))

    def add_expanded(self, total: AttentionState, *args: Any, **more: Any) -> None:
        """Merges `expanded(*args, **more)` into `total`."""
        state = self.expanded(*args, out_dtype=torch.float32, **more)
        merge_states(*zip(total, state, strict=True), out=total.out, lse=total.lse)

    def finish(self, rows: slice, total: AttentionState) -> None:
        """Sets the rows' values from the state of all their keys. The sink joins it here, once."""
        if (sink := self.weights.sink) is not None:
            total = merge_states([total.out], [total.lse], sink=sink)
        self.values[rows] = total.out

    def gated_values(self) -> Tensor:
        gates = self.queries.gates
        return self.values if gates is None else self.values.mul_(gates.float().sigmoid())
