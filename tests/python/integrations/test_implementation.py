"""attn_implementation="latenta", against the same models on SDPA."""

import subprocess
import sys
from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

import latenta
from latenta.backends.native import NATIVE
from latenta.integrations.transformers.implementation import attention
from latenta.integrations.transformers.key_ranges import read_ranges
from latenta.models.synthetic import Random
from models import VOCABULARY, assert_logits_close, padded, tokens
from support import NAN, offsets, seeds

pytestmark = pytest.mark.usefixtures("no_grad")

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 6},
    "gpt_neox": {},
}


def pair(model_type, auto=AutoModelForCausalLM, stock="sdpa", **settings):
    """The same weights on latenta and on stock attention."""
    config = AutoConfig.for_model(model_type, **SMALL | DECODERS.get(model_type, {}) | settings)
    models = [
        auto.from_config(deepcopy(config), attn_implementation=name).eval()
        for name in ("latenta", stock)
    ]
    for model in models:
        Random(torch.float32).fill(model)
    return models


@pytest.mark.parametrize("model_type", DECODERS)
@pytest.mark.parametrize(
    ("lengths", "side"), [([21, 21], "left"), ([21, 9, 1], "left"), ([21, 9], "right")]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"prefill_chunk_size": 8}],
    ids=["greedy", "beams", "static cache", "chunked prefill"],
)
def test_generation(model_type, lengths, side, options, kernels):
    options = options | {
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, stock = (model.generate(**padded(lengths, side), **options) for model in pair(model_type))
    assert ours.sequences.tolist() == stock.sequences.tolist()
    assert_logits_close(ours.logits, stock.logits)
    assert kernels["varlen_attention"] >= 2 * 6


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_encoder_with_padding(side, kernels):
    inputs = padded([30, 7], side)
    ours, stock = (model(**inputs).last_hidden_state for model in pair("bert", AutoModel))
    assert_logits_close(ours, stock)
    assert kernels == {"varlen_attention": 2}


def test_cross_attention(kernels):
    sizes = {
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    models = pair("bart", AutoModelForSeq2SeqLM, **sizes)
    assert_logits_close(
        *(x(**padded([30, 7], "right"), decoder_input_ids=tokens(2, 5)).logits for x in models)
    )
    assert kernels == {"varlen_attention": 4}


@pytest.mark.parametrize("described", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(described, kernels):
    (ours, stock), ids, counts = pair("llama"), tokens(1, 30), [11, 1, 18]
    inputs = {
        "position_ids": torch.cat([torch.arange(n) for n in counts])[None],
        "use_cache": False,
    }
    if described == "cu_seq_lens":  # With a cache, transformers builds no mask from the positions.
        inputs |= {
            "cu_seq_lens_q": offsets(counts),
            "cu_seq_lens_k": offsets(counts),
            "use_cache": True,
        }
    alone = torch.cat([stock(part).logits for part in ids.split(counts, 1)], 1)
    assert_logits_close(ours(ids, **inputs).logits, alone)
    assert kernels == {"varlen_attention": 2}


def test_a_padded_prompt_is_one_call_and_its_mask_is_read_once(monkeypatch, kernels):
    read = []
    monkeypatch.setattr(
        sys.modules[attention.__module__],
        "read_ranges",
        lambda *x: read.append(read_ranges(*x)) or read[-1],
    )
    pair("llama")[0](**padded([30, 7]))
    assert [ranges.cu_seqlens_q.diff().tolist() for ranges in read] == [[30, 23, 7]]
    assert kernels == {"varlen_attention": 2}


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12)),
    flags=st.tuples(*[st.booleans()] * 4),
    seed=seeds,
)
def test_any_ranges_of_keys_around_any_padding(shape, flags, seed):
    (batch, queries, keys), (gaps, shared, additive, by_token) = shape, flags
    random, rows = Random(torch.float32, seed), 1 if shared else batch

    def walk(*steps):
        chosen = torch.randint(len(steps), (rows, 1, queries, 1), generator=random.generator)
        return torch.tensor(steps)[chosen].cumsum(2)

    real = (random.normal(rows, 1, 1, keys) > -0.5) | (not gaps)
    mask = (
        real
        & (real.cumsum(3) > walk(0, 0, 0, 1, 1, 2, -1))
        & (real.cumsum(3) <= 2 + walk(0, 0, 1, 1, 1, 3, -2))
    )
    q = random.normal(batch, 4, queries, 8)
    k = (
        random.normal(batch, keys, 2, 8).transpose(1, 2)
        if by_token
        else random.normal(batch, 2, keys, 8)
    )
    v = random.normal(batch, 2, keys, 5)
    expected = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
    unseen = ~mask.any(2)[..., None]
    k.masked_fill_(unseen, NAN), v.masked_fill_(unseen, NAN)
    if additive:
        mask = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo().min)
    torch.testing.assert_close(attention(None, q, k, v, mask)[0], expected)


