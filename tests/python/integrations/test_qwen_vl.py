"""Each Qwen-VL family against its own transformers code, with text, images and video."""

from copy import deepcopy

import pytest
import torch

import latenta
from gpus import BACKENDS
from models import assert_logits_close
from mrope_models import FAMILIES, build_mrope, prompts
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")

# Texts as their lengths, and images and videos as (frames, height, width) in patches.
SCENES = {
    "text": [[20], [7]],
    "images": [[3, (1, 4, 12), 2, (1, 10, 6), 4], [2, (1, 2, 2), 1]],
    "video and image": [[2, (3, 6, 4), 3, (1, 4, 4), 2]],
}


@pytest.fixture(params=FAMILIES)
def stock(request):
    return build_mrope(request.param)


@pytest.mark.parametrize("scene", SCENES)
def test_logits_and_tokens_match(stock, scene, kernels):
    inputs = prompts(stock, SCENES[scene])
    real = inputs["attention_mask"].bool()
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, generated = stock(**inputs).logits, stock.generate(**inputs, **options)
    assert not kernels

    model = latenta.enable(stock)
    assert_logits_close(model(**inputs).logits[real], expected[real])
    # Two layers each; the tower runs once for all images, and once for all videos.
    towers = sum(name.startswith("pixel_values") for name in inputs)
    calls = 2 + 2 * towers
    assert kernels["mrope"] == kernels["varlen_attention"] == calls
    # Besides attention's projections, there are at least the text's MLPs and the head.
    assert kernels["project"] >= 8 + 4 * towers + 7
    ours = model.generate(**inputs, **options)
    assert ours.sequences.tolist() == generated.sequences.tolist()
    assert_logits_close(ours.logits, generated.logits)


@pytest.mark.parametrize("row", [0, 1, 2], ids=["time", "height", "width"])
def test_each_row_of_positions_differs_and_matters(stock, row):
    model, seen = latenta.enable(deepcopy(stock)), []
    inputs = prompts(stock, SCENES["video and image"])
    rotary = model.model.language_model.rotary_emb
    with rotary.register_forward_pre_hook(lambda _, args: seen.append(args[1])):
        logits = model(**inputs).logits
    assert not torch.equal(seen[0][row], seen[0][row - 1])

    # The comparison would catch a kernel that took this row for another.
    wrong = seen[0].clone()
    wrong[row] = wrong[row - 1]
    expected = stock(**inputs, position_ids=wrong).logits
    assert (expected - logits).abs().max() > 5e-3
    assert_logits_close(model(**inputs, position_ids=wrong).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_err_no_more_than_stock_ones(backend, dtype, kernels):
    stock = build_mrope("qwen2_5_vl", dtype)
    inputs = prompts(stock, SCENES["images"][:1])
    exact = deepcopy(stock).double()(**inputs).logits

    def error(model):
        return (model(**inputs).logits - exact).square().mean().sqrt()

    assert error(latenta.enable(deepcopy(stock))) <= 1.1 * error(stock)
    others = 0 if backend in BACKENDS else 4 * 3 + 3  # The MLPs, the merger and the head
    assert kernels == {"mrope": 4, "varlen_attention": 4, "project": 12 + others}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("settings", "implementation", "options"),
    [
        ({"rope": YARN}, "sdpa", {}),
        (WINDOW, "sdpa", {}),
        (WINDOW, "latenta", {}),
        ({}, "eager", {"num_beams": 2}),
        ({}, "latenta", {"cache_implementation": "static"}),
        ({}, "sdpa", {"use_cache": False}),
    ],
    ids=[
        "YaRN",
        "window",
        "window on latenta",
        "eager beams",
        "static cache on latenta",
        "no cache",
    ],
)
def test_other_settings_carry_over(settings, implementation, options, kernels):
    model = build_mrope("qwen2_5_vl", **settings)
    inputs = prompts(model, SCENES["images"]) | {"max_new_tokens": 6, "do_sample": False} | options
    expected = model.generate(**inputs)
    model.set_attn_implementation(implementation)
    assert latenta.enable(model).generate(**inputs).tolist() == expected.tolist()
    assert kernels["mrope"] >= 2 * 6
    assert kernels["varlen_attention"] >= (2 + 2 * 6 if implementation == "latenta" else 2)


def test_no_other_model_changes_and_disable_undoes_it(stock, kernels):
    other, inputs = deepcopy(stock), prompts(stock, SCENES["images"])
    expected, names = stock(**inputs).logits, list(stock.state_dict())
    copy = deepcopy(latenta.enable(stock))
    assert list(stock.state_dict()) == names
    assert_same_bits(
        [other(**inputs).logits, latenta.disable(stock)(**inputs).logits], [expected] * 2
    )
    assert not kernels
    copy(**inputs)
    assert kernels["mrope"] == 4


def test_a_hook_keeps_what_it_saw(stock):
    layer, tower = stock.model.language_model.layers[0].self_attn, stock.model.visual.blocks[0].attn
    seen = []
    for module in (getattr(layer, "k_norm", layer.k_proj), tower.qkv):
        module.register_forward_hook(lambda _, args, result: seen.append((result, result.clone())))
    latenta.enable(stock)(**prompts(stock, SCENES["images"]))
    assert len(seen) == 2
    assert_same_bits(*zip(*seen, strict=True))


@pytest.mark.parametrize("trained", ["language_model", "visual"])
def test_a_gradient_is_an_error_in_backward(trained):
    model = latenta.enable(build_mrope("qwen3_vl")).requires_grad_(False)
    getattr(model.model, trained).requires_grad_()
    with torch.enable_grad():
        loss = model(**prompts(model, SCENES["images"])).logits.sum()
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()


def test_what_cannot_run_leaves_the_model_as_it_was():
    subclassed, wide = build_mrope("qwen2_vl"), build_mrope("qwen2_vl").double()
    last = subclassed.model.language_model.layers[-1].self_attn
    last.__class__ = type("Own", (type(last),), {})
    for model, problem in ((subclassed, "Own is not supported"), (wide, "float64")):
        with pytest.raises(latenta.UnsupportedError, match=problem):
            latenta.enable(model)
        assert not any("forward" in vars(module) for module in model.modules())
