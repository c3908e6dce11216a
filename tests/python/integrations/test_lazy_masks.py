"""`attn_implementation="latenta"` builds no large mask."""

from copy import deepcopy

import pytest
import torch
from plain_models import build_plain
from transformers import DynamicCache, StaticCache, masking_utils

from latenta.bench.measure import peak_memory
from latenta.integrations.transformers import implementation, lazy_masks
from models import assert_logits_close, padded, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def masks(monkeypatch):
    """Makes every prompt's mask lazy, and gets each of them."""
    made, make = [], lazy_masks.LazyMask.of
    monkeypatch.setattr(implementation, "LEAST_LAZY_ENTRIES", 0)
    monkeypatch.setattr(lazy_masks, "_MOST_ENTRIES", 200)
    monkeypatch.setattr(lazy_masks.LazyMask, "of", lambda x: made.append(make(x)) or made[-1])
    return made


def both(variant):
    stock = build_plain(variant)
    model = deepcopy(stock)
    model.set_attn_implementation("latenta")
    return model, stock


HOLES = (torch.arange(60).view(2, 30) % 7 > 1).long()


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("padding", ["left", "right", "holes", "none"])
@pytest.mark.parametrize("cache", ["dynamic", "full", "static"])
def test_prompts_in_two_chunks(variant, padding, cache, masks):
    mask = padded([30, 30 if padding == "none" else 11], padding)["attention_mask"]
    mask, ids, results = HOLES if padding == "holes" else mask, tokens(2, 30), []
    for model in both(variant):
        past = {
            "dynamic": DynamicCache(config=model.config),
            "full": DynamicCache(),
            "static": StaticCache(model.config, max_cache_len=40),
        }[cache]
        parts = [
            model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=past).logits
            for a, b in ((0, 17), (17, 30))
        ]
        results.append(torch.cat(parts, 1)[mask.bool()])
    assert_logits_close(*results)
    assert masks
    assert all(each.built is None for each in masks)


def test_packed_sequences_are_read_in_parts(masks):
    positions = torch.cat([torch.arange(n) for n in (12, 1, 20)])[None]
    results = [x(tokens(1, 33), position_ids=positions, use_cache=False) for x in both("mistral")]
    assert_logits_close(*(each.logits for each in results))
    assert [each.built for each in masks] == [None]


def test_whatever_reads_or_changes_the_mask_gets_the_real_one(masks):
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 5:, 4] = False

    models, inputs = both("llama"), padded([12, 9])
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    real = inputs["attention_mask"].bool()
    assert_logits_close(*(model(**inputs).logits[real] for model in models))
    assert not torch.equal(masks[0], masking_utils.sdpa_mask(**masks[0].recipe))


def test_memory_grows_with_the_tokens_alone():
    model = build_plain("mistral", attn_implementation="latenta")
    short, long = (
        peak_memory(lambda n=n: model(**padded([n, n - 50]), logits_to_keep=1))
        for n in (2000, 8000)
    )
    assert long < 4.4 * short
