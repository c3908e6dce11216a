"""Flattens a call for `torch.ops.latenta`, which takes only tensors, numbers and strings.

A call is a dict whose keys are the members of its C++ struct. Its description is that dict as JSON.
There, an object with the key "@" stands for an item of one of the lists, or for one of `KINDS`.
"""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor

from latenta._core.staleness import refresh
from latenta._core.types import CompressedQueries, HeadNorm, LayerQueries, Projected
from latenta.cache.entries import EntryLayout
from latenta.cache.paged import LatentCache
from latenta.cache.parts import BytePlace, RowPart
from latenta.cache.segment import Segment
from latenta.weights import compressed, indexer
from latenta.weights.heads import HeadWeights, IndexerSettings
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import AnyProjection

Call = dict[str, Any]
Kind = TypeVar("Kind")

SCHEMA = "(Tensor[] inputs, Tensor(a!)[] results, SymInt[] integers, float[] reals, str call) -> ()"

KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(LatentCache, EntryLayout, RowPart, BytePlace, Segment, HeadNorm, CompressedQueries),
        *(*get_args(AnyProjection), MLAWeights, RMSNorm),
        *(HeadWeights, IndexerSettings, LayerQueries, Projected),
        *(indexer.IndexerWeights, indexer.LayerNorm, indexer.HeadScaling, indexer.KeyPooling),
        *(compressed.CompressedWeights, compressed.CompressorWeights, compressed.Candidates),
        compressed.EntryIndexerWeights,
    )
}
_MEMBERS = {
    name: tuple(x.name for x in fields(kind) if x.init) if is_dataclass(kind) else kind._fields
    for name, kind in KINDS.items()
}


class Flat(NamedTuple):
    """The arguments of `SCHEMA`."""

    inputs: list[Tensor]
    results: list[Tensor]
    integers: list[int]
    reals: list[float]
    call: str


def _kind_of(x: Any) -> str | None:
    if isinstance(x, (float, list)) or type(x) is tuple:
        return None
    if (name := type(x).__name__) in _MEMBERS:
        return name
    bases = [name for name, kind in KINDS.items() if isinstance(x, kind)]
    return bases[0] if bases else None


def _item(flat: Flat, name: str, value: Any) -> str:
    items = getattr(flat, name)
    items.append(value)
    return f'{{"@":"{name}","at":{len(items) - 1}}}'


def _object(flat: Flat, members: Any) -> str:
    return "{" + ",".join([f'"{name}":{_describe(flat, x)}' for name, x in members]) + "}"


def _describe(flat: Flat, x: Any) -> str:
    """Returns `x` as JSON, and adds its tensors and numbers to the lists of `flat`."""
    if x is None:
        return "null"
    if isinstance(x, Tensor):
        for i, result in enumerate(flat.results):
            if x is result:
                return f'{{"@":"results","at":{i}}}'
        refresh(x)
        return _item(flat, "inputs", x)
    if isinstance(x, bool):
        return "true" if x else "false"
    if isinstance(x, (int, torch.SymInt)):
        return _item(flat, "integers", x)
    if isinstance(x, str):
        return f'"{x}"'
    if isinstance(x, torch.dtype):
        return f'{{"@":"dtype","name":"{x}"}}'
    if isinstance(x, dict):
        return _object(flat, x.items())
    if isinstance(x, LatentCache):
        if x._entries is not None:  # torch.compile cannot write through views of other dtypes.
            return _object(flat, [("@", "entries"), ("entries", x._entries)])
        for size in (*x.latent.shape[1:], *x.rope.shape[1:]):
            operator.index(size)  # Inductor loses the open sizes of written views.
    if (name := _kind_of(x)) is not None:
        return _object(flat, [("@", name), *[(y, getattr(x, y)) for y in _MEMBERS[name]]])
    if isinstance(x, (tuple, list, Sequence)):
        return "[" + ",".join([_describe(flat, item) for item in x]) + "]"
    return _item(flat, "reals", float(x))


def flatten(call: Call, results: list[Tensor]) -> Flat:
    """`results` are those tensors of the call that it writes."""
    flat = Flat([], results, [], [], "")
    description = _describe(flat, call)
    return Flat(flat.inputs, results, flat.integers, flat.reals, description)


def unchecked(kind: type[Kind], **members: Any) -> Kind:
    """Returns an instance of a dataclass, without running its checks."""
    instance = object.__new__(kind)
    vars(instance).update(members)
    return instance


def unflatten(flat: Flat) -> Call:
    def rebuilt(members: dict[str, Any]) -> Any:
        if (name := members.pop("@", None)) is None:
            return members
        if "at" in members:
            return getattr(flat, name)[members["at"]]
        if name == "dtype":
            return getattr(torch, members["name"].removeprefix("torch."))
        if name == "entries":
            return LatentCache.from_entries(*members["entries"])
        kind = KINDS[name]
        return kind(**members) if issubclass(kind, tuple) else unchecked(kind, **members)

    call: Call = json.loads(flat.call, object_hook=rebuilt)
    return call


def with_tensors(call: Call, convert: Callable[[Tensor], Tensor]) -> Call:
    """Returns the same call on converted tensors. A tensor that is given twice stays one."""
    flat = flatten(call, [])
    converted = {id(x): convert(x) for x in {id(x): x for x in flat.inputs}.values()}
    return unflatten(flat._replace(inputs=[converted[id(x)] for x in flat.inputs]))


def _named_within(flat: Flat, path: str, x: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(x, list):
        for i, item in enumerate(x):
            yield from _named_within(flat, f"{path}[{i}]", item)
    elif isinstance(x, dict) and x.get("@") in ("inputs", "results"):
        yield path, getattr(flat, x["@"])[x["at"]]
    elif isinstance(x, dict):
        for name, item in x.items():
            yield from _named_within(flat, f"{path}.{name}" if path else name, item)


def named_tensors(flat: Flat) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with a name such as "cache.latent", for errors."""
    return _named_within(flat, "", json.loads(flat.call))
