"""Small seeded models with several position axes, and their inputs."""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from latenta.models.synthetic import Random
from models import END, IMAGE, PATCH, START, VIDEO, skip_unless_known

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]

TEXT = {
    "vocab_size": 100,
    "hidden_size": 96,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# A small theta lets the last section's frequencies matter.
ROPE = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [6, 3, 3]}
HALF = {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
TOWER = {"hidden_size": 48, "intermediate_size": 32, "out_hidden_size": 96, "patch_size": PATCH}
DEPTH, LAYERS = {"depth": 2, "num_heads": 2}, {"num_hidden_layers": 2, "num_attention_heads": 2}
WINDOWS = DEPTH | {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]}
THIRD = DEPTH | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
WIDE = {"head_dim": 24}
EXPERTS = WIDE | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
AUDIO = {"encoder_layers": 1, "d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
OMNI = {
    "audio_config": AUDIO | {"output_dim": 96},
    "audio_token_id": 99,
    "audio_start_token_id": 98,
}
MARKS = {"image_start_token_id": 97, "image_end_token_id": 98}
MARKS |= {"video_start_token_id": START, "video_end_token_id": END}


class Recipe(NamedTuple):
    """What a family's configuration adds to those above."""

    tower: dict
    text: dict = {}  # noqa: RUF012 (never changed)
    rope: dict = {}  # noqa: RUF012
    whole: dict = {}  # noqa: RUF012


RECIPES = {
    "qwen2_vl": Recipe(DEPTH | {"embed_dim": 48, "hidden_size": 96}),
    "qwen2_5_vl": Recipe(WINDOWS),
    "qwen3_vl": Recipe(THIRD, WIDE),
    "qwen3_vl_moe": Recipe(THIRD, EXPERTS),
    "qwen3_5": Recipe(THIRD, WIDE | HYBRID, HALF),
    "qwen3_5_moe": Recipe(THIRD, EXPERTS | HYBRID | {"shared_expert_intermediate_size": 8}, HALF),
    "glm4v": Recipe(DEPTH | {"image_size": 16}, {}, HALF, MARKS),
    "glm4v_moe": Recipe(DEPTH | {"image_size": 16}, EXPERTS | {"n_routed_experts": 4}, HALF, MARKS),
    "glm_ocr": Recipe(DEPTH, WIDE, {}, MARKS),
    "glm_image": Recipe(
        DEPTH | {"image_size": 16},
        {"vision_vocab_size": 100},
        HALF,
        {"vq_config": {"embed_dim": 8, "num_embeddings": 90, "latent_channels": 48}}
        | {"image_start_token_id": START, "image_end_token_id": END},
    ),
    "qwen2_5_omni": Recipe(WINDOWS, whole=OMNI),
    "qwen3_omni_moe": Recipe(THIRD, EXPERTS, whole=OMNI),
    "ernie4_5_vl_moe": Recipe(
        DEPTH,
        {"moe_intermediate_size": [16, 8], "moe_num_experts": 4, "moe_k": 2},
        {"mrope_section": [4, 4, 4]},
        MARKS,
    ),
    "hunyuan_vl": Recipe(
        LAYERS | {"max_image_size": 32, "text_hidden_size": 96},
        WIDE,
        {"mrope_section": [3, 3, 3, 3]},
    ),
    "paddleocr_vl": Recipe(LAYERS | {"image_size": 16}, WIDE),
    "cosmos3_edge": Recipe(LAYERS | {"num_patches": 16}, WIDE, whole={"projector_hidden_size": 16}),
    "cohere_compass": Recipe(
        THIRD,
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
        | {"rope_parameters": {"sliding_attention": ROPE, "full_attention": None}},
    ),
}
THINKERS = {"qwen2_5_omni": "Qwen2_5OmniThinker", "qwen3_omni_moe": "Qwen3OmniMoeThinker"}
CLASSES = THINKERS | {"glm_image": "GlmImage"}  # No auto class builds these.
WITHOUT_VIDEO = {"glm_image", "hunyuan_vl", "paddleocr_vl"}


def build_mrope(family, dtype=torch.float32, rope=(), **overrides):
    skip_unless_known(family)
    recipe = deepcopy(RECIPES[family])
    settings = {
        "text_config": TEXT
        | {"rope_parameters": deepcopy(ROPE) | recipe.rope | dict(rope)}
        | recipe.text
        | overrides,
        "vision_config": TOWER | recipe.tower,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
        "tie_word_embeddings": False,
        **recipe.whole,
    }
    if family in CLASSES:
        kind = getattr(transformers, f"{CLASSES[family]}ForConditionalGeneration")
        model = kind._from_config(kind.config_class(**settings), dtype=dtype)
    else:
        config = AutoConfig.for_model(family, **settings)
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    Random(dtype).fill(model)
    for name, parameter in model.named_parameters():
        if "patch_embed" in name and parameter.dim() > 2:
            parameter.detach().mul_(0.2)
    # As after real training, the model never writes a placeholder itself.
    model.generation_config.suppress_tokens = [*range(IMAGE, 100)]
    return model.eval()


def _placeholders(family, grid):
    """The tokens that stand for an image or a video, and the kind of those that are replaced."""
    (frames, height, width), is_video = grid, grid[0] > 1
    count, pieces = math.prod(grid) // 4, 1
    token = VIDEO if is_video and not family.startswith("glm") else IMAGE
    if family in ("hunyuan_vl", "hy_v4_vl"):  # Each row ends with a token of its own.
        count = frames * (height // 2) * (width // 2 + 1) + 2 * (family == "hunyuan_vl")
    elif family == "glm_image":
        count *= 4
    elif family == "ernie4_5_vl_moe" and is_video:
        count //= 2
    elif family.startswith(("qwen3_vl", "qwen3_5", "glm", "co")):  # Each frame has a timestamp.
        pieces = frames
    start, end = (8, 9) if family == "glm5_next" and not is_video else (START, END)
    body = [(token, 1 + is_video)] * (count // pieces)
    return [(7, 0), (start, 0), *body, (end, 0)] * pieces


def prompts(model, rows):
    """A left-padded batch. A row lists lengths of text, and grids (frames, height, width)."""
    family = model.config.model_type.removesuffix("_thinker")
    random, grids, texts = Random(torch.float32), {False: [], True: []}, []
    for row in rows:
        texts.append([])
        for part in row:
            if isinstance(part, int):
                words = torch.randint(1, IMAGE, (part,), generator=random.generator)
                texts[-1] += [(word, 0) for word in words.tolist()]
            else:
                grids[part[0] > 1].append(part)
                texts[-1] += _placeholders(family, part)
    length = max(map(len, texts))
    ids, kinds = torch.tensor([[(0, 0)] * (length - len(x)) + x for x in texts]).unbind(2)
    inputs = {"input_ids": ids.contiguous(), "attention_mask": (ids > 0).long()}
    if family not in (*THINKERS, "glm_image", "glm5_next"):
        inputs["mm_token_type_ids"] = kinds
    if family == "ernie4_5_vl_moe":
        inputs["moe_mm_token_type_ids"] = kinds
    frames = getattr(model.config.vision_config, "temporal_patch_size", 1)
    patch = (3, PATCH, PATCH) if family == "paddleocr_vl" else (3 * frames * PATCH**2,)
    for is_video, pixels, grid in (
        (False, "pixel_values", "image_grid_thw"),
        (True, "pixel_values_videos", "video_grid_thw"),
    ):
        if grids[is_video]:
            inputs[grid] = torch.tensor(grids[is_video])
            inputs[pixels] = random.normal(sum(map(math.prod, grids[is_video])), *patch)
    if family == "glm_image":  # The last grid is that of the image to generate.
        inputs["image_grid_thw"] = torch.tensor([*grids[False], (1, 2, 4)])
        inputs["images_per_sample"] = torch.tensor([len(grids[False]) + 1])
    if family in THINKERS and grids[True]:
        inputs["video_second_per_grid"] = torch.full((len(grids[True]),), 0.08)
    return inputs
