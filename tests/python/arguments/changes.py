"""Ways to change one argument of a valid call."""

import sys
from dataclasses import fields, is_dataclass
from math import inf, nan
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What a change is. A call must refuse the first kind, and name the argument. It may take the
# second, or else names the argument. The third is at most wrong beside another argument, which the
# refusal may name instead. The last keeps the values, so a call that takes it keeps its result.
WRONG, ODD, RELATIVE, EQUAL = "wrong", "odd", "relative", "equal"


class Change(NamedTuple):
    label: str
    value: Any
    kind: str


def _plain(kind, *values):
    return [Change(repr(value)[:24], value, kind) for value in values]


INTEGERS = [
    *_plain(WRONG, True, 2.0, nan, 2**64),
    *_plain(ODD, -1, -(2**63), 2**40, sys.maxsize),
    *_plain(RELATIVE, 0, 3),
]
FLOATS = [*_plain(WRONG, True, nan, inf, -inf, 10**400), *_plain(ODD, -1.0, 0)]
BOOLS = _plain(WRONG, 1, 0, 2.0)


def _of_tensor(x, generator):
    def pick(count):
        return int(torch.randint(count, (), generator=generator))

    changes = [
        *_plain(WRONG, True, [[1], []]),
        Change("an array", torch.zeros(x.shape).numpy(), WRONG),
        Change("sparse", torch.zeros(x.shape).to_sparse(), WRONG),
        Change("complex", torch.zeros(x.shape, dtype=torch.complex64), ODD),
        Change("bool", torch.ones(x.shape, dtype=torch.bool), RELATIVE),
        Change("on meta", x.to("meta"), ODD),
        Change("one axis more", x[None], ODD),
        Change("no axis", x.new_zeros(()), ODD),
    ]
    if x.is_floating_point() and x.itemsize > 1:
        changes.append(Change("float64", x.double(), EQUAL))
        other = torch.float16 if x.dtype == torch.float32 else torch.float32
        changes += [Change(str(to), x.to(to), RELATIVE) for to in (other, torch.int32)]
    elif x.dtype in (torch.int32, torch.int64):
        other = torch.int32 if x.dtype == torch.int64 else torch.int64
        changes += [Change(str(other), x.to(other), RELATIVE), Change("float", x.float(), ODD)]
        for value in (-7, torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max) * bool(x.numel()):
            changed = x.flatten().clone()
            changed[pick(x.numel())] = value
            changes.append(Change(f"an entry of {value}", changed.view(x.shape), RELATIVE))
    else:
        changes.append(Change("float", x.float(), RELATIVE))
    if x.dim() and x.numel():
        changes.append(Change("one axis fewer", x[0], ODD))
        changes.append(Change("every other", torch.stack([x, x], -1)[..., 0], EQUAL))
        for axis in sorted({0, pick(x.dim()), x.dim() - 1}):
            changes += [
                Change(f"axis {axis} shorter", x.narrow(axis, 1, x.shape[axis] - 1), RELATIVE),
                Change(f"axis {axis} longer", torch.cat([x, x], axis), RELATIVE),
                Change(f"axis {axis} empty", x.narrow(axis, 0, 0), RELATIVE),
            ]
    return changes


def _of_none(annotation):
    """For an argument that the valid call leaves out."""
    kinds = annotation.replace("<class '", "").replace("'>", "").split(" | ")
    for name, changes in (("bool", BOOLS), ("float", FLOATS), ("int", INTEGERS)):
        if name in kinds:
            return changes
    return [*_plain(WRONG, True, 7.0), Change("a stray tensor", torch.ones([2] * 7), RELATIVE)]


def changes_of(value, annotation, generator):
    """Yields the names on the way to each changed member, and the change of the whole value."""
    own = [Change("an object", object(), WRONG)]
    if not isinstance(value, Path):  # In place of a folder, a word would be looked up on the hub.
        own.append(Change("a word", "word", WRONG))
    if value is None:
        own += _of_none(annotation)
    else:
        own.append(Change("None", None, RELATIVE))
    if isinstance(value, Tensor):
        own += _of_tensor(value, generator)
    elif isinstance(value, int | float):
        own += {bool: BOOLS, int: INTEGERS, float: FLOATS}[type(value)]
    elif value is not None:
        own += [*_plain(WRONG, True, nan, [[]]), Change("a tensor", torch.ones(2, 2), WRONG)]
    yield from (((), change) for change in own)
    for name, member, annotation, rebuilt in _members(value):
        for path, change in changes_of(member, annotation, generator):
            yield (name, *path), change._replace(value=rebuilt(change.value))


def _members(value):
    if hasattr(value, "_fields"):
        for name, member in value._asdict().items():
            annotation = type(value).__annotations__[name]
            text = str(getattr(annotation, "__forward_arg__", annotation))
            yield name, member, text, lambda x, name=name: value._replace(**{name: x})
    elif isinstance(value, list | tuple) and value:
        yield "", value[-1], "", lambda x: type(value)([*value[:-1], x])
        if len(value) > 1:
            yield "", value[0], "", lambda x: type(value)([x, *value[1:]])
    elif isinstance(value, dict) and value and all(type(x) is int for x in value.values()):
        *_, key = value
        yield "", value[key], "", lambda x: value | {key: x}


def contents_of(value):
    """Yields the value and all that it holds."""
    yield value
    if isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        members = value
    elif is_dataclass(value) and not isinstance(value, type):
        members = [getattr(value, x.name) for x in fields(value) if x.repr]
    elif "Allocator" in type(value).__name__ or "Pages" in type(value).__name__:
        members = [x for name, x in vars(value).items() if name != "grid"]
    else:
        members = ()
    for member in members:
        yield from contents_of(member)
