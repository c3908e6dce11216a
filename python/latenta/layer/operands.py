"""Weights as a layer's operators take them: tensors, and their roles. See bindings/layer.cpp."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latenta._core.staleness import is_derived
from latenta.backends.operands import projection_of
from latenta.weights.fp8_heads import Fp8Heads
from latenta.weights.indexer import HeadScaling, IndexerWeights, KeyPooling, LayerNorm
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import AnyProjection, Fp8Projection, Projection

PARTS = (
    *("q_down", "q_up", "kv_down", "kv_up", "out", "index_q", "index_k", "index_head_weights"),
    *("q_norm", "kv_norm", "index_norm", "fp8_uk", "fp8_uv", "gate", "sink", "rope_norm"),
    *(
        "head_scaling",
        "index_input_norm",
        "index_head_scaling",
        "index_gates",
        "index_position_bias",
    ),
)
MEMBERS = ("weight", "bias", "scale", "input_scale", "input_offset", "int_bias")


class Operands(NamedTuple):
    tensors: list[Tensor]
    roles: tuple[int, ...]
    derived: tuple[Tensor, ...]  # Those that `refresh` keeps true
    numbers: tuple[Any, ...] = ()  # From `latent_scale` to `index_pairing`
    more: tuple[Any, ...] = ()  # From `more_eps` on, in a layer that needs any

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
    return Operands(tensors, tuple(roles), tuple(x for x in tensors if is_derived(x)))


_known: WeakKeyDictionary[MLAWeights, Operands] = WeakKeyDictionary()


def operands_of(weights: MLAWeights) -> Operands:
    """Weights are frozen, and this lists their own tensors, so it is worked out once for each."""
    if torch.compiler.is_compiling():
        return _operands_of(weights)
    return _known.get(weights) or _known.setdefault(weights, _operands_of(weights))


def _operands_of(weights: MLAWeights) -> Operands:
    names = (*PARTS[:5], "q_norm", "kv_norm", "gate", "rope_norm")
    parts = [(name, getattr(weights, name)) for name in names]
    parts += [as_part("sink", weights.sink), as_part("head_scaling", *weights.head_scaling or ())]
    index_eps, index_pairing, input_norm, turns_last = 0.0, "none", None, False
    if (indexer := weights.indexer) is not None:
        index_eps, index_pairing = indexer.k_norm.eps, indexer.pairing
        input_norm, turns_last = indexer.input_norm, indexer.turns_last
        parts += [(f"index_{name}", part) for name, part in indexer.projections().items()]
        parts += [("index_norm", indexer.k_norm), ("index_input_norm", input_norm)]
        parts.append(as_part("index_head_scaling", *indexer.head_scaling or ()))
        parts.append(as_part("index_position_bias", *(indexer.pooling or ())[1:]))
    epsilons = 0.0 if weights.q_norm is None else weights.q_norm.eps, weights.kv_norm.eps, index_eps
    floats = [float(x) for x in (weights.latent_scale, *epsilons)]
    more_eps = tuple(float(norm.eps) if norm else 0.0 for norm in (weights.rope_norm, input_norm))
    flags = weights.gated_queries, weights.shares_latents, turns_last
    return flatten(parts)._replace(
        numbers=(*floats, weights.pairing, index_pairing),
        more=(more_eps, *flags) if any((*more_eps, *flags)) else (),
    )


def as_part(name: str, weight: Tensor | None = None, bias: Tensor | None = None) -> tuple[str, Any]:
    """One or two tensors, in the roles of a projection's."""
    return name, None if weight is None else Projection(weight, bias)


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

    def rebuilt(kind: Any, name: str, *eps: float) -> Any:
        return kind(parts[name].weight, parts[name].bias, *eps) if name in parts else None

    rope_eps, input_eps = given["more_eps"] or (0.0, 0.0)
    indexer, pooling = None, None
    if "index_gates" in parts:
        pooling = KeyPooling(parts["index_gates"], parts["index_position_bias"].weight)
    if "index_norm" in parts:
        indexer = IndexerWeights(
            k_norm=rebuilt(LayerNorm, "index_norm", given["index_eps"]),
            pairing=given["index_pairing"],
            turns_last=given["index_turns_last"],
            input_norm=rebuilt(LayerNorm, "index_input_norm", input_eps),
            head_scaling=rebuilt(HeadScaling, "index_head_scaling"),
            pooling=pooling,
            **{name: parts[f"index_{name}"] for name in ("q", "k", "head_weights")},
        )
    settings = "heads", "scale", "pairing", "latent_scale", "top_k", "window"
    own: dict[str, Any] = {name: parts.get(name) for name in (*PARTS[:5], "gate")}
    return MLAWeights(
        q_norm=rebuilt(RMSNorm, "q_norm", given["q_eps"]),
        kv_norm=rebuilt(RMSNorm, "kv_norm", given["kv_eps"]),
        rope_norm=rebuilt(RMSNorm, "rope_norm", rope_eps),
        head_scaling=rebuilt(HeadScaling, "head_scaling"),
        sink=sink_of(parts),
        indexer=indexer,
        **own,
        **{name: given[name] for name in (*settings, "gated_queries", "shares_latents")},
    )


def sink_of(parts: dict[str, Any]) -> Tensor | None:
    return parts["sink"].weight if "sink" in parts else None
