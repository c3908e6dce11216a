"""Changes each argument of each public call in turn.

The call must give a sound result, or raise a ValueError or TypeError that names the argument and
leave every tensor and allocator as it was.
"""

import inspect
import re
from types import ModuleType

import pytest
import torch

import latenta
from arguments import model_cases, vendor_cases  # noqa: F401 - they add their cases
from arguments.cases import CASES
from arguments.changes import EQUAL, ODD, RELATIVE, WRONG, changes_of, contents_of
from latenta.integrations import aiter, ascend, deep_gemm, flash_mla

pytestmark = pytest.mark.usefixtures("no_grad", "group_of_one")

# What only latenta itself calls or fills in, and the manual leaves out
INTERNAL = {
    *(f"{x}Weights.{y}" for x in ("MLA", "Compressed") for y in ("may_pack", "with_parts")),
    "PreparedWeights.follow",
    "PreparedWeights.is_of",
    *(f"context_parallel.GridBatch{x}" for x in ("", ".begin", ".all_prefilled")),
}


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        x
        for x in parameters
        if x.kind < x.VAR_KEYWORD and x.kind != x.VAR_POSITIONAL and x.name != "self"
    ]


def public_callables(module, prefix=""):
    """`latenta.reference` is left out, as its functions are definitions and check nothing."""
    for name in module.__all__:
        item = getattr(module, name)
        if isinstance(item, ModuleType):
            if item is not latenta.reference:
                yield from public_callables(item, f"{prefix}{name}.")
        elif callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
            yield prefix + name, item
            for member, method in inspect.getmembers(item, inspect.isroutine):
                if (
                    not member.startswith("_")
                    and (getattr(method, "__module__", "") or "").startswith("latenta")
                    and inspect.isclass(item)
                ):
                    yield f"{prefix}{name}.{member}", method


def test_every_public_call_has_a_case():
    public = dict(public_callables(latenta))
    for module in (aiter, ascend, deep_gemm, flash_mla):
        public |= public_callables(module, module.__name__.rpartition(".")[2] + ".")
    # A record's members are changed where a call takes it. These records are only results.
    records = {latenta.AttentionState, latenta.CacheRows, latenta.InstructionSet, latenta.Queries}
    for builders in CASES.values():
        records |= {
            type(x)
            for build in builders
            for x in contents_of(build().arguments)
            if hasattr(x, "_fields")
        }
    needed = {name for name, x in public.items() if x not in records and parameters_of(x)}
    assert needed - INTERNAL == set(CASES)
    assert needed >= INTERNAL


def tensors_in(value):
    return [
        x
        for x in contents_of(value)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta
    ]


def state_of(value):
    def bytes_of(x):
        return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy().tobytes()

    return [x for x in contents_of(value) if type(x) in (int, str)], [
        *map(bytes_of, tensors_in(value))
    ]


def outcome_of(case, arguments):
    result = case.function(**arguments)
    return case.then(result) if case.then else result


def fault_of_result(result, expected, kind):
    if kind == WRONG:
        return "it was accepted"
    values = [x.float() for x in tensors_in(result) if x.is_floating_point()]
    if any(x.isnan().any() for x in values):
        return "the result has NaN"
    if kind == EQUAL and not all(
        torch.allclose(x, y.float(), 0.02, 0.02) for x, y in zip(values, expected, strict=True)
    ):
        return "the result changed"
    return None


def fault_of_error(error, names):
    if not isinstance(error, ValueError | TypeError | latenta.OutOfPagesError):
        return f"{type(error).__name__}: {error}"
    text = re.fullmatch(r"[\w.]+: (.*)", str(error), re.DOTALL)
    if not text or not any(
        re.search(rf"(?<![a-zA-Z]){name}(?![a-zA-Z])", text[1]) for name in names
    ):
        return f"the message does not name it: {error}"
    return None


def faults_of(build):
    case, generator = build(), torch.Generator().manual_seed(0)
    expected = [
        x.clone() for x in tensors_in(outcome_of(case, case.arguments)) if x.is_floating_point()
    ]
    parameters = [x for x in parameters_of(case.function) if not x.name.startswith("_")]
    every = [x.name for x in parameters]
    every += [name for x in contents_of(case.arguments) for name in getattr(x, "_fields", ())]
    if case.then:  # A new object may be sound, and yet not fit the call that uses it.
        every += "batch", "hidden", "allocator", "shared", "cos_sin", "plan"
    case = build()
    for parameter in parameters:
        name, value = parameter.name, build().arguments.get(parameter.name, parameter.default)
        if (case.only and name not in case.only) or repr(value) == "<factory>":
            continue
        for path, change in changes_of(value, str(parameter.annotation), generator):
            arguments = case.arguments | {name: change.value}
            before, kind = state_of([arguments, case.state]), change.kind
            try:
                result = outcome_of(case, arguments)
            except Exception as error:
                names = every if kind == RELATIVE else [name, *filter(None, path)]
                is_missing = name in case.free and isinstance(error, OSError)  # A file of that name
                fault = None if is_missing else fault_of_error(error, names)
                if not case.then and state_of([arguments, case.state]) != before:
                    fault = f"something was written before the error: {error}"
            else:
                kind = ODD if name in case.free and kind == WRONG else kind
                fault, case = fault_of_result(result, expected, kind), build()
            if fault:
                yield f"{'.'.join(filter(None, [name, *path]))} = {change.label}: {fault}"[:250]


@pytest.mark.parametrize("name", CASES)
def test_each_argument(name):
    faults = [fault for build in CASES[name] for fault in faults_of(build)]
    assert not faults, "\n".join(faults)
