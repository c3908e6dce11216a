"""Plain attention, and the models that run on it, beside SDPA."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import latenta
from latenta.bench.attention_cases import attention_work
from latenta.bench.case import Call, Case, Race, copies_of, rotating
from latenta.models.synthetic import Random

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def one_query(batch: int, heads: int, kv_heads: int, width: int, length: int) -> Race:
    random = Random()
    q, both = random.normal(batch, heads, width), random.normal(2, batch, kv_heads, length, width)
    copies = [each.unbind() for each in copies_of(both, both.nbytes, Tensor.clone)]
    offsets, lengths = torch.arange(batch + 1), torch.full((batch,), length)

    def ours(each: tuple[Tensor, ...]) -> Tensor:
        k, v = each
        return latenta.varlen_attention(
            q, k, v, offsets, None, k_lens=lengths, scale=width**-0.5
        ).out

    def peer(dtype: torch.dtype, rows: Tensor, each: tuple[Tensor, ...]) -> Tensor:
        k, v = each
        return scaled_dot_product_attention(
            rows.to(dtype), k.to(dtype), v.to(dtype), enable_gqa=True
        )

    shapes = {"SDPA": q[:, :, None], "SDPA, heads as rows": q.unflatten(1, (kv_heads, -1))}
    return Race(
        rotating(ours, copies),
        {
            f"{name} {form}": rotating(partial(peer, dtype, rows), copies)
            for name, dtype in DTYPES.items()
            for form, rows in shapes.items()
        },
        attention_work(batch * heads * length, width, width, both.nbytes),
    )


def vision(lengths: list[int]) -> Race:
    heads, width = 16, 80
    fused = Random().normal(sum(lengths), 3, heads, width)
    q, k, v = fused.unbind(1)
    offsets = [0, *accumulate(lengths)]
    cu_seqlens = torch.tensor(offsets)

    def peer(dtype: torch.dtype) -> Tensor:
        qs, ks, vs = fused.to(dtype).permute(1, 2, 0, 3)[:, None].unbind()
        outs = [
            scaled_dot_product_attention(qs[:, :, a:b], ks[:, :, a:b], vs[:, :, a:b])
            for a, b in pairwise(offsets)
        ]
        return torch.cat([out[0].transpose(0, 1) for out in outs])

    return Race(
        lambda: (
            latenta.varlen_attention(
                q, k, v, cu_seqlens, cu_seqlens, scale=width**-0.5, causal=False
            ).out
        ),
        {f"{name} SDPA": partial(peer, dtype) for name, dtype in DTYPES.items()},
        attention_work(heads * sum(n * n for n in lengths), width, width, fused.nbytes * 4 // 3),
    )


def _seeded(auto: Any, model_type: str, dtype: torch.dtype, **settings: Any) -> Any:
    from transformers import AutoConfig

    model = auto.from_config(
        AutoConfig.for_model(model_type, **settings), dtype=dtype, attn_implementation="sdpa"
    )
    Random(dtype).fill(model)
    return model.eval()


def _text(hidden: int, heads: int, kv_heads: int, layers: int) -> dict[str, Any]:
    return {
        "vocab_size": 256,
        "hidden_size": hidden,
        "intermediate_size": 512,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _race(stock: Any, ours: Any, call_of: Callable[[Any], Call]) -> Race:
    return Race(call_of(ours), {"transformers SDPA": call_of(stock)}, None, stock.dtype)


def _step(lengths: list[int], decodes: bool, model: Any) -> Call:
    """A left-padded batch: its prompt, or the token after it."""
    from transformers import DynamicCache

    ids = torch.randint(256, (len(lengths), max(lengths)), generator=Random().generator)
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    if not decodes:
        return lambda: model(ids, attention_mask=mask, use_cache=False).last_hidden_state[:, -1]
    cache: Any = DynamicCache()
    model(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
    earlier = [(layer.keys, layer.values) for layer in cache.layers]

    def run() -> Tensor:
        for layer, rows in zip(cache.layers, earlier, strict=True):
            layer.keys, layer.values = rows
        out: Tensor = model(
            ids[:, -1:], attention_mask=mask, past_key_values=cache
        ).last_hidden_state
        return out

    return run


def llama(lengths: list[int], decodes: bool, dtype: torch.dtype) -> Race:
    """Four layers of SmolLM2-135M's attention, which is so small that a call's overhead shows."""
    from transformers import AutoModel

    stock = _seeded(AutoModel, "llama", dtype, **_text(576, 9, 3, 4))
    ours = deepcopy(stock)
    ours.set_attn_implementation("latenta")
    return _race(stock, ours, partial(_step, lengths, decodes))


def _qwen(family: str, dtype: torch.dtype) -> Any:
    """Two layers each of Qwen2.5-VL-3B's or Qwen3.5-4B's attention, with small MLPs."""
    from transformers import AutoModel

    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6}
    tower = {"depth": 2, "num_heads": 16, "intermediate_size": 512}
    tower |= {"out_hidden_size": 64, "patch_size": 2}
    if family == "qwen2_5_vl":
        text = _text(2048, 16, 2, 2) | {"rope_parameters": rope | {"mrope_section": [16, 24, 24]}}
        more: dict[str, Any] = {
            "hidden_size": 1280,
            "fullatt_block_indexes": [1],
            "window_size": 16,
        }
    else:
        rope |= {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
        text = _text(2560, 16, 4, 2) | {"rope_parameters": rope}
        text["layer_types"], more = ["full_attention"] * 2, {"hidden_size": 1024}
    return _seeded(AutoModel, family, dtype, text_config=text, vision_config=tower | more)


def _attention_step(decodes: bool, model: Any) -> Call:
    """One attention layer alone: 2,048 tokens, or the last of them."""
    from transformers import DynamicCache

    layer, first = model.layers[0].self_attn, 2047 * decodes
    hidden = Random(model.dtype).normal(1, 2048, model.config.hidden_size)
    angles = model.rotary_emb(hidden, torch.arange(2048).expand(3, 1, -1))
    copies = copies_of(layer, sum(x.nbytes for x in layer.parameters()), deepcopy)

    def step(module: Any, tokens: slice, cache: Any) -> Tensor:
        turns = tuple(x[:, tokens] for x in angles)
        given = {"position_embeddings": turns, "attention_mask": None, "past_key_values": cache}
        out: Tensor = module(hidden[:, tokens], **given)[0]
        return out

    if not decodes:
        return lambda: step(layer, slice(None), DynamicCache())
    caches: list[Any] = [DynamicCache()]
    step(layer, slice(first), caches[0])
    caches += [deepcopy(caches[0]) for _ in copies[1:]]

    def run(copy: tuple[Any, Any]) -> Tensor:
        out = step(copy[0], slice(first, None), copy[1])
        copy[1].crop(-1)
        return out

    return rotating(run, list(zip(copies, caches, strict=True)))


def qwen(family: str, part: str, dtype: torch.dtype) -> Race:
    stock = _qwen(family, dtype)
    ours = latenta.enable(deepcopy(stock))
    if part == "vision":
        grids, pixels = torch.tensor([[1, 32, 32], [1, 16, 24]]), Random(dtype).normal(1408, 24)
        return _race(
            stock.visual, ours.visual, lambda model: lambda: model(pixels, grids).pooler_output
        )
    step = _attention_step if part.startswith("attention") else partial(_step, [512])
    return _race(stock.language_model, ours.language_model, partial(step, "decode" in part))


CASES = [
    *(
        Case(
            f"varlen_attention one query B={b} H={h}/{kv} L={n}", partial(one_query, b, h, kv, d, n)
        )
        for b, h, kv, d, n in [
            (1, 28, 4, 128, 4096),
            (8, 28, 4, 128, 1024),
            (1, 12, 12, 64, 1024),
            (8, 28, 4, 128, 4096),
            (8, 32, 8, 128, 4096),
            (8, 9, 3, 64, 4096),
        ]
    ),
    Case("varlen_attention vision windows", partial(vision, [64] * 64)),
    Case("varlen_attention vision L=4096", partial(vision, [4096])),
    *(
        Case(
            f"model llama {step} {label}",
            partial(llama, lengths, step.startswith("decode"), dtype),
            needs_transformers=True,
        )
        for label, dtype in DTYPES.items()
        for step, lengths in [
            ("prefill L=1024", [1024]),
            ("prefill padded", [512, 200, 40]),
            ("decode L=64", [64]),
            ("decode L=2048", [2048]),
            ("decode padded", [512, 200, 40]),
        ]
    ),
    *(
        Case(
            f"model {name} {part} {label}",
            partial(qwen, family, part, dtype),
            needs_transformers=True,
        )
        for name, family in {"qwen2.5-vl": "qwen2_5_vl", "qwen3.5": "qwen3_5"}.items()
        for label, dtype in DTYPES.items()
        for part in ("vision", "prefill", "decode", "attention prefill", "attention decode")
    ),
]
