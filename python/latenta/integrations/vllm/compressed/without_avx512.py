"""V4's residual streams and router in PyTorch: vLLM builds its kernels for them for AVX-512."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.mhc.torch import mhc_pre_delayed_torch
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.mhc import HCHeadOp, MHCPostOp, MHCPreOp


def _collapsed(streams: Tensor, shares: Tensor) -> Tensor:
    return (shares[:, None] @ streams.float())[:, 0].to(streams.dtype)


def _before_sublayer(_: Any, residual: Tensor, **weights: Any) -> tuple[Tensor, Tensor, Tensor]:
    post, mixing, _, shares = mhc_pre_delayed_torch(residual, **weights)
    return post, mixing, _collapsed(residual, shares)


def _before_head(
    _: Any,
    streams: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_eps: float,
    eps: float,
) -> Tensor:
    flat = streams.flatten(1).float()
    logits = torch.rms_norm(flat, flat.shape[1:], eps=norm_eps) @ weight.T
    return _collapsed(streams, (logits * scale + bias).sigmoid() + eps)


def _routed(
    *,
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    e_score_correction_bias: Tensor,
    routed_scaling_factor: float,
    input_ids: Tensor,
    hash_indices_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scores = torch.nn.functional.softplus(router_logits.float()).sqrt()
    if hash_indices_table is None:
        experts = (scores + e_score_correction_bias).topk(top_k).indices
    else:
        experts = hash_indices_table[input_ids].long()
    shares = scores.gather(1, experts)
    if renormalize:
        shares = torch.nn.functional.normalize(shares, p=1, eps=1e-20)
    return shares * routed_scaling_factor, experts.int()


def supply_missing_kernels() -> None:
    if not hasattr(torch.ops._C, "hc_pre_fused_cpu"):
        MHCPreOp.forward_cpu, HCHeadOp.forward_cpu = _before_sublayer, _before_head
        MHCPostOp.forward_cpu = MHCPostOp.forward_native
    if not hasattr(torch.ops._C, "biased_topk_cpu"):
        cpu_router._sqrtsoftplus_bias_topk = _routed
