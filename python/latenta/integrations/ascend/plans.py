"""Every layer of a step makes the same call on other tensors, so its checks are made once."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Plan = TypeVar("Plan")
MOST = 32  # Plans that a function keeps


def by_signature(make: Callable[..., Plan]) -> Callable[..., Plan]:
    """`make` takes a tensor first. Of its tensors it must read no value, and keep none.

    Only plans for the CPU are kept: a captured graph would point to the tensors that another holds.
    """
    plans: dict[tuple[Any, ...], Plan] = {}

    def planned(*args: Any) -> Plan:
        if torch.compiler.is_compiling() or not getattr(args[0], "is_cpu", False):
            return make(*args)
        key = tuple(
            [
                (x.shape, x.stride(), x.dtype)
                if isinstance(x, Tensor)
                else tuple(x)
                if type(x) is list
                else x
                for x in args
            ]
        )
        try:
            return plans[key]
        except KeyError:
            if len(plans) >= MOST:
                plans.clear()
        except TypeError:  # `make` names the argument that cannot be hashed, if it is wrong.
            return make(*args)
        plan = plans[key] = make(*args)
        return plan

    return planned
