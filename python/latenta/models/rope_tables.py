"""The angles of any RoPE that a configuration can state."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import require_count
from latenta.models.families import ALIASES, family_named
from latenta.models.settings import text_config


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
    device: torch.device | str = "cpu",
) -> Tensor:
    """The float32 `cos_sin` table [positions, R] of an MLA model, by transformers' own rotary code.

    Args:
        config: The model's transformers configuration, or the contents of its config.json.
        positions: By default the model's `max_position_embeddings`. Dynamic RoPE and longrope
            change with the length; the table has their angles for a sequence of so many tokens.
        layer: Its number, in a model whose layers differ in their angles.
    """
    op = "rope_table_for"
    config = text_config(op, config)
    if config.model_type != "deepseek_v4":
        family_named(op, config.model_type)
    positions = config.max_position_embeddings if positions is None else positions
    require_count(op, 1, positions=positions)
    name = ALIASES.get(config.model_type, config.model_type)
    home = vars(import_module(f"transformers.models.{name}.modeling_{name}"))
    (rotary,) = (kind for label, kind in home.items() if label.endswith("RotaryEmbedding"))
    places = torch.arange(positions, device="cpu")[None]
    if name != "deepseek_v4":
        return angle_table(rotary(config)(places.float(), places))[0].to(device)
    if layer not in range(config.num_hidden_layers):
        raise ValueError(f"{op}: layer must be the number of one of {name}'s layers, got {layer}")
    kind = "main" if config.layer_types[layer] == "sliding_attention" else "compress"
    return angle_table(rotary(config)(places.float(), places, kind), repeated=True)[0].to(device)
