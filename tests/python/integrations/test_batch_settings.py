"""Continuous batching and the server read a generation config as `generate` does."""

from copy import deepcopy
from queue import Queue

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import latenta
from latenta import UnsupportedError
from models import build, tokens
from mrope_models import build_mrope

pytest.importorskip(
    "transformers.generation.continuous_batching.cache_allocators.compressed_latents",
    reason="this transformers keeps no latents in its pages",
)
pytestmark = pytest.mark.usefixtures("no_grad")

PROMPTS = [tokens(30, seed=i).tolist() for i in range(3)]


def batched(model, config, **options):
    """The cache is so small that a request is evicted."""
    small = ContinuousBatchingConfig(page_size=8, num_blocks=12, safety_margin=0.0)
    results = model.generate_batch(PROMPTS, deepcopy(config), small, **options)
    return [x.generated_tokens for x in results.values()]


def alone(model, config):
    return [model.generate(torch.tensor([x]), config)[0, len(x) :].tolist() for x in PROMPTS]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0, "begin_suppress_tokens": list(range(50))},
        {"no_repeat_ngram_size": 1, "forced_eos_token_id": 3},
        {"sequence_bias": [[[5], 99.0]], "eos_token_id": 5, "min_new_tokens": 4},
    ],
)
def test_settings_that_read_earlier_tokens_are_honoured(settings, kernels):
    stock, config = build("youtu"), GenerationConfig(max_new_tokens=6, **settings)
    expected = alone(stock, config)
    assert expected != alone(stock, GenerationConfig(max_new_tokens=6))
    model = latenta.enable(stock)
    for _ in range(2):
        assert batched(model, config, persistent_manager=True) == expected
    assert kernels["mla_decode"]


def test_what_would_be_ignored_is_refused_by_name():
    model = latenta.enable(build("youtu"))
    with pytest.raises(UnsupportedError, match="would ignore temperature"):
        batched(model, GenerationConfig(), max_new_tokens=2, temperature=0.5)
    for name, value in {"num_beams": 2, "stop_strings": ["w1"]}.items():
        with pytest.raises(UnsupportedError, match=name):
            batched(model, GenerationConfig(max_new_tokens=2, **{name: value}))
    assert "generate_batch" not in vars(latenta.disable(model))


def test_the_servers_runner_of_m_rope_models_samples_as_generate_does(kernels):
    from latenta.integrations.transformers.server.runners import Runner
    from latenta.integrations.transformers.server.sampling import Sampling

    model, ids, results = build_mrope("qwen2_vl"), tokens(1, 9) % 50, Queue()
    config = model.generation_config
    config.update(do_sample=True, top_k=20, max_new_tokens=8, repetition_penalty=1.5)
    torch.manual_seed(4)
    expected = model.generate(ids)[0, 9:].tolist()
    runner = Runner(latenta.enable(model), None, lambda _, __, ended: results.put(ended))
    runner.generate(0, {"input_ids": ids}, Sampling(config, seed=4), False)
    assert results.get(timeout=60) == [(0, expected)]
    assert kernels["mrope"]
