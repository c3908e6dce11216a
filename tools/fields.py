"""Writes the files that are derived from the structs in the public C++ headers.

Those structs are the one list of each call's fields. Run this after changing one of them. The
results are checked in, so that building the library needs no Python.
"""

import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
HEADERS = ROOT / "include/latenta"
BY_HAND = {"TensorView", "Context", "Cublas", "InstructionSet", "Device"}
NOTICE = "Written by tools/fields.py from the C++ headers. Do not edit it."

_TYPE = re.compile(
    r"((?:^///.*\n)*)^(struct|enum class) (\w+)[^{;]*\{(?:\n((?s:.*?))^|(.*))\};", re.M
)
_MEMBER = re.compile(r"(?P<type>[\w:<>, &]+?) (?P<name>\w+)(?:\{\}| = (?P<default>[^;]+))?;")
_ENUMERATOR = re.compile(r"(?P<type>)(?P<name>k\w+)(?: = (?P<default>\w+))?,?")


class Member(NamedTuple):
    type: str  # Empty for an enumerator
    name: str
    default: str | None
    comment: str


class Type(NamedTuple):
    name: str
    is_enum: bool
    comment: str
    members: list[Member]


def _text_of(comment: str) -> str:
    return "\n".join(x.strip()[4:] for x in comment.splitlines())


def _members_of(body: str, pattern: re.Pattern[str]) -> Iterator[Member]:
    comment = ""
    for line in body.splitlines():
        code, _, after = (x.strip() for x in line.partition("///<"))
        if code.startswith("///"):
            comment += code + "\n"
            continue
        if code and not line.startswith(("  static ", "  [[nodiscard]]", "    ")):
            if not (found := pattern.fullmatch(code)):
                raise SystemExit(f"tools/fields.py cannot read this member: {code}")
            yield Member(*found.group("type", "name", "default"), _text_of(comment) or after)
        comment = ""


def public_types() -> list[Type]:
    """Returns the structs and enums of the headers, each after those that it contains."""
    found: dict[str, Type] = {}
    for header in sorted(HEADERS.glob("*.hpp")):
        for comment, kind, name, body, _ in _TYPE.findall(header.read_text()):
            if name not in BY_HAND:
                members = _members_of(body, _MEMBER if kind == "struct" else _ENUMERATOR)
                found[name] = Type(name, kind != "struct", _text_of(comment), list(members))
    ordered: dict[str, Type] = {}

    def add(name: str) -> None:
        if name in found and name not in ordered:
            for member in found[name].members:
                for word in re.findall(r"\w+", member.type.replace("RowPartList", "RowPart")):
                    add(word)
            ordered[name] = found[name]

    for name in found:
        add(name)
    return list(ordered.values())


def field_list(types: list[Type]) -> str:
    lines = [f"// {NOTICE}", "// clang-format off"]
    for each in types:
        if not each.is_enum:
            names = ", ".join(x.name for x in each.members)
            lines += textwrap.wrap(
                f"LATENTA_FIELDS({each.name}, {names})", 100, subsequent_indent="  "
            )
    return "\n".join(lines) + "\n"


def derived_files() -> dict[Path, str]:
    return {ROOT / "src/api/fields.def": field_list(public_types())}


def main() -> int:
    for path, text in derived_files().items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
