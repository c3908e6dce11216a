"""The accuracy that every operator promises, against float64 on the same stored inputs."""

import torch
from torch import Tensor

# The largest error in an output row, as a share of that row's largest magnitude.
EPSILON = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2e-5}


def _share(got: Tensor, exact: Tensor, bound: Tensor) -> Tensor:
    """The error as a share of its bound: 0 where both agree, infinite for any other NaN."""
    got, exact = got.double(), exact.double()
    share = ((got - exact).abs() / bound).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return share.masked_fill(got == exact, 0)


def row_errors(
    got: Tensor, exact: Tensor, *, dtype: torch.dtype | None = None, magnitude: Tensor | None = None
) -> Tensor:
    """Each element's error as a share of what its row may have, for results rounded to `dtype`.

    Rows narrower than 32 are judged by `magnitude`: the same sum, over absolute values.
    """
    if got.numel() == 0:
        return got.double()
    dtype = dtype or got.dtype
    largest = (exact if magnitude is None else magnitude).double().abs().amax(-1, keepdim=True)
    # Below its smallest normal number a dtype keeps fewer digits.
    return _share(got, exact, EPSILON[dtype] * largest.clamp(min=torch.finfo(dtype).tiny))


def lse_errors(got: Tensor, exact: Tensor) -> Tensor:
    """Each LSE's error as a share of 1e-4 + 1e-5 * |LSE|."""
    return _share(got, exact, 1e-4 + 1e-5 * exact.double().abs())
