"""Measures what each 8-bit form costs on trained weights, and prints Markdown rows.

GPT-2 is MLA with its normalised hidden state as the latent and no rope key, so its attention runs
through latenta's caches and projections. The text is Python's language reference.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import latenta
from latenta import Batch, LatentCache, MLAAttention, Projection
from latenta.entries import QUANTS
from latenta.quantization import LARGEST, to_fp8, to_int8, to_static_int8
from latenta.synthetic import V2_LITE, Random
from latenta.weights import FORMS

NAME = "openai-community/gpt2"
WINDOW = 512


class Attention(torch.nn.Module):
    """Stands in for a GPT-2 layer's attention, on one window."""

    def __init__(self, stock: Any, inputs: dict[str, Tensor], kind: str, form: str) -> None:
        super().__init__()
        self.stock, self.inputs, self.kind, self.form = stock, inputs, kind, form

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        run = self.with_cache if self.kind == "cache" else self.with_weights
        return run(hidden[0])[None], None

    def with_cache(self, latent: Tensor) -> Tensor:
        heads, width, count = self.stock.num_heads, self.stock.head_dim, len(latent)
        quant, _, variant = self.form.partition(", ")
        sizes = self.inputs["c_attn"].abs().view(-1, latent.shape[1] // 128, 128).amax((0, 2))
        cache = LatentCache.allocate(
            1,
            count,
            latent_dim=latent.shape[1],
            rope_dim=0,
            dtype=latent.dtype,
            quant=quant,
            static_scale=sizes / LARGEST[QUANTS[quant]] if variant == "static" else None,
        )
        latenta.write_cache(latent, latent[:, :0], cache, torch.arange(count))
        w_q, w_k, w_v = self.stock.c_attn.weight.unflatten(1, (3, heads, width)).permute(1, 2, 0, 3)
        b_q, _, b_v = self.stock.c_attn.bias.view(3, heads, width)
        q = latenta.bmm_transpose(latent[:, None].expand(-1, heads, -1), w_q, bias=b_q)
        q = latenta.bmm_transpose(q, w_k.mT)
        offsets = torch.tensor([0, count])
        out, _ = latenta.mla_decode(
            q,
            q[..., :0],
            cache,
            offsets[None, :1],
            offsets[1:],
            scale=width**-0.5,
            cu_seqlens_q=offsets,
            integer_products=variant == "integer products",
        )
        projected: Tensor = self.stock.c_proj(latenta.bmm_transpose(out, w_v, bias=b_v).flatten(1))
        return projected

    def with_weights(self, hidden: Tensor) -> Tensor:
        def project(x: Tensor, name: str) -> Tensor:
            module = getattr(self.stock, name)
            plain = Projection(module.weight.T.contiguous(), module.bias)
            if self.form == "int8_static":
                return latenta.project(x, to_static_int8(plain, self.inputs[name]))
            return latenta.project(x, (to_fp8 if self.form == "fp8" else to_int8)(plain))

        q, k, v = project(hidden, "c_attn").unflatten(1, (3, self.stock.num_heads, -1)).unbind(1)
        offsets = torch.tensor([0, len(hidden)])
        out, _ = latenta.varlen_attention(q, k, v, offsets, offsets, scale=q.shape[2] ** -0.5)
        return project(out.flatten(1), "c_proj")


def inputs_of(model: Any, ids: Tensor) -> list[dict[str, Tensor]]:
    """What each layer's two projections take."""
    seen: list[Tensor] = []
    names = ("c_attn", "c_proj")
    hooks = [
        getattr(block.attn, name).register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
        for block in model.transformer.h
        for name in names
    ]
    model(ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return [dict(zip(names, seen[i : i + 2], strict=True)) for i in range(0, len(seen), 2)]


def predict(model: Any, windows: Tensor) -> tuple[float, Tensor]:
    """Perplexity, and the likeliest token at each place."""
    results = [model(ids[None], labels=ids[None], use_cache=False) for ids in windows]
    loss = sum(float(result.loss) for result in results) / len(results)
    return math.exp(loss), torch.cat([result.logits[0].argmax(1) for result in results])


def relative(got: Tensor, exact: Tensor) -> float:
    return float((got - exact).norm() / exact.norm())


def measure_gpt2(count: int) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    every = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    calibration, windows = every[0], every[1 :: (len(every) - 1) // count][:count]
    ranges, held_out = inputs_of(model, calibration), inputs_of(model, windows[0])
    blocks, stocks = model.transformer.h, [block.attn for block in model.transformer.h]
    exact = [stock.c_proj(x["c_proj"]) for stock, x in zip(stocks, held_out, strict=True)]
    perplexity, expected = predict(model, windows)
    print(f"| float32 | {perplexity:.2f} | | |")
    caches = [f"{quant}{static}" for quant in QUANTS for static in ("", ", static")]
    caches.append("int8, integer products")
    for kind, form in [*(("cache", x) for x in caches), *(("weights", x) for x in FORMS)]:
        errors = []
        for i, block in enumerate(blocks):
            block.attn = Attention(stocks[i], ranges[i], kind, form)
            errors.append(relative(block.attn(held_out[i]["c_attn"][None])[0][0], exact[i]))
        perplexity, tokens = predict(model, windows)
        agreement, error = (tokens == expected).float().mean(), sum(errors) / len(errors)
        print(f"| {kind}: {form} | {perplexity:.2f} | {agreement:.1%} | {error:.1%} |", flush=True)


def measure_random_layer() -> None:
    """One decode step after a prompt."""
    random = Random(torch.float32)
    plain, hidden = random.weights(V2_LITE), random.normal(WINDOW, V2_LITE.hidden)
    table, cos_sin = torch.tensor([[0]]), latenta.rope_table(WINDOW, V2_LITE.rope)

    def step(layer: MLAAttention) -> Tensor:
        cache = LatentCache.allocate(1, WINDOW, dtype=torch.float32)
        layer(
            hidden[:-1],
            cos_sin,
            cache,
            Batch.build(table, [WINDOW - 1], WINDOW, new_tokens=[WINDOW - 1]),
        )
        out: Tensor = layer(hidden[-1:], cos_sin, cache, Batch.build(table, [WINDOW], WINDOW))
        return out

    layers = {
        form: MLAAttention(plain.quantize(form, calibration=hidden if "static" in form else None))
        for form in FORMS
    }
    exact = step(MLAAttention(plain))
    for name, layer in (layers | {"fp8_bmm": MLAAttention(plain, fp8_bmm=True)}).items():
        print(f"| random MLA layer: {name} | {relative(step(layer), exact):.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens (default: 8)")
    with torch.no_grad():
        measure_gpt2(parser.parse_args().windows)
        measure_random_layer()
