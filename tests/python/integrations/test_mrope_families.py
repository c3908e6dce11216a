"""Each family with several position axes against its own transformers code."""

import re
from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig

import latenta
from latenta.models.families import FAMILIES
from latenta.models.mrope_families import MROPE_FAMILIES, REFUSED, TEXTS, TOWERS, class_of
from latenta.models.synthetic import Random
from models import START, assert_logits_close, build, cache_of, padded, skip_unless_known
from mrope_models import RECIPES, WITHOUT_VIDEO, build_mrope, prompts

pytestmark = pytest.mark.usefixtures("no_grad")

SHOWN = {"max_new_tokens": 5, "do_sample": False, "output_logits": True}
SHOWN["return_dict_in_generate"] = True
IMAGES = [[3, (1, 4, 8), 2, (1, 6, 4), 4], [2, (1, 2, 2), 1]]
VIDEO = [[2, (4, 6, 4), 3], [4]]


@cache
def built(family):
    return build_mrope(family) if family in RECIPES else build(family)


def pair_of(family):
    return deepcopy(built(family)), latenta.enable(deepcopy(built(family)))


def test_all_that_have_text_layers_are_here():
    assert RECIPES.keys() == {name for name, family in MROPE_FAMILIES.items() if family.text}


@pytest.mark.parametrize("scene", [IMAGES, VIDEO], ids=["images", "video"])
@pytest.mark.parametrize("family", [*RECIPES, "glm5_next", "hy_v4_vl"])
def test_images_and_video_through_the_tower(family, scene, kernels):
    if scene is VIDEO and family in WITHOUT_VIDEO:
        pytest.skip("this model takes no video")
    stock, ours = pair_of(family)
    inputs = prompts(stock, scene[:1] if family == "glm_image" else scene)
    real = inputs["attention_mask"].bool()
    assert_logits_close(ours(**inputs).logits[real], stock(**inputs).logits[real])
    towers = sum(name.startswith("pixel_values") for name in inputs)
    texts, blocks = (sum(class_of(x) in kind for x in ours.modules()) for kind in (TEXTS, TOWERS))
    assert blocks > 0
    assert kernels["varlen_attention"] >= texts + towers * blocks
    assert kernels["mrope"] >= texts
    results = [model.generate(**inputs, **SHOWN) for model in (ours, stock)]
    assert torch.equal(*(result.sequences for result in results))
    assert_logits_close(*(result.logits for result in results))


@pytest.mark.parametrize("family", RECIPES)
def test_beams_and_a_cache_that_crosses_enable_and_disable(family):
    stock, ours = pair_of(family)
    batch = padded([17, 6])
    batch["input_ids"].clamp_(max=90)
    beams = batch | {"max_new_tokens": 5, "do_sample": False, "num_beams": 2}
    if family == "glm_image":  # It generates nothing but images, which a prompt must open.
        beams["input_ids"] = batch["input_ids"].index_fill(1, torch.tensor(16), START)
        beams["image_grid_thw"] = torch.tensor([[1, 2, 4]] * 2)
        beams["images_per_sample"] = torch.tensor([1, 1])
    assert torch.equal(ours.generate(**beams), stock.generate(**beams))
    (ids, mask), past, start = batch.values(), None, 0
    expected = stock.get_decoder()(ids, attention_mask=mask).last_hidden_state
    for model, end in [(ours, 12), (ours, 13), (stock, 14), (ours, 17)]:
        result = model.get_decoder()(
            ids[:, start:end], attention_mask=mask[:, :end], past_key_values=past, use_cache=True
        )
        real = mask[:, start:end].bool()
        assert_logits_close(result.last_hidden_state[real], expected[:, start:end][real])
        past, start = cache_of(result), end


