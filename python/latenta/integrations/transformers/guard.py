"""Wraps a model's `forward`, so that a pass which does not finish leaves no half step in its cache,
and a step of its `generate`, so that a prompt is not added to a cache twice.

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
        if (module := self.module()) is None:
            raise ReferenceError("latenta: the model is gone; keep it as long as its forward")
        if (forward := self.inner) is None:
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


class PromptGuard(Wrapper):
    """The first step of `generate` that sees both the prompt and the cache."""

    __slots__ = ()
    method = "_prepare_model_inputs"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        prompt, _, others = result = self.__wrapped__(*args, **kwargs)
        past = cache_in(others)
        if isinstance(past, Cache) and not isinstance(past, EncoderDecoderCache):
            _require_new_tokens(int(past.get_seq_length()), prompt, others.get("attention_mask"))
        return result


class ReplicaGuard(Wrapper):
    """`DataParallel` copies a model's attributes, whose wrappers would run the original."""

    __slots__ = ()
    method = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        replica: nn.Module = self.__wrapped__()
        for name, value in vars(self.module()).items():
            if isinstance(value, Wrapper):
                vars(replica)[name] = type(value)(replica, value.inner)
        return replica


def _require_new_tokens(cached: int, prompt: Tensor, mask: Any) -> None:
    """transformers cuts the cached tokens off a whole prompt, and does not look if any are left.

    A mask that is longer than the prompt says that those tokens have been cut off already.
    """
    length = max(prompt.shape[1], mask.shape[-1] if isinstance(mask, Tensor) else 0)
    if cached >= max(length, 1):
        raise ValueError(
            f"latenta: the cache must hold fewer tokens than the prompt's {length}, got "
            f"{cached}; an earlier call of generate, finished or not, has added its own"
        )


def is_attached(module: nn.Module) -> bool:
    return isinstance(vars(module).get(slot_of(module)), Guard)


def attach(module: nn.Module) -> None:
    """Only to a model that takes a cache."""
    if inspect.signature(type(module).forward).parameters.keys() & {"cache", "past_key_values"}:
        Guard.attach(module)
        ReplicaGuard.attach(module)
        if hasattr(type(module), PromptGuard.method):
            PromptGuard.attach(module)
