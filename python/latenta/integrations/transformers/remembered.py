"""A module's weights, put together once and again only when the module has changed."""

from typing import Any, NamedTuple

from latenta.integrations.transformers.passes import Layer, assembled
from latenta.integrations.transformers.swap import MEMORIES
from latenta.weights.mla import MLAWeights
from latenta.weights.prepared import PreparedWeights


class _Memory(NamedTuple):
    key: tuple[Any, ...]
    tensors: list[Any]  # Kept, so that their ids stay their own
    weights: MLAWeights
    prepared: PreparedWeights | None


def weights_for(attention: Any, layer: Layer) -> MLAWeights:
    tensors, quant = list(layer.tensors.values()), layer.options.weight_quant
    prepare = layer.options.prepare or quant is not None
    key = layer.traits, prepare, quant, [(id(x), x.data_ptr()) for x in tensors]
    memory: _Memory | None = MEMORIES.get(attention)
    if memory is None or memory.key != key:
        weights = assembled(layer)
        prepared = PreparedWeights(weights, quant) if prepare else None
        memory = MEMORIES[attention] = _Memory(key, tensors, weights, prepared)
    return memory.weights if memory.prepared is None else memory.prepared.current()
