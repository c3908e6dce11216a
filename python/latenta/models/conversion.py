"""Rewrites a Llama-style grouped-query model as a stock deepseek_v3 one that computes the same.

The values of all key heads become the latent, and the keys, side by side, the rope key. Every
factor that this needs is a power of two, so no weight is rounded. docs/conversion.md explains it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.arguments import allow, require_count
from latenta._core.errors import UnsupportedError

SOURCES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}

_OP = "convert"
_CONSTANT = 2.0**15  # The largest power of two that float16 holds
_KEPT = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "tie_word_embeddings",
    "attention_dropout",
)


class _Passage(NamedTuple):
    """Lets values through an RMS norm unchanged: huge constants beside them set its mean."""

    values: int
    width: int
    constants: int  # The last channels: a 4th or a 16th, so that the root is a power of two

    @classmethod
    def of(cls, values: int) -> "_Passage":
        step = 128 if values > 128 else 16  # Whole groups of an 8-bit cache
        width = math.ceil(values * 16 / 15 / step) * step
        return cls(values, width, width // (4 if values <= width * 3 // 4 else 16))

    @property
    def root(self) -> float:
        return math.sqrt(self.constants / self.width)

    def layers(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The projection's weight and bias, and the norm's weight, which zeroes the constants."""
        rest = self.width - self.values
        weight = torch.cat([weight, weight.new_zeros(rest, weight.shape[1])])
        bias, gain = torch.cat([bias, bias.new_zeros(rest)]), bias.new_zeros(self.width)
        bias[-self.constants :], gain[: self.values] = _CONSTANT, _CONSTANT * self.root
        return weight, bias, gain


