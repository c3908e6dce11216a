"""Reads the structs, enums, constants and operators that the public C++ headers declare."""

import re
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
BY_HAND = {"TensorView", "Context", "Cublas", "InstructionSet"}

_COMMENT = r"((?:^ *///.*\n)*)"
_PREFACE = r"(?:((?:^// .*\n)+)\n)?"
_BODY = r"\{(?:\n((?s:.*?))^|(.*))\};"  # On many lines, or on one
_TYPE = re.compile(_PREFACE + _COMMENT + r"^(struct|enum class) (\w+)[^{;]*" + _BODY, re.MULTILINE)
_CONSTANT = re.compile(
    _COMMENT + r"^ *(?:inline|static) constexpr (\S+) (k\w+) = ([^;]+);", re.MULTILINE
)
_OPERATOR = re.compile(_COMMENT + r"^void (\w+)\(const (\w+Args)& args,", re.MULTILINE)
_SIZED = re.compile(r"workspace_size\(const (\w+Args)& args,")
_MEMBER = re.compile(r"(?P<type>[\w:<>, &]+?) (?P<name>\w+)(?:\{\}| = (?P<default>[^;]+))?;")
_ENUMERATOR = re.compile(r"(?P<type>)(?P<name>k\w+)(?P<default>),?")


class Member(NamedTuple):
    """A struct's member, an enumerator (whose type is empty), or a constant."""

    type: str
    name: str
    default: str | None
    comment: str


class Type(NamedTuple):
    name: str
    is_enum: bool
    comment: str
    members: list[Member]
    preface: str  # A comment that stands before this type, and also describes those after it


class Operator(NamedTuple):
    """A function that takes a struct of arguments and a context."""

    name: str
    args: str
    comment: str
    has_workspace: bool


class Header(NamedTuple):
    name: str
    comment: str
    constants: list[Member]
    types: list[Type]
    operators: list[Operator]


def _text_of(comment: str) -> str:
    return "\n".join(re.sub(r"^ *///? ?", "", x) for x in comment.splitlines())


def _members_of(body: str, pattern: re.Pattern[str]) -> Iterator[Member]:
    comment = ""
    for line in body.splitlines():
        code, _, after = (x.strip() for x in line.partition("///<"))
        if code.startswith("///"):
            comment += code + "\n"
            continue
        if code and not line.startswith(("  static ", "  [[nodiscard]]", "  }", "    ")):
            if not (found := pattern.fullmatch(code)):
                raise SystemExit(f"tools/fields.py cannot read this member: {code}")
            yield Member(found["type"], found["name"], found["default"], _text_of(comment) or after)
        comment = ""


def _types_of(text: str) -> Iterator[Type]:
    for preface, comment, kind, name, lines, one_line in _TYPE.findall(text):
        if name not in BY_HAND:
            body = lines or one_line.strip().replace(", ", ",\n")
            members = _members_of(body, _MEMBER if kind == "struct" else _ENUMERATOR)
            yield Type(name, kind != "struct", _text_of(comment), list(members), _text_of(preface))


def _read(name: str, text: str) -> Header:
    sized = _SIZED.findall(text)
    return Header(
        name,
        _text_of(text.partition("#pragma once")[0]),
        [Member(t, n, value, _text_of(c)) for c, t, n, value in _CONSTANT.findall(text)],
        list(_types_of(text)),
        [Operator(n, args, _text_of(c), args in sized) for c, n, args in _OPERATOR.findall(text)],
    )


def public_headers() -> list[Header]:
    """Returns the headers, each after those that it includes."""
    texts = {x.stem: x.read_text() for x in sorted((ROOT / "include/latenta").glob("*.hpp"))}
    includes = {name: re.findall(r'#include "latenta/(\w+)', x) for name, x in texts.items()}
    return [_read(x, texts[x]) for x in TopologicalSorter(includes).static_order()]
