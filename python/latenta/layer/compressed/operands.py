"""Compressed weights as the operators take them, and back. See bindings/compressed.cpp."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latenta._core.staleness import refresh
from latenta._core.types import HeadNorm
from latenta.layer.operands import Operands, flatten, parts_of
from latenta.weights.compressed import (
    Candidates,
    CompressedWeights,
    CompressorWeights,
    EntryIndexerWeights,
)
from latenta.weights.projections import Projection

_COMPRESSORS = ("compressor", "indexer.compressor")
_PARTS = (
    *("q_down", "q_norm", "q_up", "kv", "kv_norm", "sink", "out_down", "out_up"),
    *("indexer.q", "indexer.head_weights", "indexer.k", "indexer.k_norm"),
    *(f"{x}.{y}" for x in _COMPRESSORS for y in ("values", "gates", "position_bias", "norm")),
)

_known: WeakKeyDictionary[CompressedWeights, Operands] = WeakKeyDictionary()


def arguments_of(weights: CompressedWeights) -> tuple[Any, ...]:
    if torch.compiler.is_compiling():
        operands = _operands_of(weights)
    else:
        operands = _known.get(weights) or _known.setdefault(weights, _operands_of(weights))
    refresh(*operands.derived)
    return operands.tensors, operands.roles, *operands.numbers


def _operands_of(weights: CompressedWeights) -> Operands:
    parts, own = weights.parts(), weights.compressor
    keys = weights.indexer and weights.indexer.compressor
    key_norm = keys.norm if keys else parts.get("indexer.k_norm")
    norms = weights.q_norm, weights.kv_norm, own and own.norm, key_norm
    numbers = (
        *(weights.heads, weights.groups, weights.window, weights.rate, weights.top_k),
        float(weights.scale),
        None if weights.head_eps is None else float(weights.head_eps),
        tuple(float(norm.eps) if norm else 0.0 for norm in norms),
        *(bool(each and each.overlap) for each in (own, keys)),
        *(weights.candidates or Candidates(0, 0)),
    )
    named = [(name, Projection(x) if isinstance(x, Tensor) else x) for name, x in parts.items()]
    return flatten(named, _PARTS)._replace(numbers=numbers)


def weights_of(given: dict[str, Any]) -> CompressedWeights:
    parts: dict[str, Any] = parts_of(given["weights"], given["roles"], _PARTS)

    def tensor(name: str) -> Any:
        return parts[name].weight if name in parts else None

    def norm(name: str, place: int) -> HeadNorm:
        return HeadNorm(tensor(name), given["epsilons"][place])

    def compressor(name: str, place: int, overlap: str) -> CompressorWeights | None:
        if f"{name}.values" not in parts:
            return None
        return CompressorWeights(
            parts[f"{name}.values"],
            parts.get(f"{name}.gates"),
            tensor(f"{name}.position_bias"),
            norm(f"{name}.norm", place),
            given[overlap],
        )

    indexer = None
    if "indexer.q" in parts:
        k = parts.get("indexer.k")
        keys = compressor(_COMPRESSORS[1], 3, "key_overlap"), k, k and norm("indexer.k_norm", 3)
        indexer = EntryIndexerWeights(parts["indexer.q"], parts["indexer.head_weights"], *keys)
    numbers = ("heads", "groups", "window", "rate", "top_k", "scale", "head_eps")
    return CompressedWeights(
        **{name: given[name] for name in numbers},
        **{name: parts[name] for name in ("q_down", "q_up", "kv", "out_down", "out_up")},
        q_norm=norm("q_norm", 0),
        kv_norm=norm("kv_norm", 1),
        sink=tensor("sink"),
        compressor=compressor(_COMPRESSORS[0], 2, "overlap"),
        indexer=indexer,
        candidates=Candidates(*map(given.__getitem__, Candidates._fields))
        if given["blocks"]
        else None,
    )
