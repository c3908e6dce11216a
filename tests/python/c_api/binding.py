"""A ctypes binding of liblatenta.so, made from the installed latenta.h alone, as bindgen would."""

import ctypes
import re
from pathlib import Path

import torch

import latenta

HEADER = re.sub(r"//.*", "", Path(latenta.get_include(), "latenta/latenta.h").read_text())
ABI = int(re.search(r"#define LATENTA_ABI (\w+)U", HEADER)[1], 16)
CONSTANTS = {
    name: int(value) for name, value in re.findall(r"LATENTA_(\w+) [=(] ?(\d+)[,)]", HEADER)
}
STATUS_NAMES = {v: k for k, v in CONSTANTS.items() if k == "OK" or k.startswith("ERROR_")}
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)

TYPES = {
    "void": None,
    "bool": ctypes.c_bool,
    "char": ctypes.c_char,
    "float": ctypes.c_float,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "latenta_task": TASK,
    "latenta_error_flag": None,
}
for enum in re.findall(r"typedef int32_t (\w+);", HEADER):
    TYPES[enum] = type(enum, (ctypes.c_int32,), {})


def type_of(text):
    kind = TYPES[text.replace("const ", "").strip(" *")]
    for _ in range(text.count("*")):
        special = {None: ctypes.c_void_p, ctypes.c_char: ctypes.c_char_p}
        kind = special.get(kind) or ctypes.POINTER(kind)
    return kind


def parameters_of(text):
    return [type_of(x.strip().rpartition(" ")[0]) for x in text.split(",") if x != "void"]


def struct_of(name, body):
    fields = []
    for inner, member in re.findall(r"\s*(?:struct \{(.*?)\} )?([^;]+);", body, re.DOTALL):
        if inner:
            fields.append((member, struct_of("", inner)))
        elif found := re.fullmatch(r"(.+) \(\*(\w+)\)\((.*)\)", member, re.DOTALL):
            fields.append((found[2], ctypes.CFUNCTYPE(type_of(found[1]), *parameters_of(found[3]))))
        elif found := re.fullmatch(r"(.+) (\w+)\[LATENTA_(\w+)\]", member):
            fields.append((found[2], type_of(found[1]) * CONSTANTS[found[3]]))
        else:
            kind, _, field = member.rpartition(" ")
            fields.append((field, type_of(kind)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\n\} \1;", HEADER, re.DOTALL):
    TYPES[struct] = struct_of(struct, body)

LIBRARY = ctypes.CDLL(latenta.get_library())
FUNCTIONS = {}
for result, name, given in re.findall(r"^([\w *]+) latenta_(\w+)\(([^)]*)\);", HEADER, re.M):
    FUNCTIONS[name] = getattr(LIBRARY, f"latenta_{name}")
    FUNCTIONS[name].restype, FUNCTIONS[name].argtypes = type_of(result), parameters_of(given)


class CError(Exception):
    """Its text is the name of a status, and then the last error."""


def call(name, *arguments):
    if status := FUNCTIONS[name](*arguments).value:
        raise CError(f"{STATUS_NAMES[status]}: {FUNCTIONS['last_error']().decode()}")


def int64s(values):
    return (ctypes.c_int64 * len(values))(*values)


def constant(enum, value):
    word = str(value).removeprefix("torch.").removesuffix("fnu").removesuffix("fn")
    return CONSTANTS[f"{enum.removeprefix('latenta_')}_{word}".upper()]


def tensor(x):
    dtype = constant("dtype", x.dtype)
    view = FUNCTIONS["strided"](x.data_ptr(), dtype, x.ndim, int64s(x.shape), int64s(x.stride()))
    view.owner = x
    return view


def new(name, source=None, /, **members):
    """Initialises a struct, and sets the members that `source` or the keywords have."""
    struct = TYPES[f"latenta_{name}"]()
    call(f"{name}_init", struct, ABI)
    struct.owners = source, members
    if source is not None:
        _fill(struct, source)
    _fill(struct, members)
    return struct


def _fill(struct, source):
    kinds = dict(struct._fields_)
    if not isinstance(source, dict):
        source = {name: getattr(source, name, None) for name in kinds}
    for name, value in source.items():
        if value is None:
            continue
        kind, member = kinds[name], getattr(struct, name)
        if hasattr(kind, "items"):
            member.count = len(value)
            items = dict(kind._fields_)["items"]
            array = items if issubclass(items, ctypes.Array) else items._type_ * len(value)
            member.items = array(*(_convert(items._type_, x) for x in value))
        elif kind is ctypes.POINTER(ctypes.c_int64):
            setattr(struct, name, int64s(value))
        elif hasattr(kind, "contents"):
            setattr(struct, name, ctypes.pointer(_convert(kind._type_, value)))
        elif kind.__name__ == "":
            _fill(member, value)
        else:
            setattr(struct, name, _convert(kind, value))


def _convert(kind, value):
    if isinstance(value, kind):
        return value
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if issubclass(kind, ctypes.Structure):
        return new(kind.__name__.removeprefix("latenta_"), value)
    if kind.__name__.startswith("latenta_") and not isinstance(value, int):
        return constant(kind.__name__, value)
    return kind(value) if callable(value) else value


def run(op, context=None, /, **members):
    """Calls an operator with a workspace of exactly the size that it asks for, full of NaN."""
    args, context = new(f"{op}_args", **members), new("context", context)
    if f"{op}_workspace_size" in FUNCTIONS and not context.allocate:
        size = ctypes.c_size_t()
        call(f"{op}_workspace_size", args, context, size)
        workspace = torch.full((size.value,), 255, dtype=torch.uint8)
        context.workspace, context.workspace_bytes = workspace.data_ptr(), size.value
    call(op, args, context)
