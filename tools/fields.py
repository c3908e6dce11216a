"""Writes the files that are derived from the structs in the public C++ headers.

Those structs are the one list of each call's fields. Run this after changing one of them. The
results are checked in, so that building the library needs no Python. With --check, it writes
nothing, and fails if a file is stale.
"""

import re
import sys
import textwrap
from pathlib import Path

from c_header import CApi
from headers import ROOT, Type, public_headers

NOTICE = "// Written by tools/fields.py from the C++ headers. Do not edit it."


def in_order_of_use(types: list[Type]) -> list[Type]:
    """Returns the types, each after those that it contains."""
    found = {x.name: x for x in types}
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


def macro_calls(calls: list[str]) -> str:
    lines = (y for x in calls for y in textwrap.wrap(x, 100, subsequent_indent="  "))
    return "\n".join([NOTICE, "// clang-format off", *lines]) + "\n"


def derived_files() -> dict[Path, str]:
    headers = public_headers()
    types = in_order_of_use([y for x in sorted(headers) for y in x.types])
    fields = [
        f"LATENTA_FIELDS({x.name}, {', '.join(y.name for y in x.members)})"
        for x in types
        if not x.is_enum
    ]
    c_api = CApi(headers)
    return {
        ROOT / "src/api/fields.def": macro_calls(fields),
        ROOT / "src/api/c_names.def": macro_calls(c_api.names()),
        ROOT / "include/latenta/latenta.h": f"{NOTICE}\n//\n{c_api.header()}",
    }


def main() -> int:
    stale = {x: y for x, y in derived_files().items() if not x.exists() or x.read_text() != y}
    if "--check" in sys.argv[1:]:
        for path in stale:
            print(f"{path.relative_to(ROOT)} is stale: run tools/fields.py")
        return 1 if stale else 0
    for path, text in stale.items():
        path.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