@pytest.mark.parametrize("lengths", [[40, 40], [40, 9]])
def test_a_model_with_sinks_and_sliding_layers(lengths, kernels):
    settings = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6}
    settings |= {"num_local_experts": 2, "num_experts_per_tok": 1}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    models = pair("gpt_oss", stock="eager", **settings)
    for model in models:
        for block in model.model.layers:
            block.self_attn.sinks.copy_(torch.tensor([-1.0, 2, 4, 7]))
    ours, stock = (model.generate(**padded(lengths), **options) for model in models)
    assert_logits_close(ours.logits, stock.logits)
    assert kernels == {"varlen_attention": 2 * 4}


def test_a_sliding_window_is_one_run_with_or_without_its_mask():
    q, k, v = Random(torch.float32).normal(3, 2, 2, 50, 8)
    mask = torch.ones(1, 1, 50, 50, dtype=torch.bool).tril().triu(-6)
    ranges = read_ranges(mask, 2, 50, 50)
    assert (ranges.cu_seqlens_q.tolist(), ranges.window) == ([0, 50, 100], 7)
    expected = scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    for given_mask in (mask, None):
        out = attention(None, q, k, v, given_mask, sliding_window=7)[0]
        torch.testing.assert_close(out, expected)


CAUSAL = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"attention_mask": CAUSAL.long()}, "neither boolean nor floating-point"),
        ({"attention_mask": CAUSAL[0, 0]}, "four axes"),
        ({"sliding_window": 3, "is_causal": False}, "sliding window of 3 over 4 keys"),
        ({"position_bias": torch.zeros(1, 2, 4, 4), "cu_seq_lens_q": offsets([1, 3])}, "packed"),
        ({"output_attentions": True}, "output_attentions"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
def test_what_cannot_be_computed_is_refused(options, problem, kernels):
    with pytest.raises(latenta.UnsupportedError, match=problem):
        attention(None, *torch.zeros(3, 1, 2, 4, 8), **{"attention_mask": None} | options)
    assert not kernels


def test_a_model_with_its_own_attention_is_refused():
    with pytest.raises(latenta.UnsupportedError, match="computes attention by itself"):
        pair("bloom", stock="eager")[0](tokens(1, 5))


GENERATION = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize("lengths", [[21, 21], [21, 9]])
def test_gemma_caps_its_scores(lengths, kernels):
    settings = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6}
    settings |= {"query_pre_attn_scalar": 1, "stock": "eager"}
    uncapped = pair("gemma2", attn_logit_softcapping=None, **settings)[1]
    ours, stock, other = (
        model.generate(**padded(lengths), **GENERATION).logits
        for model in (*pair("gemma2", attn_logit_softcapping=2.0, **settings), uncapped)
    )
    assert_logits_close(ours, stock)
    assert not torch.allclose(other[0], stock[0], atol=0.01)
    assert kernels == {"varlen_attention": 2 * 4}


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("lengths", [[21, 21], [21, 9]])
def test_t5_adds_its_position_bias(lengths, cache, kernels):
    settings = {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    models = pair("t5", AutoModelForSeq2SeqLM, stock="eager", **settings)
    for model in models:
        for name, weight in model.named_parameters():
            if "relative_attention_bias" in name:
                weight.copy_(3 * Random(torch.float32).normal(*weight.shape))
    inputs = padded(lengths, "right") | {"decoder_input_ids": tokens(2, 5)}
    assert_logits_close(*(model(**inputs).logits for model in models))
    assert kernels == {"varlen_attention": 6}
    options = GENERATION | {"cache_implementation": cache}
    assert_logits_close(*(model.generate(**inputs, **options).logits for model in models))
    assert kernels == {"varlen_attention": 6 + 2 + 4 * 4}


@pytest.mark.parametrize("kind", ["gaps", "finite", "by head"])
def test_any_mask_in_prefill_and_in_later_steps(kind, kernels):
    noise = Random(torch.float32).normal(2, 4 if kind == "by head" else 1, 14, 14)
    sees = ((noise > 0) | torch.eye(14, dtype=torch.bool)).tril()
    additive = (noise * (kind == "finite")).masked_fill(~sees, torch.finfo().min)
    masks, ids = (additive if kind == "finite" else sees, additive), tokens(2, 14)

    def logits(model, mask):
        cache = None
        for begin, end in pairwise([0, 12, 13, 14]):
            step = model(
                ids[:, begin:end], attention_mask=mask[:, :, begin:end, :end], past_key_values=cache
            )
            cache = step.past_key_values
            yield step.logits

    ours, stock = map(logits, pair("llama", stock="eager"), masks)
    assert_logits_close(torch.cat([*ours], 1), torch.cat([*stock], 1))
    assert kernels == {"varlen_attention": 2 * 3}


def test_a_gradient_of_the_bias_alone_is_an_error_in_backward():
    bias = torch.zeros(1, 2, 4, 4, requires_grad=True)
    with torch.enable_grad():
        loss = attention(None, *torch.zeros(3, 1, 2, 4, 8), None, position_bias=bias)[0].sum()
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()


def test_autocast_and_compile(kernels):
    (ours, stock), inputs = pair("llama"), padded([21, 9])
    assert_logits_close(
        torch.compile(ours, backend="eager")(**inputs).logits, stock(**inputs).logits
    )
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=0.3, rtol=0)
    assert kernels == {"varlen_attention": 4}


