"""Applies a projection of any form."""

import torch
from torch import Tensor

from latenta._core.arguments import output, require
from latenta.backends.dispatch import register
from latenta.weights.projections import AnyProjection, check_form, shape_of

_project = register("project")


def project(
    x: Tensor,
    projection: AnyProjection,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies a projection of any form to `x` [T, inputs], without widening its weight.

    A plain weight has the dtype of `x`, or any value dtype if `x` is float32.

    Args:
        out: A tensor [T, outputs] to write the result to.
        out_dtype: By default x's.
    """
    op = "project"
    require(op, Tensor, x=x)
    check_form(op, "projection", projection)
    out = output(op, out, out_dtype, x, (*x.shape[:1], *shape_of(projection)[:1]))
    for name, rows in (("x", x), ("out", out)):
        if rows.dim() != 2:
            got = f"{list(rows.shape)}, with {rows.dim()} axes"
            raise ValueError(f"{op}: {name} must have shape [T, width], got {got}")
    rows = out[:, None]
    _project((rows,), x=x[:, None], projection=projection, out=rows)
    return out


def project_unchecked(x: Tensor, projection: AnyProjection) -> Tensor:
    """Takes `x` with any leading axes, for callers that need no check of Python types."""
    rows = x.reshape(-1, 1, x.shape[-1])
    out = x.new_empty(*x.shape[:-1], width := shape_of(projection)[0])
    results = out.view(rows.shape[0], 1, width)
    rows = rows if rows.stride(2) == 1 else rows.contiguous()
    _project((results,), x=rows, projection=projection, out=results)
    return out


def project_heads(x: Tensor, projection: AnyProjection, rows: range, transposed: bool) -> Tensor:
    """[T, H, K] by the same `rows` of each head's part of a weight. `x` is never quantised."""
    out = x.new_empty(*x.shape[:2], shape_of(projection)[1] if transposed else len(rows))
    head_rows = {"first": rows.start, "transposed": transposed}
    _project((out,), x=x, projection=projection._replace(bias=None), head_rows=head_rows, out=out)
    return out
