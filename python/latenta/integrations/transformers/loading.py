"""Loads a checkpoint for latenta. Without a GPU, transformers alone would widen fp8 weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cache
from typing import Any
from unittest.mock import patch

from latenta.models.completeness import check_complete, check_report
from latenta.models.pretrained import Checkpoint
from latenta.weights.projections import WEIGHT_BLOCK

_METHOD = "latenta_fp8"


@cache
def _register_quantizer() -> None:
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.auto import register_quantization_config, register_quantizer
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
    from transformers.utils.quantization_config import QuantizationMethod

    class Config(FineGrainedFP8Config):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            self.quant_method = _METHOD  # type: ignore[assignment]

    class Quantizer(FineGrainedFP8HfQuantizer):
        def validate_environment(self, *args: Any, **kwargs: Any) -> None:
            """It needs no GPU. From here on, the model is saved and pickled as any fp8 one."""
            self.quantization_config.quant_method = QuantizationMethod.FP8
            self.quantization_config.__class__ = FineGrainedFP8Config
            self.__class__ = FineGrainedFP8HfQuantizer  # type: ignore[assignment]

    register_quantization_config(_METHOD)(Config)
    register_quantizer(_METHOD)(Quantizer)


def _keeping_fp8(config: Any) -> Any:
    """Returns a configuration under which the weights stay in fp8, if the kernels can read them."""
    stated = getattr(config, "quantization_config", None)
    if not isinstance(stated, dict) or stated.get("quant_method") != "fp8":
        return config
    forms = (stated, vars(config.get_text_config()))
    has_fp4 = any(each.get("expert_dtype") not in (None, "fp8") for each in forms)
    if has_fp4 or list(stated.get("weight_block_size") or ()) != [WEIGHT_BLOCK] * 2:
        return config
    _register_quantizer()
    config = deepcopy(config)
    config.quantization_config["quant_method"] = _METHOD
    return config


@contextmanager
def _reading_in_turn() -> Iterator[None]:
    """transformers joins a layer's experts into one tensor. If it mapped the file, or read ahead on
    other threads, it would hold them all twice."""
    from safetensors import safe_open

    def unmapped(*arguments: Any, **keywords: Any) -> Any:
        return safe_open(*arguments, **keywords | {"backend": "pread"})

    with (
        patch("transformers.modeling_utils.safe_open", unmapped),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def load(checkpoint: Checkpoint, dtype: Any, keeps_fp8: bool) -> Any:
    """Refuses weights that do not fit the configuration, where transformers would only warn."""
    check_complete(checkpoint)
    config = _keeping_fp8(checkpoint.config) if keeps_fp8 else checkpoint.config
    sparing = nullcontext() if config is checkpoint.config else _reading_in_turn()
    with checkpoint.reading("the weights"), sparing:
        model, report = checkpoint.model_class.from_pretrained(
            checkpoint.name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **checkpoint.keywords,
        )
    check_report(checkpoint, report)  # A quantiser may ask for other tensors.
    return model
