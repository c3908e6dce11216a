"""Small seeded Qwen-VL models, and their inputs."""

import math

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from latenta.models.families import QWEN_VL
from latenta.models.synthetic import Random

FAMILIES = list(QWEN_VL)
IMAGE, VIDEO, START, END = range(96, 100)
PATCH = 4


def build_qwen(family, dtype=torch.float32, rope=(), **overrides):
    third = family.startswith("qwen3")
    text = {
        "vocab_size": 100,
        "hidden_size": 96,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        # A small theta lets the last section's frequencies matter.
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 20.0,
            "mrope_section": [6, 3, 3],
            **dict(rope),
        },
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    vision = {"depth": 2, "num_heads": 2, "patch_size": PATCH}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 48, "hidden_size": 96}
    else:
        vision |= {"hidden_size": 48, "intermediate_size": 32, "out_hidden_size": 96}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]}
    if third:
        text["head_dim"] = 24
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    if family == "qwen3_vl_moe":
        text |= {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(
        family,
        text_config=text | overrides,
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
        tie_word_embeddings=False,
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    Random(dtype).fill(model)
    model.model.visual.patch_embed.proj.weight.detach().mul_(0.2)
    # As after real training, the model never writes a placeholder itself.
    model.generation_config.suppress_tokens = [IMAGE, VIDEO, START, END]
    return model.eval()


def prompts(model, rows):
    """A left-padded batch. A row lists lengths of text, and grids (frames, height, width)."""
    random, grids, texts = Random(torch.float32), {IMAGE: [], VIDEO: []}, []
    for row in rows:
        ids = []
        for part in row:
            if isinstance(part, int):
                ids += torch.randint(1, IMAGE, (part,), generator=random.generator).tolist()
                continue
            token = IMAGE if part[0] == 1 else VIDEO
            grids[token].append(part)
            # Qwen3-VL marks each frame, after a timestamp.
            pieces = part[0] if model.config.model_type.startswith("qwen3") else 1
            ids += [7, START, *[token] * (math.prod(part) // 4 // pieces), END] * pieces
        texts.append(ids)
    ids = torch.tensor([[0] * (max(map(len, texts)) - len(each)) + each for each in texts])
    kinds = (ids == IMAGE) + 2 * (ids == VIDEO)
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "mm_token_type_ids": kinds}
    for token, pixels, grid in (
        (IMAGE, "pixel_values", "image_grid_thw"),
        (VIDEO, "pixel_values_videos", "video_grid_thw"),
    ):
        if grids[token]:
            inputs[grid] = torch.tensor(grids[token])
            inputs[pixels] = random.normal(sum(map(math.prod, grids[token])), 3 * 2 * PATCH**2)
    return inputs
