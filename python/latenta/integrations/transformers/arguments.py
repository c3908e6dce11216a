"""Reads what transformers hands to an attention module."""

import inspect
from functools import cache
from typing import Any

import torch


@cache
def _remembered_names(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def positional_names(kind: Any) -> tuple[str, ...]:
    return _remembered_names(kind)


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Families order their arguments differently."""
    names = positional_names(type(module)) if args else ()
    return dict(zip(names, args, strict=False), **kwargs)


def cache_in(arguments: dict[str, Any]) -> Any:
    """transformers renamed this argument."""
    past = arguments.get("cache")
    return arguments.get("past_key_values") if past is None else past


def rounds_by_default(module: Any) -> bool:
    """transformers' own attention rounds probabilities to 16 bits; a configuration may opt out."""
    config = getattr(module, "__dict__", {}).get("config")
    return config is None or bool(config.__dict__.get("round_probabilities", True))
