"""What an enabled model keeps of its weights between steps."""

from typing import Any
from weakref import WeakKeyDictionary

from latenta.layer.options import Options
from latenta.weights.following import Reading
from latenta.weights.prepared import PreparedWeights

# These are by module, and not on it, as its copies would take them along.
QUANTISED: WeakKeyDictionary[Any, dict[str, tuple[object, Any]]] = WeakKeyDictionary()
PREPARED: WeakKeyDictionary[Any, PreparedWeights[Any]] = WeakKeyDictionary()
_VIEWS: WeakKeyDictionary[Any, tuple[object, WeakKeyDictionary[Any, Any]]] = WeakKeyDictionary()


def step_weights(attention: Any, reading: Reading, past: Any, options: Options) -> Any:
    """Returns views of what `attention` holds now, or the copy that `options` ask for."""
    weights = _views(attention, reading, past)
    if not options.prepare and options.weight_quant is None:
        return weights
    if attention not in PREPARED:
        PREPARED[attention] = PreparedWeights(weights, options.weight_quant)
    return PREPARED[attention].follow(weights)


def forget(module: Any) -> None:
    for table in (QUANTISED, PREPARED, _VIEWS):
        table.pop(module, None)


def _views(attention: Any, reading: Reading, past: Any) -> Any:
    """The steps on one cache share their views for as long as the module is unchanged.

    The views go when the cache does, so they do not hold the memory of a model that has moved.
    """
    if not hasattr(past, "__weakref__") or type(past).__hash__ is None:
        return reading.weights()
    state, known = reading.state(), _VIEWS.get(attention)
    if known is None or known[0] != state:
        known = _VIEWS[attention] = state, WeakKeyDictionary()
    return known[1].get(past) or known[1].setdefault(past, reading.weights())
