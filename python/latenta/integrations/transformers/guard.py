"""Wraps a model's `forward`, so that a pass which does not finish leaves no half step in its cache,
and its `generate`, so that a prompt is not added to a cache twice.

Hooks would not do: PyTorch calls none after Ctrl-C, and adapters call `forward` directly.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from transformers.cache_utils import Cache, EncoderDecoderCache

from latenta.integrations.transformers import rewinding
from latenta.integrations.transformers.arguments import cache_in
from latenta.integrations.transformers.swap import Wrapper, slot_of


class Guard(Wrapper):
    __slots__ = ()
    method = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self.module(), self.inner
        if forward is None:
            forward, args = type(module).forward, (module, *args)
        # A graph changes its Python objects only after it has run to its end.
        if torch.compiler.is_compiling() or (step := rewinding.step_on(args, kwargs)) is None:
            return forward(*args, **kwargs)
        try:
            step.begin()
            result = forward(*args, **kwargs)
            step.finish()
            return result
        except BaseException:
            step.take_back()
            raise


# Under `torch.compile(model)` this one frame stays Python, and what it calls is compiled.
skip_code(Guard.__call__.__code__)


class GenerationGuard(Wrapper):
    __slots__ = ()
    method = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        past = cache_in(kwargs)
        if isinstance(past, Cache) and not isinstance(past, EncoderDecoderCache):
            _require_new_tokens(int(past.get_seq_length()), args, kwargs)
        return self.__wrapped__(*args, **kwargs)


def _require_new_tokens(cached: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """transformers cuts the cached tokens off a whole prompt, and does not look if any are left."""
    prompts = *args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds"))
    lengths = [x.shape[1] for x in prompts if isinstance(x, Tensor) and x.dim() > 1]
    if isinstance(mask := kwargs.get("attention_mask"), Tensor):  # It covers cached tokens too.
        lengths.append(mask.shape[-1])
    if lengths and 0 < cached >= max(lengths):
        raise ValueError(
            f"latenta: the cache must hold fewer tokens than the prompt's {max(lengths)}, got "
            f"{cached}; an earlier call of generate, finished or not, has added its own"
        )


def is_attached(module: nn.Module) -> bool:
    return isinstance(vars(module).get(slot_of(module)), Guard)


def attach(module: nn.Module) -> None:
    """Only to a model that takes a cache."""
    if inspect.signature(type(module).forward).parameters.keys() & {"cache", "past_key_values"}:
        Guard.attach(module)
        if hasattr(type(module), "generate"):
            GenerationGuard.attach(module)
