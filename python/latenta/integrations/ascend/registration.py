"""Enters the calls in `torch.ops`, where torch_npu and vllm-ascend have theirs."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from latenta.integrations.ascend import attention
from latenta.integrations.ascend.preprocess import mla_preprocess
from latenta.integrations.ascend.products import batch_matmul_transpose
from latenta.integrations.ascend.rope import npu_mrope

_TYPES = {
    "torch.Tensor": "Tensor",
    "collections.abc.Sequence[torch.Tensor]": "Tensor[]",
    "collections.abc.Sequence[int]": "SymInt[]",
}
_RESULTS = "q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1", "inner_out"


def register() -> list[str]:
    """Defines each call in `torch.ops._C_ascend` or `torch.ops.npu`, unless it is there already.

    Import torch_npu and vllm-ascend first, if they are installed. Returns the names defined.
    """
    added = []
    for name, define in _DEFINITIONS.items():
        space, _, op = name.partition("::")
        if not hasattr(getattr(torch.ops, space), op):
            define(name)
            added.append(name)
    return added


@cache
def _library(space: str) -> torch.library.Library:
    return torch.library.Library(space, "FRAGMENT")


def _arguments(
    function: Callable[..., Any], written: tuple[str, ...] = (), without: tuple[str, ...] = ()
) -> str:
    """A function's parameters, as a schema lists them."""
    texts: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in without:
            continue
        kind, _, none = inspect.formatannotation(parameter.annotation).partition(" | ")
        text = _TYPES.get(kind, kind)
        if name in written:
            text = text.replace("Tensor", f"Tensor({chr(ord('a') + written.index(name))}!)")
        has_default = parameter.default is not parameter.empty and name not in written
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        text += "?" * (bool(none) and name not in written) + f" {name}"
        texts.append(text + f"={parameter.default!r}" * has_default)
    return ", ".join(texts)


def _define(
    name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any] | None
) -> None:
    """Without a `fake`, tracing goes through the function."""
    space, _, op = name.partition("::")
    library = _library(space)
    library.define(op + schema)
    library.impl(op, function, f"Composite{'Explicit' if fake else 'Implicit'}Autograd")
    if fake:
        torch.library.register_fake(name, fake, lib=library)


def _define_writer(
    name: str, arguments: str, count: int, function: Callable[..., Any], results: Callable[..., Any]
) -> None:
    """It returns `count` of its arguments. torch.compile takes those for new tensors, so it is
    shown an inner operator that returns nothing."""
    space, _, op = name.partition("::")
    inner = "_latenta_" + op.replace(".", "_")

    def write(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    def outer(*args: Any, **kwargs: Any) -> Any:
        getattr(getattr(torch.ops, space), inner)(*args, **kwargs)
        return tuple(results(*args, **kwargs))

    _define(f"{space}::{inner}", f"({arguments}) -> ()", write, _nothing)
    _define(name, f"({arguments}) -> ({', '.join(['Tensor'] * count)})", outer, None)


def _nothing(*args: Any, **kwargs: Any) -> None:
    """The fake of an operator that only writes."""


def _attention(name: str) -> None:
    function = attention.npu_fused_infer_attention_score
    schema = f"({_arguments(function, without=('out', 'workspace'))}) -> (Tensor, Tensor)"
    _define(name, schema, function, attention.unwritten_results)
    _define_writer(
        f"{name}.out", _arguments(function, ("out",)), 2, function, lambda *_, out, **__: out
    )


def _workspace(name: str) -> None:
    arguments = _arguments(attention.npu_fused_infer_attention_score, without=("out", "workspace"))
    function = attention._npu_fused_infer_attention_score_get_max_workspace
    _define(name, f"({arguments}) -> Tensor", function, None)


def _rotated(
    positions: Tensor, query: Tensor, key: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


_DEFINITIONS: dict[str, Callable[[str], None]] = {
    "_C_ascend::mla_preprocess": lambda name: _define_writer(
        name, _arguments(mla_preprocess, _RESULTS), 5, mla_preprocess, lambda *args: args[-5:]
    ),
    "_C_ascend::batch_matmul_transpose": lambda name: _define(
        name,
        f"({_arguments(batch_matmul_transpose, ('tensor_c',))}) -> ()",
        batch_matmul_transpose,
        _nothing,
    ),
    "npu::npu_mrope": lambda name: _define(
        name, f"({_arguments(npu_mrope)}) -> (Tensor, Tensor)", npu_mrope, _rotated
    ),
    "npu::npu_fused_infer_attention_score": _attention,
    "npu::_npu_fused_infer_attention_score_get_max_workspace": _workspace,
    "npu::npu_attention_update": lambda name: _define(
        name,
        f"({_arguments(attention.npu_attention_update)}) -> (Tensor, Tensor?)",
        attention.npu_attention_update,
        None,
    ),
}
