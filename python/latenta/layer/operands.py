"""Weights as a layer's operators take them: tensors, and their roles. See bindings/layer.cpp."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latenta._core.staleness import is_derived
from latenta.backends.operands import projection_of
from latenta.weights.fp8_heads import Fp8Heads
from latenta.weights.indexer import IndexerWeights, LayerNorm
from latenta.weights.mla import MLAWeights, RMSNorm
from latenta.weights.projections import AnyProjection, Fp8Projection

PARTS = (
    *("q_down", "q_up", "kv_down", "kv_up", "out", "index_q", "index_k", "index_head_weights"),
    *("q_norm", "kv_norm", "index_norm", "fp8_uk", "fp8_uv"),
)
MEMBERS = ("weight", "bias", "scale", "input_scale", "input_offset", "int_bias")


class Operands(NamedTuple):
    tensors: list[Tensor]
    roles: tuple[int, ...]
    derived: tuple[Tensor, ...]  # Those that `refresh` keeps true
    numbers: tuple[Any, ...] = ()  # From `latent_scale` to `index_pairing`

    def with_heads(self, heads: Fp8Heads) -> "Operands":
        more = flatten(
            [("fp8_uk", Fp8Projection(*heads.absorb)), ("fp8_uv", Fp8Projection(*heads.expand))]
        )
        return self._replace(tensors=self.tensors + more.tensors, roles=self.roles + more.roles)


def flatten(parts: Iterable[tuple[str, Any]], names: Sequence[str] = PARTS) -> Operands:
    tensors, roles = [], []
    for name, part in parts:
        for member, tensor in zip(part._fields, part, strict=True) if part is not None else ():
            if isinstance(tensor, Tensor):
                tensors.append(tensor)
                roles.append(len(MEMBERS) * names.index(name) + MEMBERS.index(member))
    derived = () if torch.compiler.is_compiling() else tuple(filter(is_derived, tensors))
    return Operands(tensors, tuple(roles), derived)


_known: WeakKeyDictionary[MLAWeights, Operands] = WeakKeyDictionary()


def operands_of(weights: MLAWeights) -> Operands:
    """Weights are frozen, so this is worked out once for each."""
    if torch.compiler.is_compiling():
        return _operands_of(weights)
    return _known.get(weights) or _known.setdefault(weights, _operands_of(weights))


def _operands_of(weights: MLAWeights) -> Operands:
    names = ("q_down", "q_up", "kv_down", "kv_up", "out", "q_norm", "kv_norm")
    parts = [(name, getattr(weights, name)) for name in names]
    index_eps, index_pairing = 0.0, "none"
    if (indexer := weights.indexer) is not None:
        parts += [(f"index_{name}", part) for name, part in indexer.projections().items()]
        parts.append(("index_norm", indexer.k_norm))
        index_eps, index_pairing = indexer.k_norm.eps, indexer.pairing
    epsilons = 0.0 if weights.q_norm is None else weights.q_norm.eps, weights.kv_norm.eps, index_eps
    floats = [float(x) for x in (weights.latent_scale, *epsilons)]
    return flatten(parts)._replace(numbers=(*floats, weights.pairing, index_pairing))


def parts_of(
    tensors: Sequence[Tensor], roles: Sequence[int], names: Sequence[str] = PARTS
) -> dict[str, AnyProjection]:
    """The way back. A norm comes as a projection too."""
    members: dict[str, list[Any]] = {}
    for tensor, role in zip(tensors, roles, strict=True):
        part, member = divmod(role, len(MEMBERS))
        members.setdefault(names[part], [None] * len(MEMBERS))[member] = tensor
    return {name: projection_of(x[0], x[1], x[2:]) for name, x in members.items()}


def fp8_heads_of(parts: dict[str, Any]) -> Fp8Heads | None:
    return Fp8Heads(parts["fp8_uk"][:2], parts["fp8_uv"][:2]) if "fp8_uk" in parts else None


def weights_of(parts: dict[str, Any], given: dict[str, Any]) -> MLAWeights:
    """From `parts_of`, and the arguments of `mla_layer`."""
    own = {name: parts.get(name) for name in PARTS[:5]}
    for name in ("q", "kv"):
        if (norm := parts.get(f"{name}_norm")) is not None:
            own[f"{name}_norm"] = RMSNorm(norm.weight, norm.bias, given[f"{name}_eps"])
    if (norm := parts.get("index_norm")) is not None:
        own["indexer"] = IndexerWeights(
            k_norm=LayerNorm(norm.weight, norm.bias, given["index_eps"]),
            pairing=given["index_pairing"],
            **{name: parts[f"index_{name}"] for name in ("q", "k", "head_weights")},
        )
    settings = {x: given[x] for x in ("heads", "scale", "pairing", "latent_scale", "top_k")}
    arguments: dict[str, Any] = own | settings
    return MLAWeights(**arguments)
