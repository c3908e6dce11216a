"""vllm-ascend's product for each head."""

from torch import Tensor

from latenta._core.arguments import Renamed, require_choice, shape_of
from latenta.backends.dispatch import ENTRIES
from latenta.integrations.ascend.weights import as_operand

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
    op = "batch_matmul_transpose"
    require_choice(op, "format_mode", format_mode, (None, "ND", "NZ"))
    require_choice(op, "quant_mode", quant_mode, _QUANT_MODES)
    tokens, heads, depth = shape_of(op, "tensor_a", tensor_a, "T, H, K")
    outputs = shape_of(op, "tensor_c", tensor_c, "T, H, N", tokens, heads)[2]
    if format_mode == "NZ":
        shape_of(op, "tensor_b", tensor_b, "H, N/16, K, 16", heads, -(-outputs // 16), depth, 16)
        tensor_b = as_operand(tensor_b, outputs)
    else:
        shape_of(op, "tensor_b", tensor_b, "H, K, N", heads, depth, outputs)
    with Renamed(op, {"a": "tensor_a", "b": "tensor_b", "out": "tensor_c"}):
        ENTRIES["bmm_transpose"]((tensor_c,), a=tensor_a, b=tensor_b, bias=None, out=tensor_c)
