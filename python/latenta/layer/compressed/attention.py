"""One attention layer of DeepSeek-V4 or V4.1, over paged caches."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import allow, require, require_choice, require_value_dtype
from latenta.cache.entries import QUANTS
from latenta.cache.paged import LatentCache, versioned_zeros
from latenta.cache.parts import FORMATS
from latenta.cache.rings import with_backup
from latenta.layer.compressed.pages import CompressedAllocator
from latenta.layer.compressed.stages import carried_rows, run_layer
from latenta.layer.compressed.step import CompressedBatch, CompressedCaches
from latenta.layer.history import start_progress
from latenta.layer.options import Options
from latenta.layer.shell import Shell
from latenta.weights.compressed import CompressedWeights, CompressorWeights
from latenta.weights.projections import shape_of


class CompressedAttention(Shell[CompressedWeights]):
    """From hidden states [T, X] to attention's projected output [T, X], caching the new tokens.

    A batch may mix prefill, chunked prefill and decode. The keywords are those of `MLAAttention`.
    """

    _op = "CompressedAttention"

    def __init__(
        self,
        weights: CompressedWeights,
        *,
        round_probabilities: bool = False,
        batch_invariant: bool = False,
        prepare: bool = False,
    ) -> None:
        options = Options(round_probabilities=round_probabilities, batch_invariant=batch_invariant)
        super().__init__(CompressedWeights, weights, options, prepare)

    def forward(
        self, hidden: Tensor, cos_sin: Tensor, caches: CompressedCaches, batch: CompressedBatch
    ) -> Tensor:
        """`cos_sin` [P, R] rotates the queries, the window, the entries and the output alike."""
        return self._run(hidden, getattr(caches, "window", None), (cos_sin, caches, batch))

    def _step(self, *step: Any) -> Tensor:
        return run_layer(*step, options=self.options)

    def allocate_caches(
        self,
        allocator: CompressedAllocator,
        *,
        format: str | None = None,
        entry_format: str | None = None,
        key_format: str | None = None,
        dtype: torch.dtype | None = None,
        shared: CompressedCaches | None = None,
    ) -> CompressedCaches:
        """Caches of zeros for this layer, on the pages that `allocator` lends.

        Args:
            format: Of the window, and by default of the entries: "fp8", "int8", or one of
                FlashMLA's, as `LatentCache.from_parts` names them. By default rows are plain.
            key_format: The same, for an indexer's keys.
            dtype: Of the caches; by default that of plain weights, or else bfloat16.
            shared: The caches of the earlier layer whose entries or index keys this one reads.
        """
        op, weights, indexer = (
            "CompressedAttention.allocate_caches",
            self.weights,
            self.weights.indexer,
        )
        require(op, CompressedAllocator, allocator=allocator)
        allow(op, CompressedCaches, shared=shared)
        size, window_size, _, draft = allocator.geometry
        if weights.rate and size % weights.rate:
            raise ValueError(
                f"{op}: allocator must have pages that {weights.rate} divides, got {size}"
            )
        dtype = weights.dtype if dtype is None else dtype
        require_value_dtype(op, "dtype", dtype)
        for name, given in (("format", format), ("entry_format", entry_format)):
            require_choice(op, name, given, (None, *QUANTS, *_formats_of(weights.head_dim)))
        key_formats = () if indexer is None else _formats_of(weights.index_dim)
        require_choice(op, "key_format", key_format, (None, *QUANTS, *key_formats))
        rows = partial(_rows, dtype, weights.sink.device)

        def own_or_shared(name: str, is_own: bool, *shape: Any) -> LatentCache:
            if is_own:
                return rows(allocator.pages, size // weights.rate, *shape)
            found: LatentCache | None = getattr(shared, name, None)
            if found is None:
                raise ValueError(
                    f"{op}: shared must have the {name}, which this layer does not make"
                )
            return found

        def state(each: CompressorWeights | None) -> Tensor | None:
            if each is None or not (carried := carried_rows(each, weights.rate)):
                return None
            shape = allocator.sequences, carried + draft, 2 * shape_of(each.values)[0]
            return with_backup(weights.sink.new_zeros(shape, dtype=torch.float32))

        entries = keys = None
        if weights.rate:
            is_own = weights.compressor is not None
            entries = own_or_shared("entries", is_own, weights.head_dim, entry_format or format)
        if indexer is not None:
            is_own = indexer.compressor is not None or indexer.k is not None
            keys = own_or_shared("keys", is_own, weights.index_dim, key_format)
        window = rows(allocator.window_pages, window_size, weights.head_dim, format)
        states = state(weights.compressor), state(indexer and indexer.compressor)
        history = allocator._entries._history
        start_progress(window, history.identity, history.batches - 1)
        return CompressedCaches(window, entries, keys, *states)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "switches" in state:  # Version 0.2.0 stored its two options so.
            rounds, invariant = state.pop("switches")
            state["options"] = Options(round_probabilities=rounds, batch_invariant=invariant)
        super().__setstate__(state)


def _formats_of(width: int) -> list[str]:
    return [name for name, parts in FORMATS.items() if sum(x.width for x in parts) == width]


def _rows(
    dtype: torch.dtype,
    device: torch.device,
    pages: int,
    size: int,
    width: int,
    format: Any,
) -> LatentCache:
    if format is None or format in QUANTS:
        like: dict[str, Any] = {"dtype": dtype, "device": device, "quant": format}
        return LatentCache.allocate(pages, size, latent_dim=width, rope_dim=0, **like)
    tensor = versioned_zeros(pages, size, int(format[:3]), dtype=torch.uint8, device=device)
    return LatentCache.from_parts(tensor, format, dtype=dtype)
