"""What an enabled Qwen-VL model runs in place of its text and vision attention.

Projections and norms stay the model's own modules. So do the angles, which transformers works out
once a step for each token: every kind of RoPE scaling and of sections then carries over.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from latenta._core.gradients import fail_in_backward
from latenta.integrations.transformers.arguments import by_name
from latenta.integrations.transformers.swap import NAME
from latenta.layer.options import Options
from latenta.models.rope_tables import angle_table
from latenta.ops.attention import varlen_attention
from latenta.ops.rope import mrope


def _own(module: Any, x: Tensor) -> Tensor:
    """The module's result, which may be changed in place unless a hook has seen it."""
    result: Tensor = module(x)
    watched = module._forward_hooks or torch.nn.modules.module._global_forward_hooks
    return result.clone() if watched else result.contiguous()


def _rotate(q: Tensor, k: Tensor, embeddings: tuple[Tensor, Tensor]) -> None:
    """Of [..., heads, D], by angles [..., D]."""
    table = angle_table(embeddings).expand(*q.shape[:-2], -1).flatten(0, -2)
    q, k = (x.view(len(table), *x.shape[-2:]) for x in (q, k))
    mrope(q, k, torch.arange(len(table), device=q.device), table)


def text_forward(
    attention: Any, options: Options, /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    """Attention itself is left to the model's `attn_implementation`."""
    rest = by_name(attention, args, kwargs)
    hidden, mask = rest.pop("hidden_states"), rest.pop("attention_mask", None)
    past, older_name = rest.pop("cache", None), rest.pop("past_key_values", None)
    past = older_name if past is None else past
    by_head = (*hidden.shape[:-1], -1, attention.head_dim)
    if hasattr(attention, "q_norm"):
        q = _own(attention.q_norm, attention.q_proj(hidden).view(by_head))
        k = _own(attention.k_norm, attention.k_proj(hidden).view(by_head))
    else:
        q, k = (_own(part, hidden).view(by_head) for part in (attention.q_proj, attention.k_proj))
    v = attention.v_proj(hidden).view(by_head).transpose(1, 2)
    with torch.no_grad():
        _rotate(q, k, rest.pop("position_embeddings"))
    q, k = (fail_in_backward(x, [x]).transpose(1, 2) for x in (q, k))
    if past is not None:
        k, v = past.update(k, v, attention.layer_idx, kwargs=rest)

    home = sys.modules[type(attention).__module__]
    attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, home.eager_attention_forward
    )
    if hasattr(attention, "sliding_window"):
        rest["sliding_window"] = attention.sliding_window
    if attention.config._attn_implementation == NAME and not options.round_probabilities:
        rest["round_probabilities"] = False
    dropout = attention.attention_dropout if attention.training else 0.0
    out, weights = attend(
        attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **rest
    )
    return attention.o_proj(out.reshape(*hidden.shape[:-1], -1)), weights


def vision_forward(attention: Any, options: Options, /, *args: Any, **kwargs: Any) -> Tensor:
    """All images, frames and windows in one call, on slices of the fused projection."""
    arguments = by_name(attention, args, kwargs)
    fused = _own(attention.qkv, arguments["hidden_states"])
    with torch.no_grad():
        q, k, v = fused.unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        _rotate(q, k, arguments["position_embeddings"])
        offsets = arguments["cu_seqlens"].to(q.device)
        state = varlen_attention(
            q,
            k,
            v,
            offsets,
            offsets,
            scale=attention.scaling,
            causal=False,
            round_probabilities=options.round_probabilities,
            batch_invariant=options.batch_invariant,
        )
    out: Tensor = attention.proj(fail_in_backward(state.out.flatten(1), [fused]))
    return out
