"""What an enabled Llama-style model runs in place of a whole decoder layer, on a CPU.

A small model's layer takes a few hundred microseconds, which is about what the Python of its dozen
modules takes. So it is one native call, unless one of those modules must be called.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from latenta._core.errors import UnsupportedError
from latenta._core.types import HeadNorm
from latenta.backends import choice
from latenta.backends.dispatch import register
from latenta.integrations.transformers import paged, paged_heads
from latenta.integrations.transformers.arguments import by_name, cache_in
from latenta.integrations.transformers.caches import open_head_rows
from latenta.integrations.transformers.decoder import STEP
from latenta.integrations.transformers.implementation import reading_of
from latenta.integrations.transformers.key_ranges import KeyRanges
from latenta.integrations.transformers.linear.dense import read_mlp, read_projections
from latenta.integrations.transformers.linear.weights import (
    can_take,
    has_hook,
    is_faster_in_pytorch,
    options_if_bare,
    prefers_own,
)
from latenta.integrations.transformers.step import Step
from latenta.integrations.transformers.swap import NAME
from latenta.layer.options import Options
from latenta.models.mrope_families import class_of
from latenta.models.plain_families import PLAIN_LAYERS

Members = dict[str, Any]

_plain_layer = register("plain_layer")
_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"


def before_decoder(decoder: Any, args: Any, kwargs: Members) -> tuple[Any, Members]:
    """Gives the layers one step to share."""
    return args, kwargs | {STEP: Step()}


def layer_forward(layer: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and not torch.is_grad_enabled() and not choice.forced:
        out = _run(layer, by_name(layer, args, kwargs))
        if out is not None:
            return out
    return type(layer).forward(layer, *args, **kwargs)


def _norm_of(module: Any, home: str, offset: float, dtype: torch.dtype) -> HeadNorm | None:
    state = module.__dict__
    if type(module).__module__ != home or has_hook(module) or "forward" in state:
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not torch.nn.Parameter or weight.dtype != dtype:
        return None
    return HeadNorm(weight, state["eps" if offset else "variance_epsilon"], offset)


def _read(layer: Any, dtype: torch.dtype) -> Members | None:
    """Returns the call's weights, or None if a module must be called."""
    modules, (home, _) = layer._modules, class_of(layer)
    family, attention, mlp = PLAIN_LAYERS[class_of(layer)], modules["self_attn"], modules["mlp"]
    if not (options := options_if_bare(attention)) or not options_if_bare(mlp):
        return None
    norms = {
        "attention_norm": modules["input_layernorm"],
        "mlp_norm": modules["post_attention_layernorm"],
    }
    for name in family.attention.norms:
        norms[name] = attention._modules[name]
    call: Members = {"mlp": read_mlp(mlp, dtype)}
    for name, module in norms.items():
        call[name] = _norm_of(module, home, family.norm_offset or 0.0, dtype)
    if None in call.values() or not (found := read_projections(attention, _PROJECTIONS, dtype)):
        return None
    call["q"], call["k"], call["v"], call["o"] = found
    call["scale"], call["round_probabilities"] = attention.scaling, options.round_probabilities
    return call


def _is_plain_request(attention: Any, arguments: Members) -> bool:
    config = attention.config
    return (
        config._attn_implementation in ("sdpa", NAME)
        and attention.is_causal
        and arguments.get("is_causal") is not False
        and not arguments.get("output_attentions")
        and "round_probabilities" not in arguments
        and "round_probabilities" not in config.__dict__
        and not (attention.training and attention.attention_dropout)
    )


def _places(batch: int, new: int, past: int, capacity: int, ranges: KeyRanges | None) -> Members:
    """Each row of the batch is one page."""
    rows = torch.arange(batch)[:, None]
    places: Members = {
        "slots": (rows * capacity + torch.arange(past, past + new)).flatten(),
        "block_table": rows,
        "cu_seqlens_q": torch.arange(batch + 1) * new,
    }
    if ranges is None:
        return places | {"seq_lens": torch.full((batch,), past + new)}
    places["seq_lens"] = ranges.starts + ranges.lengths[True]
    return places | {"first_visible": ranges.starts.repeat_interleave(new), "window": ranges.window}


def _ranges_of(mask: Tensor, shape: tuple[int, int, int]) -> KeyRanges | None:
    """Returns None unless each row of the batch is one causal run of queries."""
    try:
        ranges = reading_of(mask, shape, as_bias=False)
    except UnsupportedError:
        return None
    if not isinstance(ranges, KeyRanges) or ranges.order is not None or ranges.rows is not None:
        return None
    return ranges if ranges.lengths.keys() == {True} else None


def _run(layer: Any, arguments: Members) -> Tensor | None:
    hidden, past = arguments.get("hidden_states"), cache_in(arguments)
    angles, mask = arguments.get("position_embeddings"), arguments.get("attention_mask")
    if past is None or angles is None or hidden is None or not can_take(hidden):
        return None
    attention = layer._modules["self_attn"]
    if hidden.dim() != 3 or prefers_own(attention, hidden):
        return None
    call = _read(layer, hidden.dtype)
    if call is None or is_faster_in_pytorch(hidden, call["q"]):
        return None
    if not _is_plain_request(attention, arguments):
        return None
    step, index, commit = arguments.get(STEP) or Step(), attention.layer_idx, None
    if paged.is_paged(past):
        if mask is not None or (pages := paged_heads.pages_of(past, index)) is None:
            return None
        places = paged_heads.places_of(past, index, arguments, step)
    else:
        batch, new, _ = hidden.shape
        ranges, width = None, attention.head_dim
        if mask is not None:
            if not isinstance(past, Cache) or not isinstance(mask, Tensor):
                return None
            keys = int(past.get_seq_length(index)) + new
            if mask.shape[-1] != keys or (ranges := _ranges_of(mask, (batch, new, keys))) is None:
                return None
        heads = attention._modules["k_proj"].out_features // width
        if (opened := open_head_rows(past, index, hidden, heads, (width, width))) is None:
            return None
        pages, commit = opened[0].by_token, opened[1].commit
        key = batch, new, opened[1].past, opened[1].capacity
        places = step.plan(key, [ranges], lambda: _places(*key, ranges))
    hidden = hidden.contiguous()
    out = torch.empty_like(hidden)
    _plain_layer(
        (out, *pages),
        hidden=hidden,
        cos=angles[0],
        sin=angles[1],
        k_cache=pages[0],
        v_cache=pages[1],
        out=out,
        **call,
        **places,
    )
    if commit is not None:
        commit()
    return out
