"""vllm-ascend's product for each head."""

import torch
from torch import Tensor

from latenta.backends.dispatch import ENTRIES
from latenta.integrations.arguments import require_choice, require_dtype, shape_of
from latenta.integrations.ascend.plans import by_signature
from latenta.integrations.ascend.weights import once

_QUANT_MODES = None, "per_channel_symm", "per_channel_asymm", "per_token_symm"


def batch_matmul_transpose(
    tensor_a: Tensor,
    tensor_b: Tensor,
    tensor_c: Tensor,
    format_mode: str | None = None,
    quant_mode: str | None = None,
) -> None:
    """Writes `tensor_c` [T, H, N] from `tensor_a` [T, H, K] and `tensor_b`.

    Args:
        format_mode: "ND" for a `tensor_b` of [H, K, N], or "NZ" for [H, N / 16, K, 16].
        quant_mode: Checked, and without effect, as on Ascend.
    """
    outputs = _checked(tensor_a, tensor_b, tensor_c, format_mode, quant_mode)
    b = once(_plain, tensor_b, outputs) if format_mode == "NZ" else tensor_b
    ENTRIES["bmm_transpose"](tensor_a, b, None, tensor_c)


@by_signature
def _checked(
    a: Tensor, b: Tensor, c: Tensor, format_mode: str | None, quant_mode: str | None
) -> int:
    op = "batch_matmul_transpose"
    require_choice(op, "format_mode", format_mode, (None, "ND", "NZ"))
    require_choice(op, "quant_mode", quant_mode, _QUANT_MODES)
    tokens, heads, depth = shape_of(op, "tensor_a", a, "T, H, K")
    outputs = shape_of(op, "tensor_c", c, "T, H, N", tokens, heads)[2]
    if format_mode == "NZ":
        shape_of(op, "tensor_b", b, "H, N/16, K, 16", heads, -(-outputs // 16), depth, 16)
    else:
        shape_of(op, "tensor_b", b, "H, K, N", heads, depth, outputs)
    require_dtype(op, a.dtype, tensor_b=b)
    return outputs


def _plain(strips: Tensor, outputs: int) -> Tensor:
    return (
        strips.transpose(1, 2)
        .clone(memory_format=torch.contiguous_format)
        .flatten(2)[..., :outputs]
    )
