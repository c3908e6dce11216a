"""The angles of any RoPE that a configuration can state."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import allow, device_of, require_memory, require_size
from latenta.models.families import family_named
from latenta.models.settings import text_config
from latenta.models.traits import modelling_of, require_layer


def angle_table(embeddings: Tensor | tuple[Tensor, Tensor], repeated: bool = False) -> Tensor:
    """A rotary module's result as rows of `cos_sin`, so that every kind of RoPE carries over.

    It has each angle twice: in both halves, or `repeated` in place.
    """
    if isinstance(embeddings, Tensor):
        return torch.cat([embeddings.real, embeddings.imag], dim=-1)
    # Autocast joins no float16 tensors if its own dtype is bfloat16, nor the reverse.
    once = slice(None, None, 2) if repeated else slice(embeddings[0].shape[-1] // 2)
    return torch.cat([twice[..., once].float() for twice in embeddings], dim=-1)


def rope_table_for(
    config: Any,
    positions: int | None = None,
    *,
    layer: int | None = None,
    learned: Mapping[str, Tensor] | None = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """The float32 `cos_sin` table [positions, R] of an MLA model, by transformers' own rotary code.

    Args:
        config: The model's transformers configuration, or the contents of its config.json.
        positions: By default the model's `max_position_embeddings`. Dynamic RoPE and longrope
            change with the length; the table has their angles for a sequence of so many tokens.
        layer: Its number, in a model whose layers differ in their angles.
        learned: The `state_dict` of its `rotary_emb`, in a model that trains its frequencies.
    """
    op = "rope_table_for"
    config = text_config(op, config)
    family = None if config.model_type == "deepseek_v4" else family_named(op, config.model_type)
    if family is not None and family.pairing == "none":
        raise ValueError(f"{op}: config is {config.model_type}'s, whose layers take cos_sin=None")
    positions = config.max_position_embeddings if positions is None else positions
    require_size(op, 1, positions=positions)
    require_memory(op, torch.device("cpu"), 1024 * positions, positions=positions)
    allow(op, int, layer=layer)
    allow(op, Mapping, learned=learned)
    device = device_of(op, device)
    (rotary,) = (
        kind(config)
        for label, kind in modelling_of(config).items()
        if re.fullmatch(r"\w+(?<!Vision)(?<!Audio)RotaryEmbedding", label)
    )
    if (expected := rotary.state_dict().keys()) != (learned or {}).keys():
        raise ValueError(
            f"{op}: learned must have the tensors {list(expected)} of {config.model_type}'s "
            f"rotary_emb, got {list(learned or {})}"
        )
    rotary.requires_grad_(False).load_state_dict(learned or {})
    places = torch.arange(positions, device="cpu")[None]
    if family is not None and not family.slides:
        return angle_table(rotary(places.float(), places))[0].to(device)
    kind = config.layer_types[require_layer(op, config, layer)]
    if family is None:
        kind = "main" if kind == "sliding_attention" else "compress"
    return angle_table(rotary(places.float(), places, kind), repeated=family is None)[0].to(device)