def test_a_gradient_is_an_error_in_backward():
    with torch.enable_grad():
        loss = pair("llama")[0](tokens(1, 5)).logits.sum()
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()


@pytest.mark.parametrize(
    "order", ["latenta, transformers.modeling_utils", "transformers.modeling_utils, latenta"]
)
def test_importing_latenta_registers_it_in_either_order(order):
    script = f"""import {order}
assert "latenta" in transformers.AttentionInterface()
assert "latenta" in transformers.AttentionMaskInterface()"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.fixture(scope="module")
def trained():
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
        try:
            model = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, attn_implementation="latenta"
            )
            return model, AutoTokenizer.from_pretrained(name, padding_side="left")
        except OSError as error:
            reason = f"no trained model can be downloaded: {error}"
    pytest.skip(reason)


def test_trained_weights_generate_the_stock_text_in_a_padded_batch(trained, kernels):
    model, tokenizer = trained
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The first computers filled whole rooms, and", "Once upon a time", "A"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    ours = model.generate(**inputs, **options)
    model.set_attn_implementation("sdpa")
    assert ours.tolist() == model.generate(**inputs, **options).tolist()
    assert kernels == {"varlen_attention": 16 * model.config.num_hidden_layers}


def test_probabilities_are_rounded_as_in_sdpa_unless_that_is_turned_off(monkeypatch):
    (model, _), seen, native = pair("llama"), [], NATIVE["varlen_attention"]

    def watched(resources, call):
        seen.append(call["round_probabilities"])
        native(resources, call)

    monkeypatch.setitem(NATIVE, "varlen_attention", watched)
    model(**padded([5, 3]))
    model(tokens(1, 3), round_probabilities=False)
    model.config.round_probabilities = False
    model(tokens(1, 3))
    assert seen == [True] * 2 + [False] * 4
