"""What an enabled MLA model runs in place of its attention."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from latenta._gradients import fail_in_backward
from latenta.families import UnsupportedError, family_of_module
from latenta.heads import Options
from latenta.indexer import Keys
from latenta.integrations.transformers.arguments import by_name
from latenta.integrations.transformers.caches import open_rows
from latenta.integrations.transformers.step import Step
from latenta.layer import run_layer
from latenta.weights import MLAWeights

_STEP = "latenta_step"


def check_supported(attention: Any) -> None:
    family_of_module("enable", attention)
    try:
        MLAWeights.from_module(attention)
    except TypeError as error:
        raise UnsupportedError(f"enable: these weights are not supported: {error}") from error
    _check_request(attention, {})


def _check_request(attention: Any, arguments: dict[str, Any]) -> None:
    config = attention.config
    if arguments.get("output_attentions", config.output_attentions):
        problem = "output_attentions is not supported, as the attention matrix is never formed"
    elif arguments.get("is_causal") is False or not vars(config).get("is_causal", True):
        problem = "is_causal=False is not supported"
    elif arguments.get("cu_seq_lens_q") is not None and hasattr(attention, "indexer"):
        problem = "cu_seq_lens_q is not supported in a sparse model"
    elif attention.training and attention.attention_dropout > 0:
        problem = "attention dropout is not supported; call model.eval()"
    else:
        return
    raise UnsupportedError(f"latenta: {problem}")


def before_decoder(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Hands the layers one shared step, and keeps the model from building a [T, S] mask."""
    arguments = by_name(decoder, args, kwargs)
    arguments[_STEP] = Step(arguments.get("attention_mask"), from_decoder=True)
    # transformers passes any 4-D mask on untouched.
    mask = arguments["attention_mask"] = torch.empty(0, 0, 0, 0, dtype=torch.bool)
    if hasattr(decoder.layers[0].self_attn, "indexer"):
        # A sparse model does so only if given one for each type of layer.
        arguments["attention_mask"] = dict.fromkeys(decoder.config.layer_types, mask)
    return (), arguments


def attention_forward(
    attention: Any, options: Options, /, *args: Any, **kwargs: Any
) -> tuple[Tensor | None, ...]:
    out = _attend(attention, options, by_name(attention, args, kwargs))
    # Shared indices travel with the step.
    return (
        (out, None, None) if family_of_module("enable", attention).shares_indices else (out, None)
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(attention: Any, options: Options, arguments: dict[str, Any]) -> Tensor:
    _check_request(attention, arguments)
    # Read at each call, so that the model may be converted or reloaded while it is enabled.
    weights = MLAWeights.from_module(attention)
    hidden: Tensor = arguments["hidden_states"]
    step: Step = arguments.get(_STEP) or Step(arguments.get("attention_mask"), from_decoder=False)
    past = arguments.get("cache")
    if past is None:
        past = arguments.get("past_key_values")

    with torch.no_grad():
        rows = open_rows(past, attention.layer_idx, hidden, weights, options.stored)
        plan = step.plan(rows, hidden, weights, arguments)
        tokens = hidden.flatten(0, 1)
        if tokens.stride(1) != 1:
            tokens = tokens.contiguous()
        keys = [
            None if rows.key_cache is None else Keys(rows.key_cache, *places)
            for places in plan.key_places
        ]
        if len(plan.passes) == 1:
            out = run_layer(
                weights, tokens, plan.cos_sin, rows.cache, plan.passes[0], options, keys[0]
            )
        else:
            out = tokens.new_empty(len(tokens), weights.out.weight.shape[0])
            for batch, own in zip(plan.passes, keys, strict=True):
                chosen = tokens[batch.positions]
                out[batch.positions] = run_layer(
                    weights, chosen, plan.cos_sin, rows.cache, batch, options, own
                )
        rows.commit()
    out = out.unflatten(0, hidden.shape[:2])
    return fail_in_backward(out, chain([hidden], attention.parameters()))
