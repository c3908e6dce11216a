"""DeepSeek-V3.2 and GLM-5, against their transformers code."""

import io
from copy import deepcopy

import pytest
import torch
from transformers import StaticCache

import latenta
from latenta import MLAWeights, UnsupportedError
from models import (
    SPARSE_VARIANTS,
    assert_logits_close,
    attention_layers,
    build,
    cache_of,
    padded,
    tokens,
)
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")

GREEDY = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(params=SPARSE_VARIANTS)
def pair(request):
    stock = build(request.param)
    return stock, latenta.enable(deepcopy(stock))


@pytest.mark.parametrize(("length", "sparse"), [(12, False), (13, True), (70, True)])
def test_logits_on_either_side_of_top_k(pair, length, sparse, backend, kernels):
    (stock, ours), ids = pair, tokens(2, length)
    for use_cache in (False, True):
        assert_logits_close(ours(ids, use_cache=use_cache).logits, stock(ids).logits)
    indexers = sum(layer.indexer is not None for layer in attention_layers(stock))
    assert (kernels["index_scores"], kernels["sparse_mla"]) == (4 * indexers * sparse, 12 * sparse)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch(pair, side):
    batch = padded([40, 5, 17], side)
    assert_logits_close(*(model(**batch).logits[batch["attention_mask"].bool()] for model in pair))


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_generation_across_top_k(pair, options):
    batch = padded([9] if "prompt_lookup_num_tokens" in options else [30, 8])
    assert torch.equal(*(model.generate(**batch, **GREEDY, **options) for model in pair))


def test_a_padded_cache_crosses_enable_and_disable(pair):
    (stock, ours), (ids, mask) = pair, padded([50, 31]).values()
    if cache_of(stock(ids[:, :1], use_cache=True)).layers[0].keys.shape[1] > 1:
        pytest.skip("this release of transformers caches expanded keys in sparse models")
    expected, past, start = stock(ids, attention_mask=mask).logits, None, 0
    for model, end in [(stock, 25), (ours, 26), (ours, 37), (stock, 39), (ours, 48), (ours, 50)]:
        result = model(
            ids[:, start:end], attention_mask=mask[:, :end], past_key_values=past, use_cache=True
        )
        real = mask[:, start:end].bool()
        assert_logits_close(result.logits[real], expected[:, start:end][real])
        past, start = cache_of(result), end
    past.crop(-4)
    file = io.BytesIO()
    torch.save(past, file)
    assert b"latenta" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model, cache in [(stock, loaded), (ours, deepcopy(past)), (ours, past)]:
        assert_logits_close(
            model(ids[:, 46:], attention_mask=mask, past_key_values=cache).logits, expected[:, 46:]
        )


def test_a_quantised_cache_and_16_bits(pair, kernels):
    stock, ours = pair
    latenta.enable(ours.bfloat16(), cache_quant="int8")
    ids = tokens(1, 40)
    agree = ours(ids, use_cache=True).logits.argmax(2) == stock(ids).logits.argmax(2)
    assert agree.float().mean() > 0.7
    assert kernels["sparse_mla"] == 3


def test_weights_from_a_checkpoint_are_those_of_the_module(pair):
    for layer in attention_layers(pair[0]):
        loaded = MLAWeights.from_tensors(
            layer.state_dict(), layer.config.to_dict(), layer=layer.layer_idx
        )
        own = MLAWeights.from_module(layer)
        assert (loaded.top_k, loaded.scale, loaded.pairing) == (
            12,
            pytest.approx(own.scale),
            own.pairing,
        )
        assert (loaded.indexer is None) == (layer.indexer is None)
        if loaded.indexer is not None:
            assert_same_bits(
                *(
                    [x.q.weight, x.k.weight, x.head_weights.weight, *x.k_norm[:2]]
                    for x in (loaded.indexer, own.indexer)
                )
            )


def test_what_is_not_supported_is_refused(pair):
    stock, ours = pair
    with pytest.raises(UnsupportedError, match=r"use a DynamicCache\(config"):
        ours(tokens(1, 4), past_key_values=StaticCache(ours.config, max_cache_len=8))
    attention_layers(stock)[0].indexer.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="indexer has a hook"):
        latenta.enable(stock)
