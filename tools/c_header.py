"""Translates the public C++ headers to C. src/api/convert.hpp follows the same rules."""

import re
import subprocess
import sys
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path

from headers import ROOT, Header, Member, Operator, Type

_SCALARS = {
    "bool": "bool",
    "int": "int32_t",
    "float": "float",
    "double": "double",
    "std::int32_t": "int32_t",
    "std::int64_t": "int64_t",
    "std::size_t": "size_t",
}
_HAND_WRITTEN = {"TensorView": "latenta_tensor", "Context": "latenta_context"}

# An optional of these types is held by value, with what stands for "none". Others are pointers.
_NONE = {"TensorView": "", "std::int64_t": "LATENTA_NONE", "float": "LATENTA_NONE"}


def _snake(name: str) -> str:
    """kFloat8E4M3Fnuz gives float8_e4m3_fnuz, and DType gives dtype."""
    words = r"(?<=[a-z])(?=[A-Z])|(?<=[a-z]\d)(?=[A-Z])|(?<=\d)(?=[A-Z][a-z])"
    return re.sub(words, "_", re.sub(r"^k(?=[A-Z])", "", name)).lower()


def _formatted(code: str) -> str:
    tool = Path(sys.executable).with_name("clang-format")
    command = [tool if tool.exists() else tool.name, f"--assume-filename={ROOT / 'latenta.h'}"]
    return subprocess.check_output(command, input=code, text=True)


