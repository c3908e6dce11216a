"""`enable` on DeepSeek-V4, against the stock model."""

from copy import deepcopy

import pytest
import torch
from transformers import DynamicCache, StaticCache
from transformers.integrations.finegrained_fp8 import FP8GroupedLinear, FP8Linear

import latenta
from latenta import (
    CompressedAllocator,
    CompressedAttention,
    CompressedWeights,
    Projection,
    UnsupportedError,
)
from latenta.models.deepseek_v4 import OLDEST
from latenta.models.synthetic import CompressedShape, Random, v4_model
from latenta.weights.quantization import dequantize, to_fp8
from models import is_older_than

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.skipif(is_older_than(OLDEST), reason="latenta refuses this transformers' V4"),
]

KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
TINY = CompressedShape(48, 24, 4, 32, 8, 2, 16, window=6, index_heads=24, index_head=16)
TOKENS = torch.randint(256, (3, 45), generator=Random().generator)


def pair(shape=TINY, dtype=torch.float32, kinds=KINDS, **options):
    rates = {KINDS[1]: 4, KINDS[2]: 8}
    stock = v4_model(shape, kinds, dtype, index_topk=3, compress_rates=rates)
    for name, parameter in stock.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            parameter.detach().copy_(Random(seed=len(name)).normal(*parameter.shape))
    return stock, latenta.enable(deepcopy(stock), **options)


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def mask_of(*padding):
    mask = torch.ones_like(TOKENS)
    for row, columns in zip(mask, padding, strict=False):
        row[columns] = 0
    return mask


MASKS = {
    "none": None,
    "left": mask_of(slice(7), slice(2)),
    "right": mask_of(slice(36, None), slice(44, None)),
    "holes": mask_of(slice(18, 21), slice(9, 30)),
}


@pytest.mark.parametrize("kinds", [KINDS, KINDS[:1]], ids=["all kinds", "only sliding"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_logits_of_every_column(kernels, kinds, mask, use_cache):
    stock, ours = (x(TOKENS, MASKS[mask], use_cache=use_cache).logits for x in pair(kinds=kinds))
    assert_same(ours, stock)
    assert kernels["sparse_mla"] >= len(kinds)


@pytest.mark.parametrize("mask", MASKS)
def test_a_cache_is_continued_by_either_model(mask):
    stock, ours = pair()
    expected, cache, logits = (
        stock(TOKENS, MASKS[mask]).logits,
        DynamicCache(config=stock.config),
        [],
    )
    ends = [3, 4, 17, 19, 20, 21, 32, 33, 40, 45]
    for i, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        own = None if MASKS[mask] is None else MASKS[mask][:, :end]
        logits.append(
            (stock if i % 3 == 2 else ours)(TOKENS[:, first:end], own, past_key_values=cache).logits
        )
    assert_same(torch.cat(logits, 1), expected)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 5}, {"assistant_model": True}]
)
def test_generation(kernels, options):
    stock, ours = pair()
    inputs = {"input_ids": TOKENS[:, :20], "attention_mask": MASKS["left"][:, :20]}
    if "num_beams" not in options and options:
        inputs = {"input_ids": TOKENS[:1, :9].repeat(1, 2)}
    common = {"max_new_tokens": 14, "do_sample": False, "pad_token_id": 0, **inputs}
    expected = stock.generate(**common, num_beams=options.get("num_beams", 1))
    if "assistant_model" in options:
        options = {"assistant_model": latenta.enable(deepcopy(stock))}
        options["assistant_model"].lm_head.weight[::3] = 0
    assert ours.generate(**common, **options).tolist() == expected.tolist()
    assert kernels["compress"]


def test_bfloat16_errs_no_more_than_the_stock_model():
    stock, ours = pair(dtype=torch.bfloat16, prepare=True)
    exact = deepcopy(stock).float()(TOKENS[:, :15]).logits
    errors = [(x(TOKENS[:, :15]).logits - exact).norm() for x in (stock, ours)]
    assert errors[1] < 1.2 * errors[0]


