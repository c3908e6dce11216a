"""The settings of a generation config that transformers' continuous batching would drop."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError

# These ask for more than one token after another, unless they have the value here.
_SEARCHES = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "max_time")),
}

# The logits processors of these read a request's earlier tokens, or their number.
_READ_TOKENS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "sequence_bias",
)


def check_search(config: Any, **others: Any) -> None:
    """`others` are further settings to refuse, with their neutral values."""
    for name, neutral in (_SEARCHES | others).items():
        if (value := getattr(config, name, None)) not in (None, neutral):
            raise UnsupportedError(
                f"latenta: {name}={value} in the generation config is supported only by generate"
            )


def processors_of(model: Any, config: Any, prompt: Tensor, **changes: Any) -> Any:
    """The logits processors that `generate` would make for this prompt, of shape [1, length]."""
    config, length = copy(config), prompt.shape[1]
    vars(config).update(changes)
    if config.eos_token_id == -1:  # Continuous batching says so for none.
        config.eos_token_id = None
    model._prepare_special_tokens(config, True, prompt.device)
    return model._get_logits_processor(config, length, prompt, device=prompt.device)


def per_request(apply: Any, **keywords: type) -> Any:
    """A processor of continuous batching that calls `apply(state, ids, scores)` for each request.

    `ids` are all of the request's tokens, and `keywords` what `add_request` may be given for it.
    """
    from transformers.generation.continuous_batching.cb_logits_processors import (
        ContinuousBatchingLogitsProcessor,
    )

    class PerRequest(ContinuousBatchingLogitsProcessor):
        supported_kwargs, ignored_kwargs = keywords, ()

        def fill_defaults(self, int32_tensor: Tensor) -> None:
            int32_tensor.zero_()

        def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
            self.states = [request.state for request in requests_with_new_token]
            return torch.zeros(len(self.states), dtype=torch.int32)

        def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
            for row, state in enumerate(self.states):
                tokens = state.initial_tokens + state.generated_tokens
                ids = torch.tensor([tokens], device=scores.device)
                scores[row] = apply(state, ids, scores[row, None])[0]
            return scores

    return PerRequest()


def prepend(manager: Any, processor: Any) -> None:
    """Adds a processor from `per_request` to a manager that has not started."""
    processors = manager.logit_processor
    processors.logits_processor.insert(0, processor)
    processors.tensors_required += 1
    processors.do_processing = True
    processors.supported_keys.update(processor.supported_kwargs)


def for_all_requests(config: Any) -> Any:
    """The part of a generation config that transformers' continuous batching applies rightly."""
    config = copy(config)
    vars(config).update(dict.fromkeys(_READ_TOKENS))
    return config


def apply_the_rest(model: Any, manager: Any) -> None:
    """Makes a new manager apply what `for_all_requests` has left out, or refuses it."""
    config = manager.generation_config
    check_search(config, stop_strings=[], watermarking_config=None)
    defaults = config._get_default_generation_params()
    names = [x for x in _READ_TOKENS if getattr(config, x) not in (None, defaults.get(x))]
    if not names:
        return
    if manager.continuous_batching_config.use_async_batching:
        raise UnsupportedError(f"latenta: {names[0]} is not supported with use_async_batching")

    def apply(state: Any, ids: Tensor, scores: Tensor) -> Any:
        if not hasattr(state, "processors"):
            # A request that was evicted comes back with its first new tokens in its prompt.
            prompt = ids[:, : state._true_initial_tokens or len(state.initial_tokens)]
            end = len(state.initial_tokens) + state._new_tokens_limit
            state.processors = processors_of(model, config, prompt, do_sample=False, max_length=end)
        return state.processors(ids, scores)

    prepend(manager, per_request(apply))