class CApi:
    def __init__(self, headers: list[Header]) -> None:
        self._headers = headers
        self._names = dict(_HAND_WRITTEN)  # The C name of each type, enumerator and constant
        for header in headers:
            self._names |= {x.name: f"LATENTA_{_snake(x.name).upper()}" for x in header.constants}
            for each in header.types:
                # In C++, overloading tells the stages of the two layers apart.
                is_stage = header.name == "layer" and each.name.endswith("Args")
                name = f"latenta_{'layer_' * is_stage}{_snake(each.name)}"
                self._names[each.name] = name
                for member in each.members if each.is_enum else []:
                    constant = f"{name}_{_snake(member.name)}".upper()
                    self._names[f"{each.name}::{member.name}"] = constant
                    self._names.setdefault(member.name, constant)

    def header(self) -> str:
        """Returns latenta.h: its hand-written parts, and the declarations between them."""
        first, *others = sorted(self._headers, key=lambda x: x.name != "tensor")
        text = (ROOT / "src/api/latenta.h.in").read_text()
        text = text.replace("@TENSOR_TYPES@", "\n\n".join(self._declarations(first)))
        text = text.replace(
            "@DECLARATIONS@", "\n\n".join(y for x in others for y in self._declarations(x))
        )
        code = "".join(re.sub(r"//.*", "", text).split())
        return _formatted(text.replace("@ABI@", f"0x{zlib.crc32(code.encode()):08X}U"))

    def names(self) -> list[str]:
        """Returns the macro calls that pair each C++ type and operator with its C name.

        A file defines the macros that it needs before it includes them; the others do nothing.
        """
        macros = [f"LATENTA_C_{x}" for x in ("ENUM", "STRUCT", "OPERATOR", "WORKSPACE")]
        calls = [y for x in macros for y in (f"#ifndef {x}", f"#define {x}(...)", "#endif")]
        for each in (y for x in self._headers for y in x.types):
            names = f"{each.name}, {self._names[each.name]}"
            if each.is_enum:
                calls.append(f"LATENTA_C_ENUM({names}, {each.members[-1].name})")
                continue
            references = [x for x in each.members if x.type.endswith("&")]
            bound = "".join(f", .{x.name} = kDefault<{x.type}>" for x in references)
            calls.append(f"LATENTA_C_STRUCT({names}{bound})")
        for operator in (y for x in self._headers for y in x.operators):
            names = f"{operator.args}, {self._function(operator)}"
            calls.append(f"LATENTA_C_OPERATOR({names}, {operator.name})")
            if operator.has_workspace:
                calls.append(f"LATENTA_C_WORKSPACE({names})")
        return calls + [f"#undef {x}" for x in macros]

    def _function(self, operator: Operator) -> str:
        return self._names[operator.args].removesuffix("_args")

    def _comment(self, text: str, mark: str = "///", width: int = 100) -> str:
        """Puts C's names into a comment, and wraps its prose. Indented lines stay as they are."""
        text = re.sub(r"\b\w+(?:::k\w+)?", self._word, text)
        text = re.sub(r"\b([Tt])hrows\sError", lambda x: "Fails" if x[1] == "T" else "fails", text)
        lines = []
        for paragraph in text.split("\n\n") if text else []:
            prose = not paragraph.startswith(" ")
            capacity = width - len(mark) - 1
            lines += [
                *(textwrap.wrap(paragraph, capacity) if prose else paragraph.splitlines()),
                "",
            ]
        return "".join(f"{mark} {x}".rstrip() + "\n" for x in lines[:-1])

    def _word(self, found: re.Match[str]) -> str:
        """At the start of a sentence, a word such as Step is English and not a type."""
        word, before = found[0], found.string[: found.start()].rstrip()
        is_english = word.istitle() and word.isalpha() and before[-1:] in ("", ".")
        return word if is_english else self._names.get(word, word)

    def _declarations(self, header: Header) -> Iterator[str]:
        if header.types and header.comment:
            yield self._comment(header.comment, "//")
        for x in header.constants:
            value = self._comment(x.default or "", "").strip()
            yield f"{self._comment(x.comment)}#define {self._names[x.name]} ({value})"
        for each in header.types:
            if each.preface:
                yield self._comment(each.preface, "//")
            yield self._enum(each) if each.is_enum else self._struct(each)
            yield from (self._operator(x) for x in header.operators if x.args == each.name)

    def _operator(self, operator: Operator) -> str:
        name = self._function(operator)
        inputs = f"const {name}_args* args, const latenta_context* context"
        text = f"{self._comment(operator.comment)}latenta_status {name}({inputs});"
        if operator.has_workspace:
            text += f"\nlatenta_status {name}_workspace_size({inputs}, size_t* bytes);"
        return text

    def _enum(self, enum: Type) -> str:
        values = "".join(
            f"{self._comment(x.comment, width=98)}{self._names[f'{enum.name}::{x.name}']} = {i},\n"
            for i, x in enumerate(enum.members)
        )
        name = self._names[enum.name]
        return f"{self._comment(enum.comment)}typedef int32_t {name};\nenum {{\n{values}}};"

    def _struct(self, struct: Type) -> str:
        name = self._names[struct.name]
        members = "".join(map(self._member, struct.members))
        return (
            f"{self._comment(struct.comment)}typedef struct {name} {{\n"
            f"uint32_t stamp;\n{members}}} {name};\n"
            f"latenta_status {name}_init({name}* target, uint32_t abi);"
        )

    def _member(self, member: Member) -> str:
        declaration, note = self._declaration(member.type, member.name)
        default, comment = member.default or "0", member.comment
        if "NaN" in default:
            note = "" if "required" in comment.lower() else "Required."
        elif default not in ("0", "false"):
            note = f"Default: {re.sub(r'(?<=[0-9])F$', '', default)}."
        if note and comment:
            comment += " " if comment.endswith(".") else ". "
        return f"{self._comment(comment + note, width=98)}{declaration};\n"

    def _declaration(self, kind: str, name: str) -> tuple[str, str]:
        """Returns a member as C declares it, and what its comment must add."""
        if found := re.fullmatch(r"const (\w+)&", kind):
            return f"const {self._type(found[1])}* {name}", ""
        if found := re.fullmatch(r"std::span<const (.+)>", kind):
            return f"struct {{ const {self._type(found[1])}* items; int64_t count; }} {name}", ""
        if kind == "RowPartList":
            items = f"{self._type('RowPart')} items[{self._names['kMostInRow']}]"
            return f"struct {{ {items}; int64_t count; }} {name}", ""
        if found := re.fullmatch(r"std::optional<std::array<(.+), (\d+)>>", kind):
            return f"const {self._type(found[1])}* {name}", f"Optional: {found[2]} of them."
        if found := re.fullmatch(r"std::optional<(.+)>", kind):
            if found[1] not in _NONE:
                return f"const {self._type(found[1])}* {name}", "Optional."
            none = _NONE[found[1]]
            return f"{self._type(found[1])} {name}", f"Default: {none}." if none else "Optional."
        return f"{self._type(kind)} {name}", ""

    def _type(self, kind: str) -> str:
        if name := _SCALARS.get(kind) or self._names.get(kind):
            return name
        raise SystemExit(f"tools/c_header.py and src/api/convert.hpp have no C form of {kind}")
