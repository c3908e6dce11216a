"""A module's weights, put together once and again only when the module has changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from latenta.integrations.transformers.swap import MEMORIES
from latenta.layer.options import Options
from latenta.weights.prepared import PreparedWeights, Weights


class _Memory(NamedTuple):
    key: tuple[Any, ...]
    tensors: list[Tensor]  # Kept, so that their ids stay their own
    weights: Any
    prepared: PreparedWeights[Any] | None


def remembered(
    attention: Any,
    options: Options,
    numbers: Any,
    tensors: list[Tensor],
    make: Callable[[], Weights],
) -> Weights:
    """`make` reads the module's `numbers` and `tensors`."""
    quant = options.weight_quant
    prepare = options.prepare or quant is not None
    key = numbers, prepare, quant, [(id(x), x.data_ptr()) for x in tensors]
    memory: _Memory | None = MEMORIES.get(attention)
    if memory is None or memory.key != key:
        made = make()
        prepared = PreparedWeights(made, quant) if prepare else None
        memory = MEMORIES[attention] = _Memory(key, tensors, made, prepared)
    weights: Weights = memory.weights if memory.prepared is None else memory.prepared.current()
    return weights
