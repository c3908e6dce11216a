"""Makes Triton's interpreter compute what a GPU does.

As it comes, it multiplies the bits of bfloat16 as integers, truncates where it should round, reads
fp8's NaN as a number, and turns the truth of a scalar comparison into an integer. With some
processors' BLAS, a row of its float32 product also depends on where in the tile it lies.
"""

import warnings
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
}


def correct() -> None:
    builder, convert = interpreter.InterpreterBuilder, interpreter._convert_float
    splat = builder.create_splat

    def converted(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if not {source.name, target.name} <= _DTYPES.keys() or "RTZ" in str(rounding):
            return convert(data, source, target, rounding)
        values = torch.from_numpy(data.flatten().view(np.uint8)).view(_DTYPES[source.name])
        bits = values.to(_DTYPES[target.name]).view(torch.uint8).numpy()
        return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)

    def widened(operand: Any) -> Any:
        if operand.dtype.name not in _DTYPES or operand.dtype.name == "fp32":
            return operand
        data = converted(operand.data, operand.dtype, tl.float32, None).view(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    def dot(self: Any, a: Any, b: Any, sums: Any, *_: Any) -> Any:
        product = np.matmul(widened(a).data, widened(b).data, dtype=np.float64)
        return interpreter.TensorHandle(
            product.astype(sums.data.dtype) + sums.data, sums.dtype.scalar
        )

    def typed(scalar: Any) -> Any:
        is_truth = scalar.data.dtype == np.bool_
        return interpreter.TensorHandle(scalar.data, tl.int1) if is_truth else scalar

    interpreter._convert_float = converted
    builder.create_dot = dot
    builder.create_splat = lambda self, form, scalar: splat(self, form, typed(scalar))
    # Triton 3.6's interpreter has this type, but leaves it out of its table of conversions.
    tl.float8e4b8.to_ir = lambda builder: builder.get_fp8e4b8_ty()
    # Kernels compute with infinities on purpose.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module=interpreter.__name__)
