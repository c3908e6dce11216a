"""What an enabled Llama-style model runs in place of a whole decoder layer, on a CPU.

A small model's layer takes a few hundred microseconds, which is about what the Python of its dozen
modules takes. So it is one native call, unless one of those modules must be called.

The weights that a layer reads also push the interpreter out of the processor's caches, which makes
any Python between two layers several times slower. So with few tokens, that call runs the layers
that follow too. Each takes its result, and extends its cache, only when the model calls it with the
arguments that were foreseen.
"""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from latenta._core.errors import UnsupportedError
from latenta._core.types import HeadNorm
from latenta.backends import choice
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
from latenta.ops.mlp import Members, plain_layers

_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"
_MOST_TOKENS_AHEAD = 64


class _Result(NamedTuple):
    """A layer's step whose keys and values are written, but are not yet part of the cache."""

    hidden: Tensor
    out: Tensor
    commit: Callable[[], object] | None


class DecoderStep(Step):
    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layers = layers  # Those that may run ahead
        self.results: dict[Any, _Result] = {}  # By layer
        self.shared: tuple[Any, ...] = ()  # The other arguments that those results are for


def before_decoder(decoder: Any, args: Any, kwargs: Members) -> tuple[Any, Members]:
    """Gives the layers one step to share."""
    return args, kwargs | {STEP: DecoderStep([*decoder.layers][: decoder.config.num_hidden_layers])}


def layer_forward(layer: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or choice.forced:
        return type(layer).forward(layer, *args, **kwargs)
    arguments = by_name(layer, args, kwargs)
    step, hidden = arguments.get(STEP) or DecoderStep([]), arguments.get("hidden_states")
    shared = cache_in(arguments), *map(arguments.get, ("position_embeddings", "attention_mask"))
    result = step.results.pop(layer, None)
    if result and (result.hidden is not hidden or not all(map(is_, shared, step.shared))):
        result, step.layers = None, []
    if result is None:
        step.results, step.shared = _run(layer, step, arguments), shared
        if (result := step.results.pop(layer, None)) is None:
            return type(layer).forward(layer, *args, **kwargs)
    if result.commit is not None:
        result.commit()
    return result.out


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
    if not attention.is_causal or (attention.training and attention.attention_dropout):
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


def _is_plain_request(config: Any, arguments: Members) -> bool:
    return (
        config._attn_implementation in ("sdpa", NAME)
        and arguments.get("is_causal") is not False
        and not arguments.get("output_attentions")
        and "round_probabilities" not in arguments
        and "round_probabilities" not in config.__dict__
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


def _open(
    attention: Any, step: Step, hidden: Tensor, arguments: Members
) -> tuple[tuple[Tensor, ...], Members, Callable[[], object] | None] | None:
    """Returns a layer's pages, the step's places in them, and any commit."""
    past, mask, index = cache_in(arguments), arguments.get("attention_mask"), attention.layer_idx
    if paged.is_paged(past):
        if mask is not None or (pages := paged_heads.pages_of(past, index)) is None:
            return None
        return pages, paged_heads.places_of(past, index, arguments, step), None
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
    layer, rows = opened
    key = batch, new, rows.past, rows.capacity
    return layer.by_token, step.plan(key, [ranges], lambda: _places(*key, ranges)), rows.commit


def _following(layer: Any, step: DecoderStep, hidden: Tensor) -> list[Any]:
    """Returns `layer`, and the next ones for as long as nothing else runs between them."""
    layers = [layer]
    is_few = hidden.shape[0] * hidden.shape[1] <= _MOST_TOKENS_AHEAD
    if is_few and layer in step.layers and options_if_bare(layer):
        for later in step.layers[step.layers.index(layer) + 1 :]:
            if type(later) is not type(layer) or not options_if_bare(later):
                break
            layers.append(later)
    return layers


def _run(first: Any, step: DecoderStep, arguments: Members) -> dict[Any, _Result]:
    """Runs as many layers from `first` on as it can, which may be none."""
    hidden, angles = arguments.get("hidden_states"), arguments.get("position_embeddings")
    if cache_in(arguments) is None or angles is None or hidden is None or not can_take(hidden):
        return {}
    attention = first._modules["self_attn"]
    if hidden.dim() != 3 or prefers_own(attention, hidden):
        return {}
    if not _is_plain_request(attention.config, arguments):
        return {}
    layers, config = _following(first, step, hidden), attention.config
    written: list[Tensor] = []
    calls, commits, places = [], [], None
    for layer in layers:
        call, attention = _read(layer, hidden.dtype), layer._modules["self_attn"]
        if (
            call is None
            or attention.config is not config
            or is_faster_in_pytorch(hidden, call["q"])
        ):
            break
        opened = _open(attention, step, hidden, arguments)
        if opened is None or (places is not None and opened[1] is not places):
            break
        (call["k_cache"], call["v_cache"]), places, commit = opened
        calls.append(call)
        commits.append(commit)
        written += opened[0]
    if places is None:
        return {}
    batch, new, width = hidden.shape
    out = hidden.new_empty(len(calls) * batch, new, width)
    inputs = {"hidden": hidden.contiguous(), "cos": angles[0], "sin": angles[1]}
    plain_layers((out, *written), layers=calls, out=out, **inputs, **places)
    outs = out.split(batch)
    return dict(zip(layers, map(_Result, (hidden, *outs), outs, commits), strict=False))
