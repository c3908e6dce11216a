"""The layer with 8-bit weights and caches, and those weights from a checkpoint."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import latenta
from latenta import (
    Batch,
    LatentCache,
    MLAAttention,
    MLAWeights,
    PageAllocator,
    Projection,
    UnsupportedError,
    reference,
)
from latenta.bench.measure import peak_memory
from latenta.models.synthetic import V2_LITE, LayerShape, Random
from latenta.weights.mla import FORMS
from latenta.weights.quantization import dequantize, with_static_input
from support import assert_same_bits, offsets

SHAPE = LayerShape(hidden=144, query_rank=48, heads=3, latent=256, rope=8, nope=32, value=24)
COS_SIN = latenta.rope_table(300, SHAPE.rope)
STEPS = [(90, 0, 60), (1, 30, 120)]  # Prefill; then decode, prefill and chunked prefill together


def relative(got, exact):
    return float((got.double() - exact).norm() / exact.double().norm())


def run(layer, hidden, quant=None):
    """The outputs of the last step, the cache, and that step."""
    pages = PageAllocator(24, 16)
    cache = LatentCache.allocate(
        24, 16, latent_dim=256, rope_dim=8, dtype=hidden.dtype, quant=quant
    )
    for counts in STEPS:
        batch = pages.extend(dict(enumerate(counts)))
        out = layer(hidden[: sum(counts)], COS_SIN, cache, batch)
    return out, cache, batch


@pytest.mark.parametrize(
    ("form", "quant"), [(None, "fp8"), ("fp8", "int8"), ("int8", "fp8"), ("int8_static", None)]
)
def test_every_path_attends_to_what_is_stored(backend, form, quant, kernels):
    random = Random(torch.float32)
    plain, hidden = random.weights(SHAPE, bias=True), random.normal(151, SHAPE.hidden)
    weights = (
        plain.quantize(form, calibration=hidden if "static" in form else None) if form else plain
    )
    weights = replace(weights, out=plain.out)  # Its int8 input would round at other places.
    out, cache, batch = run(MLAAttention(weights, context_chunk=32), hidden, quant)
    assert (kernels["mla_decode"], kernels["merge_states"]) == (1, 2)

    inputs = hidden, weights, COS_SIN, batch.positions, cache, batch.slots
    q, q_rope, _ = latenta.mla_preprocess(*inputs, absorb=False)
    by_head = dequantize(weights.kv_up, torch.float64).view(3, -1, 256)
    q = reference.bmm_transpose(q, by_head[:, :32])
    pages = cache, batch.block_table, batch.seq_lens
    state = reference.mla_decode(
        q, q_rope, *pages, scale=weights.scale, cu_seqlens_q=offsets(STEPS[1])
    )
    values = reference.bmm_transpose(state.out, by_head[:, 32:].mT)
    torch.testing.assert_close(
        out.double(), reference.project(values.flatten(1), weights.out), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("form", "least", "most"),
    [("fp8", 0.02, 0.08), ("int8", 0.005, 0.03), ("int8_static", 0.005, 0.04)],
)
def test_each_form_stays_near_the_plain_layer(form, least, most, dtype):
    random = Random(dtype)
    plain, hidden = random.weights(SHAPE), random.normal(151, SHAPE.hidden)
    weights = plain.quantize(form, calibration=hidden if "static" in form else None)
    assert {
        getattr(weights, x).weight.itemsize for x in ("q_down", "q_up", "kv_down", "kv_up", "out")
    } == {1}
    assert (
        least < relative(*(run(MLAAttention(each), hidden)[0] for each in (weights, plain))) < most
    )


def test_fp8_bmm_enters_and_leaves_the_latent_space(backend, kernels):
    random = Random()
    weights, hidden = random.weights(SHAPE), random.normal(151, SHAPE.hidden)
    outs = [run(MLAAttention(weights, fp8_bmm=flag), hidden)[0] for flag in (True, False)]
    assert kernels["bmm_transpose_fp8"] == 2
    assert 0.01 < relative(outs[0][0], outs[1][0]) < 0.1
    assert_same_bits([outs[0][1:]], [outs[1][1:]])


def test_a_conversion_keeps_codes_and_scales():
    weights = Random(torch.float32).weights(SHAPE, bias=True).quantize("fp8")
    converted = MLAAttention(weights).half().weights
    assert_same_bits(converted.q_up[:2], weights.q_up[:2])
    assert (converted.dtype, converted.q_up.bias.dtype) == (torch.float16, torch.float16)


@pytest.mark.parametrize("new", [1, 200], ids=["decode", "chunked prefill"])
def test_neither_the_cache_nor_the_weights_are_widened(new):
    random, length = Random(), 32768
    weights = random.weights(V2_LITE._replace(heads=2, hidden=8192)).quantize("fp8")
    layer, cache = (
        MLAAttention(weights, context_chunk=512),
        LatentCache.allocate(512, 64, quant="fp8"),
    )
    batch = Batch.build(torch.arange(512)[None], [length], 64, new_tokens=[new])
    inputs = random.normal(new, 8192), latenta.rope_table(length, 64), cache, batch
    assert (
        peak_memory(lambda: layer(*inputs))
        < 2 * weights.kv_down.weight.numel()
        < cache.entries.nbytes
    )


CONFIG = {"model_type": "deepseek_v2", "num_attention_heads": SHAPE.heads}
NAMES = {
    "q_down": "q_a_proj",
    "q_up": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_up": "kv_b_proj",
    "out": "o_proj",
}


def folded(part, bits=False):
    scale = part.scale.view(torch.int32).long() if bits else part.scale
    tensors = {"deq_scale": scale, "quant_bias": part.int_bias}
    return tensors | {
        "input_scale": part.input_scale,
        "input_offset": part.input_offset.to(torch.int8),
    }


def unfolded(part):
    tensors = {
        "weight_scale": (part.scale / part.input_scale)[:, None],
        "input_scale": part.input_scale[0],
    }
    return tensors | {"input_zero_point": part.input_offset.to(torch.int8)}


STYLES = {
    "DeepSeek": ("fp8", lambda part: {"weight_scale_inv": part.scale}),
    "per token": (
        "int8",
        lambda part: {
            "weight_scale": part.scale[:, None],
            "weight_offset": part.scale[:, None] * 0,
        },
    ),
    "folded": ("int8_static", folded),
    "folded, scales as bits": ("int8_static", lambda part: folded(part, bits=True)),
    "with a zero point": ("int8_static", unfolded),
}


def checkpoint(style):
    form, scales = STYLES[style]
    random = Random(torch.float32)
    plain, hidden = random.weights(SHAPE), random.normal(151, SHAPE.hidden)
    weights = plain.quantize(form, calibration=hidden if form == FORMS[2] else None)
    weights = replace(weights, out=plain.out)
    tensors = {
        "q_a_layernorm.weight": plain.q_norm.weight,
        "kv_a_layernorm.weight": plain.kv_norm.weight,
    }
    for field, name in NAMES.items():
        part = getattr(weights, field)
        if field == "kv_up" and form == FORMS[2]:
            part = with_static_input(part, torch.tensor(0.25), torch.tensor(3))
        more = {} if isinstance(part, Projection) else scales(part)
        tensors |= {
            f"{name}.{key}": x.contiguous() for key, x in ({"weight": part.weight} | more).items()
        }
    return tensors, weights, hidden


@pytest.mark.parametrize("style", STYLES)
def test_each_form_loads_from_safetensors(style, tmp_path):
    tensors, weights, hidden = checkpoint(style)
    save_file({f"attn.{name}": x for name, x in tensors.items()}, tmp_path / "layer.safetensors")
    stored = load_file(tmp_path / "layer.safetensors")
    loaded = MLAWeights.from_tensors(stored, CONFIG, prefix="attn")
    assert loaded.q_up.weight.data_ptr() == stored["attn.q_b_proj.weight"].data_ptr()
    for field in NAMES:
        assert type(getattr(loaded, field)) is type(getattr(weights, field))
        torch.testing.assert_close(
            *(
                [x.double() for x in getattr(each, field) if x is not None]
                for each in (loaded, weights)
            ),
            atol=0,
            rtol=1e-6,
        )
    assert relative(*(run(MLAAttention(each), hidden)[0] for each in (loaded, weights))) < 1e-3


def test_one_scale_for_a_whole_fp8_weight():
    tensors, weights, _ = checkpoint("DeepSeek")
    tensors |= {
        "q_b_proj.weight_scale_inv": torch.tensor(0.5).bfloat16(),
        "q_b_proj.activation_scale": torch.tensor(2.0),
    }
    loaded = MLAWeights.from_tensors(tensors, CONFIG)
    assert_same_bits([dequantize(loaded.q_up, torch.float32)], [weights.q_up.weight.float() / 2])


@pytest.mark.parametrize(
    ("style", "name", "value", "error", "pattern"),
    [
        (
            "DeepSeek",
            "kv_b_proj.weight_scale_inv",
            None,
            ValueError,
            "'kv_b_proj.weight_scale_inv', which is missing",
        ),
        (
            "DeepSeek",
            "kv_a_proj_with_mqa.weight_scale_inv",
            torch.ones(2, 2),
            ValueError,
            r"kv_down.scale .* \[3, 2\]",
        ),
        (
            "DeepSeek",
            "o_proj.weight_scale_inv",
            torch.ones(2, 1),
            UnsupportedError,
            "o_proj.weight_scale_inv",
        ),
        (
            "per token",
            "q_a_proj.weight_scale",
            None,
            ValueError,
            "'q_a_proj.weight_scale', which is missing",
        ),
        (
            "per token",
            "q_a_proj.weight_scale",
            torch.ones(24, 2),
            ValueError,
            "must have 1 or 48 values",
        ),
        (
            "per token",
            "q_a_proj.weight_offset",
            torch.ones(48, 1),
            UnsupportedError,
            "unless it is zero",
        ),
        ("folded", "kv_b_proj.bias", torch.ones(168), UnsupportedError, "unless it is zero"),
        ("folded", "q_a_proj.quant_bias", None, ValueError, "quant_bias', which is missing"),
    ],
)
def test_a_bad_checkpoint(style, name, value, error, pattern):
    tensors = {key: x for key, x in (checkpoint(style)[0] | {name: value}).items() if x is not None}
    with pytest.raises(error, match=pattern):
        MLAWeights.from_tensors(tensors, CONFIG)


def test_blocks_of_another_size_are_refused():
    config = CONFIG | {"quantization_config": {"weight_block_size": [1, 128]}}
    with pytest.raises(UnsupportedError, match=r"fp8 blocks of \[1, 128\]"):
        MLAWeights.from_tensors(checkpoint("DeepSeek")[0], config)
