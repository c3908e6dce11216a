"""An enabled model takes what the stock model takes, and gives what it gives."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer

import latenta
from latenta.bench.measure import peak_memory
from models import (
    assert_logits_close,
    attention_layers,
    build,
    cache_of,
    is_older_than,
    padded,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def both(kernels):
    """Runs a function on the stock model and on the enabled one."""

    def run(function, variant="deepseek_v3 yarn bias", **overrides):
        model = build(variant, **overrides)
        torch.manual_seed(0)
        expected = function(model)
        assert not kernels
        torch.manual_seed(0)
        ours = function(latenta.enable(model))
        assert kernels["mla_preprocess"] > 0
        return ours, expected

    return run


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 8},
    ],
    ids=["sampling", "beams", "no cache", "static cache", "chunked prefill"],
)
def test_ways_to_generate(both, options, side):
    ours, stock = both(
        lambda model: model.generate(**padded([21, 9], side), max_new_tokens=10, **options)
    )
    assert ours.tolist() == stock.tolist()


def test_assisted_decoding(both, kernels):
    # A weaker copy of the model, so that drafts are both accepted and rejected.
    assistant = build("deepseek_v3 yarn bias")
    attention_layers(assistant)[1].scaling *= 0.7
    assistant.generation_config.assistant_confidence_threshold = 0.0
    ours, stock = both(
        lambda model: model.generate(tokens(1, 20), max_new_tokens=30, assistant_model=assistant)
    )
    assert ours.tolist() == stock.tolist()
    assert 2 * 2 < kernels["mla_preprocess"] < 2 * 30


def test_a_conversation_continues_its_cache_across_padding(both):
    def converse(model):
        first, second = padded([12, 5]), padded([3, 90])
        output = model.generate(**first, max_new_tokens=4, return_dict_in_generate=True)
        ids = torch.cat([output.sequences, second["input_ids"]], dim=1)
        mask = torch.cat(
            [first["attention_mask"], torch.ones(2, 4).long(), second["attention_mask"]], 1
        )
        return model.generate(
            ids, attention_mask=mask, past_key_values=cache_of(output), max_new_tokens=300
        )

    ours, stock = both(converse)
    assert ours.tolist() == stock.tolist()


@pytest.mark.parametrize("variant", ["deepseek_v2", "mistral4"])
def test_any_padding_mask(both, variant):
    mask = tokens(3, 200) % 3 > 0
    mask[:, 0] = mask[1, :40] = True
    mask[1, 40:] = False
    assert_logits_close(
        *both(lambda model: model(tokens(3, 200), attention_mask=mask).logits, variant)
    )


def test_packed_positions_start_new_sequences(both):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0], [0, 1, 2, 3, 4, 5, 0, 1, 2]])
    ids = tokens(2, 9)
    assert_logits_close(
        *both(lambda model: model(ids, position_ids=positions, use_cache=False).logits)
    )


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_a_4d_mask_that_is_causal(both, additive, kind):
    sees = torch.ones(2, 1, 9, 9).tril().bool()
    if kind == "padded":
        sees[1, ..., 3:5] = False
    else:
        sees[1, :, 4:, :4] = False
    mask = torch.zeros(sees.shape).masked_fill(~sees, torch.finfo().min) if additive else sees
    assert_logits_close(*both(lambda model: model(tokens(2, 9), attention_mask=mask).logits))


def test_an_eager_model_and_positional_arguments(both):
    inputs = padded([9, 4], "right").values()
    ours, stock = both(
        lambda model: model.model(*inputs).last_hidden_state, attn_implementation="eager"
    )
    assert_logits_close(ours, stock)


def test_an_attention_module_called_alone(both):
    def call(model):
        hidden = model.model.embed_tokens(tokens(2, 9))
        angles = model.model.rotary_emb(hidden, torch.arange(9)[None])
        return attention_layers(model)[0](hidden, angles, None)[0]

    assert_logits_close(*both(call))


@pytest.mark.parametrize("static", [False, True])
def test_a_decode_step_does_not_copy_the_cache(static):
    model = latenta.enable(build("youtu", kv_lora_rank=512, max_position_embeddings=9000))
    cache = StaticCache(model.config, 9000) if static else DynamicCache()
    model(tokens(1, 8000), past_key_values=cache)
    address = cache.layers[0].keys.data_ptr()
    before = torch.get_num_threads()
    torch.set_num_threads(1)  # Each thread has a workspace.
    peak = peak_memory(lambda: [model(tokens(1, 1), past_key_values=cache) for _ in range(5)])
    torch.set_num_threads(before)
    assert cache.get_seq_length() == 8005
    assert cache.layers[0].keys.data_ptr() == address
    assert peak < cache.layers[0].keys.nbytes / 10


def test_a_padded_prefill_builds_no_square_mask():
    model = latenta.enable(build("youtu", max_position_embeddings=12_000))
    assert peak_memory(lambda: model(**padded([12_000, 11_000]))) < 12_000**2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_cache_is_a_plain_one_and_goes_its_own_way(duplicate):
    model, ids = latenta.enable(build("youtu")), tokens(2, 12)
    ids[1, :10] = ids[0, :10]
    expected = model(ids).logits[:, -1]
    original = cache_of(model(ids[:1, :10], use_cache=True))
    caches = original, duplicate(original)
    assert type(caches[1].layers[0]) is DynamicLayer
    for place in (10, 11):
        logits = [
            model(ids[b, place].view(1, 1), past_key_values=caches[b]).logits[0] for b in (0, 1)
        ]
    assert_logits_close(torch.cat(logits), expected)


def test_tensors_taken_from_a_cache_never_change():
    model = latenta.enable(build("youtu"))
    cache = cache_of(model(tokens(1, 10), use_cache=True))
    taken = cache.layers[0].keys
    before = taken.clone()
    cache.crop(-3)
    model(tokens(1, 2, seed=1), past_key_values=cache)
    assert torch.equal(taken, before)
    assert torch.equal(cache.layers[0].keys[:, :, :7], before[:, :, :7])


def test_a_cache_may_be_edited_and_reset(both):
    def edit(model):
        cache = cache_of(model(tokens(3, 10), use_cache=True))
        cache.batch_select_indices(torch.tensor([2, 0]))
        model(tokens(2, 1), past_key_values=cache)
        cache.batch_repeat_interleave(2)
        first = model(tokens(4, 2), past_key_values=cache).logits
        cache.reset()
        cache = None if is_older_than((5, 18)) and cache.get_seq_length() else cache  # Only zeroed
        return first, model(tokens(4, 2), past_key_values=cache).logits

    assert_logits_close(*both(edit))
