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


def assert_agree(actual, expected, shape):
    tolerance = 1e-3
    error = errors(actual, expected)
    # Where two keys tie for the last place in the top k, rounding picks either. That changes a few
    # tokens by the share of one key.
    outliers = 0.02 if shape.top_k else 0
    assert np.mean(error > tolerance) <= outliers
    assert np.median(error[sum(PREFILL) :]) < tolerance
    assert error.max() < 0.2


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("sequences", "layout"), [(1, "separate"), (2, "separate"), (2, "unified")]
)
def test_the_logits_are_those_of_llama_cpp_alone(name, sequences, layout, logits):
    shape = SHAPES[name]
    expected, _ = logits(shape, sequences=sequences, layout=layout)
    actual, done = logits(shape, sequences=sequences, layout=layout, plugin=True)

    assert_agree(actual, expected, shape)
    for operator in ("FLASH_ATTN_EXT", *(("LIGHTNING_INDEXER", "TOP_K") if shape.top_k else ())):
        assert done.nodes(operator)["ran"] >= len(PREFILL + DECODE)
        assert done.nodes(operator)["declined"] == 0
    assert bool(done.nodes()["sparse"]) or not shape.top_k


@pytest.mark.parametrize("name", SHAPES)
def test_a_q8_0_cache_gives_those_logits(name, logits):
    shape = SHAPES[name]
    expected, _ = logits(shape, "q8_0")
    actual, done = logits(shape, "q8_0", plugin=True)

    # ggml rounds the queries to int8 here. So both differ from the f16 cache's logits, and latenta
    # must not be much further from those.
    exact, _ = logits(shape)
    for phase in (slice(sum(PREFILL)), slice(sum(PREFILL), None)):
        assert np.median(errors(actual, expected)[phase]) < 0.02
        assert np.median(errors(actual, exact)[phase]) < 1.5 * np.median(
            errors(expected, exact)[phase]
        )
    # ggml rounds the indexer's queries too, so many tokens of a sparse model get another last key.
    assert np.quantile(errors(actual, expected), 0.98) < (0.15 if shape.top_k else 0.02)
    assert np.isfinite(actual).all()
    assert done.nodes()["ran"] >= len(PREFILL + DECODE)
    assert done.nodes()["declined"] == 0


@pytest.mark.parametrize("name", ["deepseek32", "deepseek4"])
def test_the_sparse_models_drop_keys_that_matter(name, logits):
    shape = SHAPES[name]
    (sparse, _), (dense, _) = logits(shape), logits(replace(shape, top_k=1024))

    assert np.median(errors(sparse, dense)[300:]) > 0.05


@pytest.mark.parametrize("expand", ["0", "1"])
def test_both_forms_of_prefill_give_those_logits(expand, logits):
    shape = SHAPES["deepseek2"]
    actual, done = logits(shape, plugin=True, LATENTA_GGML_EXPAND=expand)

    assert_agree(actual, logits(shape)[0], shape)
    expanded = done.nodes()["expanded"]
    assert expanded >= shape.layers * len(PREFILL) if expand == "1" else expanded == 0