def test_fp8_weights_stay_fp8():
    stock, ours = pair(CompressedShape(128, 128, 4, 64, 8, 2, 128, 6, 24, 16))
    _, quantised = pair(CompressedShape(128, 128, 4, 64, 8, 2, 128, 6, 24, 16), weight_quant="fp8")
    for name, plain in stock.named_modules():
        if name.endswith(("q_a_proj", "q_b_proj", "self_attn.kv_proj", "o_a_proj", "o_b_proj")):
            codes, sizes = to_fp8(Projection(plain.weight)), plain.weight.shape[::-1]
            plain.weight.copy_(dequantize(codes, torch.float32))
            grouped = name.endswith("o_a_proj")
            module = (
                FP8GroupedLinear(*sizes, 2, (128, 128))
                if grouped
                else FP8Linear(*sizes, (128, 128))
            )
            module.weight.data, module.weight_scale_inv.data = codes.weight, codes.scale
            ours.set_submodule(name, module)
    for model in (ours, quantised):
        assert_same(model(TOKENS).logits, stock(TOKENS).logits)
    weights = CompressedWeights.from_module(ours.model.layers[1].self_attn)
    assert isinstance(weights.out_down, latenta.Fp8Projection)


def test_the_paged_layer_takes_a_module_and_its_configuration():
    stock, _ = pair()
    seen = {}
    for block in stock.model.layers:
        block.self_attn.register_forward_hook(
            lambda module, _, named, out: seen.update(
                {module: (named["hidden_states"][0], out[0][0])}
            ),
            with_kwargs=True,
        )
    stock(TOKENS[:1])
    allocator = CompressedAllocator(1, window=6)
    batch = allocator.extend({0: 45})
    for i, (module, (hidden, expected)) in enumerate(seen.items()):
        layer = CompressedAttention(CompressedWeights.from_module(module))
        cos_sin = latenta.rope_table_for(stock.config.to_dict(), 45, layer=i)
        assert_same(layer(hidden, cos_sin, layer.allocate_caches(allocator), batch), expected)


def test_a_failed_step_is_taken_back():
    stock, ours = pair()
    cache = ours(TOKENS[:, :18]).past_key_values
    hook = ours.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ours(TOKENS[:, :9], past_key_values=cache)
    hook.remove()
    assert_same(ours(TOKENS[:, 18:], past_key_values=cache).logits, stock(TOKENS).logits[:, 18:])


def test_what_it_cannot_do_is_refused_by_name():
    stock, ours = pair()
    packed = torch.arange(45)[None] % 20
    for text, arguments in {
        "StaticCache": {"past_key_values": StaticCache(ours.config, 64)},
        "output_attentions": {"output_attentions": True},
        "packed": {"position_ids": packed, "use_cache": False},
        "attention_mask": {"attention_mask": torch.zeros(3, 1, 45, 45)},
    }.items():
        with pytest.raises(UnsupportedError, match=text):
            ours(TOKENS, **arguments)
    with pytest.raises(UnsupportedError, match="cache_quant"):
        latenta.enable(stock, cache_quant="fp8")
    ours.model.layers[1].self_attn.q_b_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="q_b_proj has a hook"):
        ours(TOKENS)
    assert torch.equal(latenta.disable(ours)(TOKENS).logits, stock(TOKENS).logits)


def test_the_name_at_load_time_gives_what_enable_gives(tmp_path, kernels):
    stock, ours = pair(linear=False)
    stock.save_pretrained(tmp_path)
    named = type(stock).from_pretrained(tmp_path, attn_implementation="latenta")
    assert torch.equal(named(TOKENS, MASKS["left"]).logits, ours(TOKENS, MASKS["left"]).logits)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(named.generate(TOKENS[:1], **options), stock.generate(TOKENS[:1], **options))
    kernels.clear()
    named.set_attn_implementation("eager")
    assert_same(named(TOKENS).logits, stock(TOKENS).logits)
    assert not kernels
    stock.set_attn_implementation("latenta")
    with pytest.raises(UnsupportedError, match=r"call latenta\.enable"):
        stock(TOKENS)
