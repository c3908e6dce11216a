"""Starts transformers' continuous batching on an enabled model.

For SDPA it would build a mask of every new token by every cached one, which fills most of the
memory, and it refuses sparse layers. latenta needs no mask and keeps an indexer's keys in the same
pages, so the scheduler is shown a configuration that says so.
"""

from copy import copy
from inspect import signature
from typing import Any

from latenta._core.errors import UnsupportedError
from latenta.integrations.transformers import batch_settings
from latenta.integrations.transformers.swap import NAME, WeakMethod, is_ours, swap_of
from latenta.models.families import family_of_module, is_mla
from latenta.models.mrope_families import class_of
from latenta.models.plain_families import PLAIN_ATTENTION

_START = "init_continuous_batching"


class _Scheduled:
    """The model, as the scheduler sees it."""

    _supports_flash_attn = False  # Or it would switch to that

    def __init__(self, model: Any) -> None:
        config = copy(model.config.get_text_config())
        config._attn_implementation_internal = "sdpa"  # It takes no name that it does not know.
        if getattr(config, "layer_types", None):
            kinds = config.layer_types
            config.layer_types = [x if "sliding" in x else "full_attention" for x in kinds]
        vars(self).update(_model=model, _layers=_layers_of(model), config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def _get_logits_processor(self, config: Any) -> Any:
        return self._model._get_logits_processor(batch_settings.for_all_requests(config))

    def eval(self) -> "_Scheduled":
        self._model.eval()
        return self

    def __call__(self, **inputs: Any) -> Any:
        if not all(map(swap_of, self._layers)):
            raise UnsupportedError(
                "latenta: this continuous batching began on latenta, and builds no mask for stock "
                "attention; start it again after latenta.disable"
            )
        return self._model(**inputs)


def _is_plain(module: Any) -> bool:
    return class_of(module) in PLAIN_ATTENTION


def _layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if is_mla(module) or _is_plain(module)]


def _start(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    start = getattr(type(model), _START)
    mla = [layer for layer in _layers_of(model) if is_mla(layer)]
    # On a GPU, plain attention keeps the kernels that transformers chooses for it.
    if not all(map(swap_of, _layers_of(model))) or (not mla and model.device.type != "cpu"):
        return start(model, *args, **kwargs)
    if not all(family_of_module("latenta", layer).fits_pages for layer in mla):
        raise UnsupportedError(
            f"latenta: continuous batching is not supported for {model.config.model_type}, whose "
            "layers keep more than latents and index keys; call generate"
        )
    scheduled = _Scheduled(model)
    manager = start(scheduled, *args, **kwargs)
    if any(getattr(manager.continuous_batching_config, "cuda_graph_booleans", ())):
        raise UnsupportedError(
            "latenta: use_cuda_graph is not supported in continuous batching, "
            "as each step's lengths are read on the host"
        )
    if manager.model is scheduled:  # It is not one that was kept from an earlier call.
        batch_settings.apply_the_rest(model, manager)
    scheduled.config._attn_implementation_internal = NAME
    return manager


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    generate = type(model).generate_batch
    for name in sorted(kwargs.keys() - {"max_new_tokens", *signature(generate).parameters}):
        raise UnsupportedError(
            f"latenta: transformers' generate_batch would ignore {name}; set it in a "
            "GenerationConfig, and pass that as generation_config"
        )
    return generate(model, *args, **kwargs)


def attach(model: Any) -> None:
    if hasattr(type(model), _START):
        vars(model)[_START] = WeakMethod(_start, model)
        vars(model)["generate_batch"] = WeakMethod(_generate, model)


def detach(model: Any) -> None:
    if is_ours(vars(model).get("generate_batch")):
        del vars(model)["generate_batch"]
    if is_ours(vars(model).get(_START)):
        del vars(model)[_START]
        model.destroy_cached_continuous_batching_manager()  # Its pages may have other widths.
