"""Measures what each 8-bit form costs on trained weights, and prints Markdown rows.

The model is SmolLM2-135M-Instruct as deepseek_v3, with a part of each key in the latent. Every
token takes the absorbed path. The text is Python's language reference.
"""

import argparse
import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import latenta
from latenta import Batch, LatentCache, MLAAttention, MLAWeights
from latenta.cache.entries import GROUP_SIZE, QUANTS
from latenta.cli import sample
from latenta.models.conversion import convert
from latenta.models.synthetic import V2_LITE, Random
from latenta.ops.project import project_heads
from latenta.weights.mla import FORMS
from latenta.weights.quantization import LARGEST

NOPE_PAIRS = 8
WINDOW = 512
PLACES = torch.arange(WINDOW)


class Attention(torch.nn.Module):
    """Stands in for a layer's attention, on one window. `typical` inputs give static scales."""

    def __init__(self, stock: Any, typical: Tensor, kind: str, form: str) -> None:
        super().__init__()
        self.weights = weights = MLAWeights.from_module(stock)
        self.cos_sin = latenta.rope_table_for(stock.config, WINDOW)
        quant, _, variant = form.partition(", ")
        self.integers = False
        self.cache = MLAAttention(weights).allocate_caches(1, WINDOW)[0]
        if kind == "weights":
            calibration = typical if form == "int8_static" else None
            self.weights = weights.quantize(form, calibration=calibration)
            return
        self.forward(typical[None])
        sizes = self.cache.latent[0].abs().view(WINDOW, -1, GROUP_SIZE).amax((0, 2))
        self.integers = variant == "integer products"
        self.cache = LatentCache.allocate(
            1,
            WINDOW,
            latent_dim=weights.latent_dim,
            rope_dim=weights.rope_dim,
            dtype=weights.dtype,
            quant=quant,
            static_scale=sizes / LARGEST[QUANTS[quant]] if variant == "static" else None,
        )

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        weights, offsets = self.weights, torch.tensor([0, WINDOW])
        q, q_rope, _inner = latenta.mla_preprocess(
            hidden_states[0], weights, self.cos_sin, PLACES, self.cache, PLACES
        )
        pages = self.cache, offsets[None, :1], offsets[1:]
        options: dict[str, Any] = {"cu_seqlens_q": offsets, "integer_products": self.integers}
        latent = latenta.mla_decode(q, q_rope, *pages, scale=weights.scale, **options).out
        rows = range(weights.nope_dim, weights.nope_dim + weights.value_dim)
        values = project_heads(latent, weights.kv_up, rows, False)
        return latenta.project(values.flatten(1), weights.out)[None], None


def attention_traffic(model: Any, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """What each layer's attention takes, and what it gives."""
    seen: list[tuple[Tensor, Tensor]] = []

    def note(module: Any, args: Any, kwargs: Any, result: Any) -> None:
        seen.append((kwargs["hidden_states"][0], result[0][0]))

    hooks = [x.self_attn.register_forward_hook(note, with_kwargs=True) for x in model.model.layers]
    model(ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def predict(model: Any, windows: Tensor) -> tuple[float, Tensor]:
    """Perplexity, and the likeliest token at each place."""
    results = [model(ids[None], labels=ids[None], use_cache=False) for ids in windows]
    loss = sum(float(result.loss) for result in results) / len(results)
    return math.exp(loss), torch.cat([result.logits[0].argmax(1) for result in results])


def relative(got: Tensor, exact: Tensor) -> float:
    return float((got - exact).norm() / exact.norm())


def measure_trained_model(count: int) -> None:
    source: Any = AutoModelForCausalLM.from_pretrained(sample.SOURCE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(sample.SOURCE)
    ids = torch.tensor(tokenizer(sample.reference_text(), verbose=False).input_ids)
    every = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    calibration, windows = every[0], every[1 :: (len(every) - 1) // count][:count]
    print(f"| before conversion | {predict(source, windows)[0]:.2f} | | |")
    expected = predict(source, windows)[1]
    for quant in QUANTS:
        perplexity, tokens = predict(latenta.enable(source, linear_quant=quant), windows)
        agreement = (tokens == expected).float().mean()
        print(f"| linear_quant: {quant} | {perplexity:.2f} | {agreement:.1%} | |")
    model = convert(latenta.disable(source), NOPE_PAIRS)
    typical, held_out = attention_traffic(model, calibration), attention_traffic(model, windows[0])
    blocks, stocks = model.model.layers, [block.self_attn for block in model.model.layers]
    perplexity, expected = predict(model, windows)
    print(f"| float32 | {perplexity:.2f} | | |")
    caches = [f"{quant}{static}" for quant in QUANTS for static in ("", ", static")]
    caches.append("int8, integer products")
    for kind, form in [*(("cache", x) for x in caches), *(("weights", x) for x in FORMS)]:
        errors = []
        for block, stock, (inputs, _), (hidden, exact) in zip(
            blocks, stocks, typical, held_out, strict=True
        ):
            block.self_attn = Attention(stock, inputs, kind, form)
            errors.append(relative(block.self_attn(hidden[None])[0][0], exact))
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
        measure_trained_model(parser.parse_args().windows)
        measure_random_layer()