@pytest.mark.parametrize("family", ["qwen3_5", "hunyuan_vl", "glm_ocr"])
def test_norms_and_projections_with_hooks_are_called(family, backend):
    stock, plain = deepcopy(built(family)), latenta.enable(deepcopy(built(family)), linear=False)
    inputs = prompts(stock, IMAGES[:1])
    assert_logits_close(plain(**inputs).logits, stock(**inputs).logits)
    for layer in [x for x in stock.modules() if class_of(x) in TEXTS | TOWERS]:
        for module in layer.children():
            module.register_forward_hook(lambda _, args, result: result + 0.1 * result.tanh())
    expected = stock(**inputs).logits
    assert_logits_close(latenta.enable(stock)(**inputs).logits, expected)


def test_a_step_grows_the_cache_in_place():
    model = pair_of("qwen3_5")[1]
    past = cache_of(model(torch.tensor([[1, 2, 3]]), use_cache=True))
    earlier = past.layers[0].keys
    model(torch.tensor([[4]]), past_key_values=past)
    assert past.layers[0].keys.data_ptr() == earlier.data_ptr()
    assert past.layers[0].keys.shape == (1, 2, 4, 24)


def test_a_callers_mask_is_read_again_at_each_step():
    stock, ours = (model.get_decoder() for model in pair_of("qwen3_vl"))
    ids, mask = torch.arange(1, 10)[None], torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()
    for _ in range(2):
        assert_logits_close(*(x(ids, attention_mask=mask).last_hidden_state for x in (ours, stock)))
        mask[..., 5:, :2] = False
    mask[..., 7, 4] = False  # Only SDPA takes such a gap.
    assert_logits_close(*(x(ids, attention_mask=mask).last_hidden_state for x in (ours, stock)))


@pytest.mark.parametrize("family", ["dots3_note", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7"])
def test_the_other_towers(family, kernels):
    skip_unless_known(family)
    config = AutoConfig.for_model(family).vision_config
    config.hidden_size, config.num_attention_heads = 32, 2
    home = import_module(f"transformers.models.{family}.modeling_{family}")
    stock, random = (
        getattr(home, MROPE_FAMILIES[family].tower.name)(config).eval(),
        Random(torch.float32),
    )
    random.fill(stock)
    inputs = {"cu_seqlens": torch.tensor([0, 4, 11]), "max_seqlen": 7}
    hidden = random.normal(1, 11, 32)
    if family == "dots3_note":
        hidden, angles = hidden[0], random.normal(11, 8).repeat(1, 2)
        inputs["position_embeddings"] = angles.cos(), angles.sin()
    expected = stock(hidden, **inputs)
    assert_logits_close(latenta.enable(stock)(hidden, **inputs), expected)
    assert kernels["varlen_attention"] == 1


@pytest.mark.parametrize("family", REFUSED)
def test_what_is_refused_on_purpose(family):
    home = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    kind = next(
        x for name, x in vars(home).items() if name.endswith(("TextAttention", "EAttention"))
    )
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    with pytest.raises(latenta.UnsupportedError, match=f"{family} is not supported, as"):
        latenta.enable(module)


def test_no_model_in_transformers_is_left_out():
    """A file that only wraps another family's decoder defines no such attention or rotary class."""
    left_out = []
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        source, family = path.read_text(), path.parent.name
        if "self.kv_a_proj_with_mqa" in source:
            known = family in FAMILIES and f"class {FAMILIES[family].attention}(" in source
        elif re.search(r"mrope_section|xdrope_section", source):
            known = family in REFUSED or (
                family in MROPE_FAMILIES
                and all(f"class {x.name}(" in source for x in MROPE_FAMILIES[family] if x)
            )
        else:
            continue
        left_out += [] if known else [family]
    assert not left_out


@pytest.mark.parametrize("family", RECIPES)
def test_a_call_without_no_grad_gives_the_same_logits(family, kernels):
    ours = pair_of(family)[1]
    inputs = prompts(ours, IMAGES[:1])
    expected = ours(**inputs).logits
    kernels.clear()
    with torch.enable_grad():
        assert_logits_close(ours(**inputs).logits, expected)
    assert kernels["mrope"]
