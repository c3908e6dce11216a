"""What a caller may ask of a stock MLA layer, and latenta refuses."""

from typing import Any

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers import paged
from latenta.integrations.transformers.arguments import cache_in
from latenta.models.modules import is_causal


def check_request(attention: Any, arguments: dict[str, Any]) -> None:
    is_paged = paged.is_paged(cache_in(arguments))  # It says is_causal=False where it has a mask.
    is_packed = arguments.get("cu_seq_lens_q") is not None and not is_paged
    if arguments.get("output_attentions", attention.config.output_attentions):
        problem = "output_attentions is not supported, as the attention matrix is never formed"
    elif (arguments.get("is_causal") is False or not is_causal(attention)) and not is_paged:
        problem = "is_causal=False is not supported"
    elif is_packed and hasattr(attention, "indexer"):
        problem = "cu_seq_lens_q is not supported in a sparse model"
    elif is_packed and attention.config._attn_implementation not in ("sdpa", "eager"):
        problem = "cu_seq_lens_q is not supported; position_ids alone mark packed sequences"
    elif attention.training and attention.attention_dropout > 0:
        problem = "attention dropout is not supported; call model.eval()"
    else:
        return
    raise UnsupportedError(f"latenta: {problem}")
