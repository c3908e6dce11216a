"""Lays a request's settings over those of the checkpoint's generation config."""

from copy import deepcopy
from typing import Any

from latenta.integrations.transformers.server.answers import Engine
from latenta.integrations.transformers.server.errors import RefusalError
from latenta.integrations.transformers.server.fields import ChoiceRequest, Request
from latenta.integrations.transformers.server.sampling import COLDEST, Sampling

DEFAULT_NEW_TOKENS = 1024  # As in `transformers serve`
_WARPERS = {"temperature", "top_k", "top_p", "min_p", "typical_p"}


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, int | str) else list(value)


def _samples(config: Any) -> bool:
    is_cold = config.temperature is not None and config.temperature < COLDEST
    return bool(config.do_sample) and not is_cold and config.top_k != 1


def _check_tokens(param: str, tokens: Any, engine: Engine) -> None:
    size = engine.model_config.get_text_config().vocab_size
    if (largest := max(tokens, default=0)) >= size:
        raise RefusalError(param, f"token ids must be below {size}, got {largest}")
    if param.endswith("suppress_tokens") and len(set(tokens)) == size:
        raise RefusalError(param, "it leaves no token")


def check_length(engine: Engine, prompt_field: str, length: int) -> None:
    if length == 0:
        raise RefusalError(prompt_field, "the prompt has no tokens")
    if length >= engine.capacity:
        raise RefusalError(
            prompt_field,
            f"the prompt has {length} tokens, and must fit with its answer in {engine.capacity}, "
            "which is the smaller of --cache-tokens and the model's context length",
            "context_length_exceeded",
        )


def sampling_of(request: Request, engine: Engine, prompt_field: str, length: int) -> Sampling:
    """`length` is the number of tokens in the prompt."""
    check_length(engine, prompt_field, length)
    given = request.generation_config.given() if request.generation_config else {}
    for name in ("eos_token_id", "suppress_tokens"):
        _check_tokens(f"generation_config.{name}", given.get(name, ()), engine)
    if own := request.model_dump(include={"temperature", "top_p"}, exclude_none=True):
        given |= {**own, "do_sample": True}
    elif _WARPERS & given.keys() or request.seed is not None:
        given.setdefault("do_sample", True)

    config: Any = deepcopy(engine.generation_config)
    if not _samples(config):  # A checkpoint may say so with top_k=1, which must not outlive this.
        vars(config).update(dict.fromkeys(_WARPERS), do_sample=False)
    vars(config).update(given)
    config.do_sample = _samples(config)
    for name in ("temperature", "repetition_penalty"):  # transformers refuses whole numbers.
        if getattr(config, name) is not None:
            setattr(config, name, float(getattr(config, name)))
    limits = [x for x in (*request.limits(), given.get("max_new_tokens")) if x is not None]
    wanted = min(limits, default=config.max_new_tokens or DEFAULT_NEW_TOKENS)
    config.max_new_tokens = min(wanted, engine.capacity - length)
    ends = engine.tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    config.eos_token_id = _as_list(ends) or None
    config.stop_strings = _as_list(config.stop_strings)

    if not isinstance(request, ChoiceRequest):
        return Sampling(config, request.seed)
    config.stop_strings += request.stop
    bias = {int(token): value for token, value in request.logit_bias.items()}
    _check_tokens("logit_bias", bias, engine)
    return Sampling(config, request.seed, request.frequency_penalty, request.presence_penalty, bias)
