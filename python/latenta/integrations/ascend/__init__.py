"""Calls of vllm-ascend and torch_npu, with their names, argument orders, defaults and conventions.

They run on any device that latenta runs on, for any number of tokens.
"""

from latenta.integrations.ascend.attention import (
    _npu_fused_infer_attention_score_get_max_workspace,
    npu_attention_update,
    npu_fused_infer_attention_score,
)
from latenta.integrations.ascend.preprocess import mla_preprocess
from latenta.integrations.ascend.products import batch_matmul_transpose
from latenta.integrations.ascend.registration import register
from latenta.integrations.ascend.rope import npu_mrope
from latenta.integrations.ascend.weights import to_nz

__all__ = [
    "_npu_fused_infer_attention_score_get_max_workspace",
    "batch_matmul_transpose",
    "mla_preprocess",
    "npu_attention_update",
    "npu_fused_infer_attention_score",
    "npu_mrope",
    "register",
    "to_nz",
]
