"""What an enabled M-RoPE or Llama-style model runs in place of its text and vision attention.

The angles stay the model's own, which transformers works out once a step for each token: every kind
of RoPE scaling and every assignment of axes then carries over. A projection or a norm is read where
it is plain, and called otherwise.
"""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from latenta._core.autocast import under_autocast
from latenta._core.errors import UnsupportedError
from latenta._core.gradients import fail_in_backward
from latenta._core.types import HeadNorm
from latenta.integrations.transformers import implementation, long_prefill, paged, paged_heads
from latenta.integrations.transformers.arguments import by_name
from latenta.integrations.transformers.caches import open_heads
from latenta.integrations.transformers.swap import NAME
from latenta.layer.options import Options
from latenta.models.modules import obstacle
from latenta.models.mrope_families import TEXTS, TOWERS, Attention, class_of
from latenta.models.plain_families import PLAIN_ATTENTION
from latenta.models.rope_tables import angle_table
from latenta.ops.attention import varlen_attention
from latenta.ops.project import project
from latenta.ops.rope import mrope
from latenta.weights.projections import Projection

_TEXTS = TEXTS | PLAIN_ATTENTION


class _Call:
    def __init__(self, attention: Any, form: Attention, hidden: Tensor) -> None:
        self.attention, self.form = attention, form
        self.is_watched = bool(
            all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
        )
        # On a GPU, in a graph or for a gradient, PyTorch's own products and caches serve better.
        self.is_native = hidden.is_cpu and not (
            torch.compiler.is_compiling() or torch.is_grad_enabled() or under_autocast(hidden)
        )

    def _is_plain(self, kind: str, module: Any) -> bool:
        return not self.is_watched and not obstacle(kind, module, type(self.attention).__module__)

    def _called(self, module: Any, x: Tensor) -> Tensor:
        """Its result may be changed in place, unless a hook has seen it."""
        result: Tensor = module(x)
        return result.clone() if self.is_watched or module._forward_hooks else result.contiguous()

    def projected(self, name: str, x: Tensor) -> Tensor:
        module = self.attention._modules[name]
        is_linear = self.is_native and type(module) is nn.Linear and self._is_plain(name, module)
        if not is_linear or x.stride(-1) != 1 or not module.weight.is_contiguous():
            return self._called(module, x)
        rows = project(x.flatten(0, -2), Projection(module.weight, module.bias))
        return rows.view(*x.shape[:-1], rows.shape[1])

    def heads(self, hidden: Tensor, width: int) -> tuple[Tensor, ...]:
        """Queries, keys, values and any gates, each [..., heads, width]."""
        parts = [self.projected(name, hidden) for name in self.form.projections]
        # Autograd allows no write to the views of `chunk` or `unbind`, and `mrope` writes to these.
        if len(parts) == 1:
            parts = [parts[0].unflatten(-1, (3, -1)).select(-2, i) for i in range(3)]
        q, k, v = parts
        q = q.unflatten(-1, (-1, 1 + self.form.is_gated, width))
        gates = [q.select(-2, 1)] if self.form.is_gated else []
        return q.select(-2, 0), k.unflatten(-1, (-1, width)), v.unflatten(-1, (-1, width)), *gates

    def norms(self) -> list[HeadNorm] | None:
        """None if they must be called."""
        modules = [self.attention._modules[name] for name in self.form.norms]
        if not all(self._is_plain("layernorm", module) for module in modules):
            return None
        offset = self.form.norm_offset
        return [
            HeadNorm(x.weight, x.eps if offset else x.variance_epsilon, offset) for x in modules
        ]

    def turned(
        self, q: Tensor, k: Tensor, embeddings: Any, **writes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of [..., heads, D], with their norms. `writes` is for `mrope`, and needs plain norms."""
        form, norms = self.form, self.norms()
        called = [] if norms is not None else [self.attention._modules[x] for x in form.norms]
        if called and not form.norm_after:
            q, k = self._called(called[0], q), self._called(called[1], k)
        if embeddings is not None or norms or writes:
            with torch.no_grad():
                self._rotate(q, k, embeddings, norms or (None, None), writes)
            sources = [q, k, *(norm.weight for norm in norms or () if norm.weight is not None)]
            q, k = (fail_in_backward(x, sources) for x in (q, k))
        if called and form.norm_after:
            q, k = (
                norm(x.transpose(1, 2)).transpose(1, 2)
                for norm, x in zip(called, (q, k), strict=True)
            )
        return q, k

    def _rotate(self, q: Tensor, k: Tensor, embeddings: Any, norms: Any, writes: Any) -> None:
        form = self.form
        if embeddings is None:
            table = q.new_empty(0)
        elif form.per_channel:
            table = torch.cat([x.float() for x in embeddings], -1)
        else:
            table = angle_table(embeddings, repeated=form.pairing == "adjacent")
        table = table.expand(*q.shape[:-2], -1).flatten(0, -2)
        mrope(
            q.view(len(table), *q.shape[-2:]),
            k.view(len(table), *k.shape[-2:]),
            torch.arange(len(table), device=q.device),
            table,
            pairing=form.pairing,
            per_channel=form.per_channel,
            q_norm=norms[0],
            k_norm=norms[1],
            norm_after=form.norm_after,
            **writes,
        )


def text_forward(
    attention: Any, options: Options, /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    rest = by_name(attention, args, kwargs)
    hidden, mask = rest.pop("hidden_states"), rest.pop("attention_mask", None)
    past, older_name = rest.pop("cache", None), rest.pop("past_key_values", None)
    past, embeddings = older_name if past is None else past, rest.pop("position_embeddings")
    call = _Call(attention, _TEXTS[class_of(attention)], hidden)
    q, k, v, *gates = call.heads(hidden, attention.head_dim)
    if paged.is_paged(past) and mask is None and hidden.is_cpu:
        heads = [*call.turned(q, k, embeddings), v]
        out = paged_heads.attend(attention, past, heads, rest, options.round_probabilities)
        out = out * gates[0].sigmoid() if gates else out
        return call.projected(call.form.out, out.reshape(*hidden.shape[:-1], -1)), None
    may_write = call.is_native and past is not None and call.norms() is not None
    if may_write and (opened := open_heads(past, attention.layer_idx, k, v)) is not None:
        layer, commit, writes = opened
        q, _ = call.turned(q, k, embeddings, **writes)
        commit()
        k, v = layer.keys, layer.values
    else:
        q, k = call.turned(q, k, embeddings)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if past is not None:
            k, v = past.update(k, v, attention.layer_idx, kwargs=rest)

    holder = attention.config if call.form.window_in_config else attention
    if hasattr(holder, "sliding_window"):
        rest["sliding_window"] = holder.sliding_window
    rest["dropout"] = attention.attention_dropout if attention.training else 0.0
    rest["scaling"] = attention.scaling
    out, weights = _attend(call, options, (q.transpose(1, 2), k, v, mask), rest)
    if gates:
        out = out * gates[0].sigmoid()
    return call.projected(call.form.out, out.reshape(*hidden.shape[:-1], -1)), weights


def _attend(
    call: _Call, options: Options, inputs: tuple[Tensor, Tensor, Tensor, Any], rest: dict[str, Any]
) -> Any:
    """By the model's `attn_implementation`. On a CPU, latenta's takes all that it can of SDPA's."""
    attention = call.attention
    name, home = attention.config._attn_implementation, sys.modules[type(attention).__module__]
    own = {} if options.round_probabilities else {"round_probabilities": False}
    if name == "sdpa" and call.is_native:
        with suppress(UnsupportedError):
            return implementation.in_place_of_sdpa(attention, inputs, rest | own)
    attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(name, home.eager_attention_forward)
    return attend(attention, *inputs, **rest, **(own if name == NAME else {}))


def vision_forward(attention: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    """All images, frames and windows in one call."""
    arguments, form = by_name(attention, args, kwargs), TOWERS[class_of(attention)]
    hidden: Tensor = arguments["hidden_states"]
    dropout = getattr(attention, "attention_dropout", getattr(attention, "dropout", 0.0))
    if attention.training and dropout > 0:
        raise UnsupportedError("latenta: attention dropout is not supported; call model.eval()")
    if arguments.get("attention_mask") is not None or hidden.shape[:-2].numel() != 1:
        return type(attention).forward(attention, *args, **kwargs)  # No processor makes these.
    call = _Call(attention, form, hidden)
    q, k, v = (x.flatten(0, -3) for x in call.heads(hidden, attention.head_dim))
    q, k = call.turned(q, k, arguments.get("position_embeddings"))
    with torch.no_grad():
        offsets, scale = arguments["cu_seqlens"].to(q.device), getattr(attention, form.scale)
        is_traced = torch.compiler.is_compiling()
        if not is_traced and long_prefill.suits_sdpa(q, len(q), len(offsets) - 1, options):
            out = long_prefill.packed_by_sdpa((q, k, v), offsets.diff().tolist(), scale, False)
        else:
            out = varlen_attention(
                q,
                k,
                v,
                offsets,
                offsets,
                scale=scale,
                causal=False,
                round_probabilities=options.round_probabilities,
                batch_invariant=options.batch_invariant,
                lse=False,
            ).out
    out = fail_in_backward(out, [q, k, v]).view(*hidden.shape[:-1], -1)
    out = call.projected(form.out, out)
    return (out, None) if form.returns_pair else out