class _Shape(NamedTuple):
    heads: int
    key_heads: int
    width: int  # Of a source head
    moved: int  # Its slowest pairs, which stop turning

    @property
    def kept(self) -> int:
        return self.width // 2 - self.moved

    @property
    def rope(self) -> int:
        return 2 * self.kept * self.key_heads

    @property
    def query_factor(self) -> int:
        """Zeros widen a key to width * factor^2, so that this undoes the smaller softmax scale."""
        factor = 1
        while self.width * factor**2 < self.rope + 2 * self.moved:
            factor *= 2
        return factor

    @property
    def nope(self) -> int:
        return self.width * self.query_factor**2 - self.rope

    @property
    def latent(self) -> _Passage:
        return _Passage.of(self.key_heads * (self.width + 2 * self.moved))

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's turning and moved rows, with the two halves of a pair next to each other."""
        pairs = rows.unflatten(0, (-1, 2, self.width // 2)).transpose(1, 2).flatten(1, 2)
        return pairs[:, : 2 * self.kept], pairs[:, 2 * self.kept :]


def check_source(config: Any, nope_pairs: int) -> None:
    """Names what has no exact form, before any weight is read."""
    require_count(_OP, 0, nope_pairs=nope_pairs)
    if config.model_type not in SOURCES:
        raise UnsupportedError(
            f"{_OP}: model_type {config.model_type!r} is not supported; "
            f"latenta converts {', '.join(SOURCES)}"
        )
    if (architectures := config.architectures or []) not in ([], [SOURCES[config.model_type]]):
        raise UnsupportedError(f"{_OP}: architectures {architectures} is not supported")
    window, kind = getattr(config, "sliding_window", None), config.rope_parameters["rope_type"]
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    allow(_OP, int, sliding_window=window)
    if config.num_attention_heads % max(config.num_key_value_heads, 1):
        raise ValueError(
            f"{_OP}: num_key_value_heads must divide num_attention_heads, "
            f"{config.num_attention_heads}, got {config.num_key_value_heads}"
        )
    refused = {
        "quantization_config": getattr(config, "quantization_config", None),
        "mlp_bias": getattr(config, "mlp_bias", False),
        "sliding_window": slides and window and window < config.max_position_embeddings,
        "is_causal=False": not getattr(config, "is_causal", True),
        f"rope_type {kind!r}": kind not in ("default", "linear", "llama3", "yarn"),
        "partial_rotary_factor": config.rope_parameters.get("partial_rotary_factor", 1) != 1,
    }
    for name, found in refused.items():
        if found:
            raise UnsupportedError(
                f"{_OP}: {name} is not supported, as deepseek_v3 has no form for it"
            )
    if nope_pairs >= (pairs := _shape_of(config, 0).kept):
        raise ValueError(
            f"{_OP}: nope_pairs must be below a head's {pairs} pairs, got {nope_pairs}"
        )


def _shape_of(config: Any, moved: int) -> _Shape:
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return _Shape(heads, config.num_key_value_heads, width, moved)


def convert(source: Any, nope_pairs: int = 0) -> Any:
    """A `DeepseekV3ForCausalLM` that shares all but attention's weights with `source`.

    With `nope_pairs`, so many of each key head's slowest pairs stop turning and join the latent.
    That is no longer exact, but it gives W_uk weights, and puts keys in an 8-bit cache.
    """
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    check_source(source.config, nope_pairs)
    shape, rotary = _shape_of(source.config, nope_pairs), source.model.rotary_emb
    tensors = {name: x for name, x in source.state_dict().items() if ".self_attn." not in name}
    for i, layer in enumerate(source.model.layers):
        own = _attention(layer.self_attn, shape, rotary.attention_scaling)
        tensors |= {f"model.layers.{i}.self_attn.{name}": x for name, x in own.items()}
    rank = tensors.get("model.layers.0.self_attn.q_a_layernorm.weight")
    settings: dict[str, Any] = {name: getattr(source.config, name) for name in _KEPT}
    config = DeepseekV3Config(
        num_key_value_heads=shape.heads,
        q_lora_rank=None if rank is None else len(rank),
        kv_lora_rank=shape.latent.width,
        qk_rope_head_dim=shape.rope,
        qk_nope_head_dim=shape.nope,
        v_head_dim=shape.width,
        attention_bias=True,
        first_k_dense_replace=len(source.model.layers),
        num_mtp_layers=0,
        rope_parameters=_rope(rotary, shape, source.config.max_position_embeddings),
        **settings,
    )
    model: Any = DeepseekV3ForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=source.dtype
    )
    model.generation_config = source.generation_config
    return model


def _rope(rotary: Any, shape: _Shape, length: int) -> dict[str, Any]:
    """Plain RoPE never repeats a frequency. With a theta of 1, longrope's are 1 / factor."""
    frequencies = rotary.inv_freq.float()[: shape.kept]
    factors = 1 / frequencies
    for side in (0.0, math.inf):  # A neighbour may be the one whose reciprocal rounds back.
        neighbours = factors.nextafter(factors.new_tensor(side))
        factors = factors.where(
            (1 / factors == frequencies) | (1 / neighbours != frequencies), neighbours
        )
    listed = factors.repeat(shape.key_heads).tolist()
    return {
        "rope_type": "longrope",
        "rope_theta": 1.0,
        "factor": 1.0,
        "attention_factor": float(rotary.attention_scaling),
        "short_factor": listed,
        "long_factor": listed,
        "original_max_position_embeddings": length,
    }


def _with_bias(linear: Any) -> Tensor:
    """The weight, and the bias as one more column."""
    weight = linear.weight.detach()
    bias = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias.detach()
    return torch.cat([weight, bias[:, None]], 1)


def _attention(source: Any, shape: _Shape, rope_factor: float) -> dict[str, Tensor]:
    q, k, v, out = map(_with_bias, (source.q_proj, source.k_proj, source.v_proj, source.o_proj))
    (q_turning, q_moved), (k_turning, k_moved) = shape.split(q), shape.split(k)
    width, moved, turning = shape.width, 2 * shape.moved, 2 * shape.kept
    queries = q.new_zeros(shape.heads, shape.nope + shape.rope, q.shape[1])
    kv_up = q.new_zeros(shape.heads, shape.nope + width, shape.latent.width)
    for head in range(shape.heads):
        group = head // (shape.heads // shape.key_heads)
        queries[head, :moved] = q_moved[head] * rope_factor**2
        queries[head, shape.nope + group * turning :][:turning] = q_turning[head]
        kv_up[head, :moved, len(v) + group * moved :].diagonal().fill_(1)
        kv_up[head, shape.nope :, group * width :].diagonal().fill_(1)

    latent, rope = torch.cat([v, k_moved.flatten(0, 1)]), k_turning.flatten(0, 1)
    weight, bias, gain = shape.latent.layers(latent[:, :-1], latent[:, -1])
    tensors = {
        "kv_a_proj_with_mqa.weight": torch.cat([weight, rope[:, :-1]]),
        "kv_a_proj_with_mqa.bias": torch.cat([bias, rope[:, -1]]),
        "kv_a_layernorm.weight": gain,
        "kv_b_proj.weight": kv_up.flatten(0, 1),
        "o_proj.weight": out[:, :-1],
        "o_proj.bias": out[:, -1],
    }
    tensors |= _queries(queries.flatten(0, 1) * shape.query_factor, source.q_proj.bias is not None)
    return {name: x.contiguous() for name, x in tensors.items()}


def _queries(weight_and_bias: Tensor, has_bias: bool) -> dict[str, Tensor]:
    weight, bias = weight_and_bias[:, :-1], weight_and_bias[:, -1]
    if not has_bias:
        return {"q_proj.weight": weight}
    # deepseek_v3 has no bias here. A query rank passes the input through, and a 1 to carry it.
    passage = _Passage.of(inputs := weight.shape[1])
    down, constants, gain = passage.layers(torch.eye(inputs).to(weight), bias.new_zeros(inputs))
    up = weight.new_zeros(len(weight), passage.width)
    gain[-1], up[:, :inputs], up[:, -1] = passage.root, weight, bias
    return {
        "q_a_proj.weight": down,
        "q_a_proj.bias": constants,
        "q_a_layernorm.weight": gain,
        "q_b_proj.weight": up,
    }
