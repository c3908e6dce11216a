"""Tiny seeded models give the logits of llama.cpp alone, in prefill and in decode."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from llama.models import Shape, write_random
from llama.programs import run

# Every expert is used, so that rounding cannot change the router's choice.
MOE = {"experts": 2, "experts_used": 2}
SPARSE = {"q_rank": 64, "indexer_heads": 32, "top_k": 64}
SHAPES = {
    "deepseek2": Shape("deepseek2", heads=4, **MOE),
    "deepseek32": Shape("deepseek32", heads=4, **SPARSE),
    "deepseek4": Shape("deepseek4", layers=3, heads=4, key_dim=512, value_dim=512, **MOE, **SPARSE),
}
# Two prefills, the second over a past, then a short batch and steps of decode.
PREFILL, DECODE = (300, 200), (3, *[1] * 12)


@pytest.fixture(scope="module")
def logits(compiled, tmp_path_factory):
    program, folder = compiled("logits", "-lllama"), tmp_path_factory.mktemp("models")

    @cache
    def compute(shape, dtype="f16", sequences=1, layout="separate", plugin=False, **variables):
        model = write_random(folder / "model.gguf", shape)
        command = [program, model, dtype, sequences, layout, *PREFILL, *DECODE]
        done = run(command, plugin, **variables)
        rows = np.loadtxt(done.output.splitlines())
        return rows.reshape(sum(PREFILL + DECODE), sequences, shape.vocabulary), done

    return compute


def errors(actual, expected):
    """The relative error of each token's logits."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
