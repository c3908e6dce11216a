"""The weights of one attention layer of DeepSeek-V4 or V4.1."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from latenta._core.arguments import (
    VALUE_DTYPES,
    allow,
    require,
    require_callable,
    require_dtype,
    require_number,
    require_one_device,
    require_size,
)
from latenta._core.staleness import refresh
from latenta._core.types import HeadNorm
from latenta.weights import quantization
from latenta.weights.following import Source
from latenta.weights.parts import check_dense
from latenta.weights.projections import (
    AnyProjection,
    Projection,
    check_form,
    mapped,
    shape_of,
)


class CompressorWeights(NamedTuple):
    """As `compress` takes them; n is 2 with `overlap`, else 1."""

    values: AnyProjection  # [n * D, X]
    gates: AnyProjection | None  # Likewise; None if an entry is one token
    position_bias: Tensor | None  # [rate, n * D]
    norm: HeadNorm  # [D]
    overlap: bool = False


class EntryIndexerWeights(NamedTuple):
    """I heads of width W. With neither `compressor` nor `k`, an earlier layer caches the keys."""

    q: AnyProjection  # [I * W, Q]
    head_weights: AnyProjection  # [I, X]
    compressor: CompressorWeights | None = None
    k: AnyProjection | None = None  # [W, D], of the layer's entries before they are turned
    k_norm: HeadNorm | None = None


class Candidates(NamedTuple):
    """The layer that `picks` keeps each token's newest block of entries and its best ones. The
    indexers of later layers choose only among those."""

    block_size: int
    blocks: int
    picks: bool = False


_LEAVES = Tensor, HeadNorm, *get_args(AnyProjection)
_QUANTISED = ("q_down", "q_up", "kv", "out_down", "out_up", "indexer.q")  # As in published files


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompressedWeights:
    """X is the hidden width, Q the query rank, and D the width of a head and of a cached row."""

    heads: int
    scale: float  # Of the softmax
    window: int
    kv: AnyProjection  # [D, X]
    kv_norm: HeadNorm
    rate: int = 0  # Tokens in an entry; 0 in a layer that sees only its window
    compressor: CompressorWeights | None = None  # Without one, an earlier layer caches the entries
    q_down: AnyProjection  # [Q, X]
    q_norm: HeadNorm
    q_up: AnyProjection  # [H * D, Q]
    head_eps: float | None = None  # If set, each query head gets a norm without a weight
    top_k: int | None = None  # A sparse layer sees so many entries
    indexer: EntryIndexerWeights | None = None  # Without one, it takes an earlier layer's choice
    candidates: Candidates | None = None
    sink: Tensor  # [H], float32
    groups: int
    out_down: AnyProjection  # [G * O, H * D / G]. Its input is never quantised.
    out_up: AnyProjection  # [X, G * O]
    source: Source | None = field(default=None, init=False)  # Set by `from_module`

    def __post_init__(self) -> None:
        op = "CompressedWeights"
        require_size(op, 1, heads=self.heads, window=self.window, groups=self.groups)
        require_size(op, 0, rate=self.rate)
        require_number(op, "scale", self.scale)
        require(op, Tensor, sink=self.sink)
        if self.head_eps is not None:
            require_number(op, "head_eps", self.head_eps, 0)
        if self.top_k is not None:
            require_size(op, 1, top_k=self.top_k)
        allow(op, EntryIndexerWeights, indexer=self.indexer)
        allow(op, Candidates, candidates=self.candidates)
        if self.candidates is not None:
            size, blocks, picks = self.candidates
            require_size(op, 1, **{"candidates.block_size": size, "candidates.blocks": blocks})
            require(op, bool, **{"candidates.picks": picks})
        tensors: dict[str, Tensor | None] = {"sink": self.sink}
        norms: dict[str, Any] = {"q_norm": self.q_norm, "kv_norm": self.kv_norm}
        matrices = {name: getattr(self, name) for name in _QUANTISED[:5]}
        compressors = {"compressor": self.compressor}
        if (indexer := self.indexer) is not None:
            compressors["indexer.compressor"] = indexer.compressor
            matrices |= {"indexer.q": indexer.q, "indexer.head_weights": indexer.head_weights}
            if indexer.k is not None or indexer.k_norm is not None:
                matrices["indexer.k"], norms["indexer.k_norm"] = indexer.k, indexer.k_norm
        allow(op, CompressorWeights, **compressors)
        for name, each in compressors.items():
            if each is not None:
                matrices[f"{name}.values"], norms[f"{name}.norm"] = each.values, each.norm
                matrices |= {} if each.gates is None else {f"{name}.gates": each.gates}
                tensors[f"{name}.position_bias"] = each.position_bias
                require(op, bool, **{f"{name}.overlap": each.overlap})
        require(op, HeadNorm, **norms)
        for name, matrix in matrices.items():
            check_form(op, name, matrix)
            tensors[f"{name}.weight"] = matrix.weight
            if isinstance(matrix, Projection):
                require_dtype(op, VALUE_DTYPES, **{f"{name}.weight": matrix.weight})
        for name, norm in norms.items():
            tensors[f"{name}.weight"] = norm.weight
            require_number(op, f"{name}.eps", norm.eps, 0)
            require_number(op, f"{name}.offset", norm.offset)
            if norm.offset != 0:
                raise ValueError(f"{op}: {name} must have no offset, got {norm.offset}")
        require_one_device(op, **tensors)
        if self.rate == 0 and (self.compressor or self.indexer or self.top_k):
            raise ValueError(f"{op}: rate must be at least 1 with a compressor or top_k, got 0")
        for name, matrix in matrices.items():
            check_dense(op, name, matrix.weight)
            if "compressor" in name and (inputs := shape_of(matrix)[1]) != self.hidden_dim:
                raise ValueError(
                    f"{op}: {name} must have kv's {self.hidden_dim} inputs, got {inputs}"
                )

    @classmethod
    def from_module(cls, attention: torch.nn.Module) -> CompressedWeights:
        """Views of the parameters of transformers' `DeepseekV4Attention`; fp8 stays fp8.

        A `CompressedAttention` made from them reads the module again at each call.
        """
        require("CompressedWeights.from_module", torch.nn.Module, attention=attention)
        from latenta.models.deepseek_v4 import compressed_weights_of_module

        return compressed_weights_of_module(attention)

    @property
    def dtype(self) -> torch.dtype:
        """Of the plain projections. Without any, it is bfloat16, and any activations will do."""
        return self.kv.weight.dtype if isinstance(self.kv, Projection) else torch.bfloat16

    @property
    def hidden_dim(self) -> int:
        return shape_of(self.kv)[1]

    @property
    def head_dim(self) -> int:
        return shape_of(self.kv)[0]

    @property
    def index_dim(self) -> int:
        """W; 0 without an indexer."""
        if self.indexer is None:
            return 0
        return shape_of(self.indexer.q)[0] // max(shape_of(self.indexer.head_weights)[0], 1)

    def parts(self) -> dict[str, Any]:
        """Each projection, norm and other tensor, by a name such as "indexer.compressor.gates"."""
        return dict(_parts("", self._members()))

    def _members(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self) if x.init}

    def matrices(self) -> dict[str, AnyProjection]:
        """A prepared layer calls this at each step, so it does not walk through `parts`."""
        found: dict[str, AnyProjection | None] = {"kv": self.kv}
        found |= _matrices_of("compressor", self.compressor)
        found |= {"q_down": self.q_down, "q_up": self.q_up}
        if (indexer := self.indexer) is not None:
            found |= {"indexer.q": indexer.q, "indexer.head_weights": indexer.head_weights}
            found |= _matrices_of("indexer.compressor", indexer.compressor)
            found["indexer.k"] = indexer.k
        found |= {"out_down": self.out_down, "out_up": self.out_up}
        return {name: x for name, x in found.items() if x is not None}

    def may_pack(self, name: str) -> bool:
        """Each group takes its own rows of `out_down`, which must then be whole panels."""
        is_whole = shape_of(self.out_down)[0] % (64 * self.groups) == 0
        return name != "out_down" or (is_whole and self.out_down.weight.dtype != torch.int8)

    def with_parts(self, parts: Mapping[str, Any]) -> CompressedWeights:
        def rebuilt(name: str, old: Any) -> Any:
            if name in parts or not isinstance(old, CompressorWeights | EntryIndexerWeights):
                return parts.get(name, old)
            return type(old)(*(rebuilt(f"{name}.{x}", y) for x, y in old._asdict().items()))

        return replace(self, **{name: rebuilt(name, x) for name, x in self._members().items()})

    def map(self, convert: Callable[[Tensor], Tensor]) -> CompressedWeights:
        """The same layer with every tensor converted; codes, scales and sink keep their dtypes."""
        require_callable("CompressedWeights.map", "convert", convert)

        def one(part: Any) -> Any:
            if isinstance(part, HeadNorm):
                return part if part.weight is None else part._replace(weight=convert(part.weight))
            return convert(part) if isinstance(part, Tensor) else mapped(part, convert)

        refresh(self.sink)
        parts = {name: one(part) for name, part in self.parts().items()}
        if parts["sink"].dtype != self.sink.dtype:
            parts["sink"] = self.sink.to(parts["sink"].device)
        return self.with_parts(parts)

    def quantize(self, form: str) -> CompressedWeights:
        """The same layer in "fp8" or "int8", but for its compressors and head weights."""
        op = "CompressedWeights.quantize"
        if form not in ("fp8", "int8"):
            raise ValueError(f"{op}: form must be 'fp8' or 'int8', got {form!r}")
        return self.with_parts(
            {
                name: quantization.in_form(op, name, part, form)
                for name, part in self.matrices().items()
                if name in _QUANTISED and isinstance(part, Projection)
            }
        )

    def __repr__(self) -> str:
        return (
            f"CompressedWeights(hidden={self.hidden_dim}, heads={self.heads}, "
            f"head={self.head_dim}, window={self.window}, rate={self.rate}, top_k={self.top_k})"
        )


def _matrices_of(name: str, each: CompressorWeights | None) -> dict[str, AnyProjection | None]:
    return {} if each is None else {f"{name}.values": each.values, f"{name}.gates": each.gates}


def _parts(prefix: str, members: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, member in members.items():
        if isinstance(member, (CompressorWeights, EntryIndexerWeights)):
            yield from _parts(f"{prefix}{name}.", member._asdict())
        elif isinstance(member, _LEAVES):
            yield prefix + name, member
