"""The copies of its matrices that a caller may ask an enabled model to run on."""

from typing import Any
from weakref import WeakKeyDictionary

from latenta.layer.options import Options
from latenta.weights.prepared import PreparedWeights, Weights

# By attention module. They are not kept on the module, as its copies would take them along.
PREPARED: WeakKeyDictionary[Any, PreparedWeights[Any]] = WeakKeyDictionary()


def as_asked(attention: Any, options: Options, weights: Weights) -> Weights:
    """`weights` have just been read from `attention`. By default a step runs on those."""
    if not options.prepare and options.weight_quant is None:
        return weights
    if attention not in PREPARED:
        PREPARED[attention] = PreparedWeights(weights, options.weight_quant)
    prepared: Weights = PREPARED[attention].follow(weights)
    return prepared
