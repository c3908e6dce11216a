"""Valid calls of the functions that take a transformers model, its configuration or its files."""

import tempfile
from functools import cache
from pathlib import Path

import torch

import latenta
import models
from arguments.cases import COMPRESSED, Case, add
from latenta import MLAWeights
from latenta.models.synthetic import v4_model


@cache
def model():
    return models.build("deepseek_v3")


@cache
def folder():
    kept = tempfile.TemporaryDirectory()
    model().save_pretrained(kept.name)
    return kept


@cache
def compressed_module():
    return v4_model(COMPRESSED, ["sliding_attention"], torch.float32).model.layers[0].self_attn


def tensors():
    named = {"tensors": model().state_dict(), "config": model().config}
    return named | {"prefix": "model.layers.0.self_attn.", "layer": 0}


add("enable", lambda: Case(latenta.enable, {"model": model()}, latenta.disable))
add(
    "from_pretrained",
    lambda: Case(
        latenta.from_pretrained,
        {"name": Path(folder().name), "dtype": torch.float32},
        latenta.disable,
        free=("subfolder", "variant"),
    ),
)
add("disable", lambda: Case(latenta.disable, {"model": model()}))
add(
    "rope_table_for",
    lambda: Case(latenta.rope_table_for, {"config": model().config, "positions": 4}),
)
add(
    "MLAWeights.from_module",
    lambda: Case(MLAWeights.from_module, {"attention": models.attention_layers(model())[0]}),
)
add("MLAWeights.from_tensors", lambda: Case(MLAWeights.from_tensors, tensors()))
add(
    "MLAWeights.from_pretrained",
    lambda: Case(
        MLAWeights.from_pretrained,
        {"checkpoint": Path(folder().name), "layer": 0},
        free=("subfolder", "variant"),
    ),
)
add(
    "CompressedWeights.from_module",
    lambda: Case(latenta.CompressedWeights.from_module, {"attention": compressed_module()}),
)
