"""For the few methods of low classes that a higher layer carries out.

`MLAWeights.from_module` is one: only `models` knows transformers' modules. Importing latenta
loads every provider.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PROVIDED: dict[str, Callable[..., Any]] = {}


def provide(function: Function) -> Function:
    PROVIDED[function.__name__] = function
    return function
