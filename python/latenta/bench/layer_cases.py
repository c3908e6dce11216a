"""A whole V2-Lite layer and model, beside transformers and beside absorbed attention in PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import latenta
from latenta import Batch, LatentCache, MLAAttention, MLAWeights
from latenta.bench.attention_cases import DECODE_FORMS, Form
from latenta.bench.case import Call, Case, Race, Result, Work, copies_of, rotating
from latenta.bench.generation import batch_decode_rate, generate, greedy
from latenta.bench.measure import peak_memory
from latenta.bench.projection_cases import preprocess_weights, unfused
from latenta.models.synthetic import V2_LITE, Random, v2_lite_model

PAGE = 64
ROW = V2_LITE.latent + V2_LITE.rope
STOCK = {"transformers fp32": torch.float32, "transformers bf16": torch.bfloat16}


class Step:
    """`new` tokens that bring one sequence to `length`."""

    def __init__(self, length: int, new: int, dtype: torch.dtype) -> None:
        random = Random(dtype)
        self.module = v2_lite_model(1, dtype).model.layers[0].self_attn
        self.weights = MLAWeights.from_module(self.module)
        cache, self.table = random.paged([length], PAGE)
        self.packed = torch.cat([cache.latent, cache.rope], dim=2)
        self.batch = Batch.build(self.table, [length], PAGE, new_tokens=[new])
        self.hidden = random.normal(new, V2_LITE.hidden)
        self.cos_sin = latenta.rope_table(length, V2_LITE.rope)
        self.length, self.new = length, new
        weights = self.weights
        self.weight_count = (
            preprocess_weights(weights) + weights.w_uv.numel() + weights.out.weight.numel()
        )
        self.bytes = (self.weight_count + length * ROW) * dtype.itemsize
        self.copies = copies_of(
            (weights, self.packed), self.bytes, lambda x: (x[0].map(Tensor.clone), x[1].clone())
        )

    def latenta(self, prepare: bool = False) -> Call:
        layers = [
            (MLAAttention(w, prepare=prepare), LatentCache.from_packed(packed))
            for w, packed in self.copies
        ]
        return rotating(lambda x: x[0](self.hidden, self.cos_sin, x[1], self.batch), layers)

    def operators(self) -> Call:
        """What the layer calls in a decode step, with nothing in between."""
        batch, lengths = self.batch, torch.tensor([self.length])

        def run(layer: tuple[MLAWeights, LatentCache]) -> Tensor:
            weights, cache = layer
            q, q_rope, _ = latenta.mla_preprocess(
                self.hidden, weights, self.cos_sin, batch.positions, cache, batch.slots
            )
            state = latenta.mla_decode(q, q_rope, cache, self.table, lengths, scale=weights.scale)
            values = latenta.bmm_transpose(state.out, weights.w_uv)
            return latenta.project(values.flatten(1), weights.out)

        return rotating(run, [(w, LatentCache.from_packed(packed)) for w, packed in self.copies])

    def absorbed(self, form: Form) -> Call:
        def run(copy: tuple[MLAWeights, Tensor]) -> Tensor:
            weights, packed = copy
            angles = self.cos_sin[self.batch.positions]
            q = unfused(self.hidden, angles, packed.flatten(0, 1), self.batch.slots, weights)
            keys = packed.index_select(0, self.table[0]).flatten(0, 1)[None, : self.length]
            latent = form(torch.cat(q, dim=2), keys, None).to(weights.dtype)
            values = torch.bmm(latent.transpose(0, 1), weights.w_uv)
            return linear(values.view(1, -1), weights.out.weight)

        return rotating(run, self.copies)

    def stock(self, dtype: torch.dtype) -> Call:
        from copy import deepcopy

        from transformers import DynamicCache

        module = deepcopy(self.module).to(dtype)
        hidden = self.hidden[None].to(dtype)
        turns = torch.complex(*self.cos_sin[self.batch.positions].chunk(2, dim=1))[None]
        rows = self.packed[self.table[0]].flatten(0, 1)[None, None, : self.length - self.new]
        earlier = [part.to(dtype).contiguous() for part in rows.split(V2_LITE.latent, dim=3)]
        cache: Any = DynamicCache()
        cache.update(*earlier, 0)

        def run() -> Tensor:
            cache.layers[0].keys, cache.layers[0].values = earlier
            out: Tensor = module(hidden, None, cache, turns)[0]
            return out

        return run


def decode_step(length: int, dtype: torch.dtype) -> Race:
    step = Step(length, 1, dtype)
    forms = {
        name: form for name, form in DECODE_FORMS.items() if dtype.itemsize == 2 or "32" in name
    }
    peers = {f"absorbed, {name}": step.absorbed(form) for name, form in forms.items()}
    peers |= {
        name: step.stock(each) for name, each in STOCK.items() if each.itemsize >= dtype.itemsize
    }
    flops = 2 * (step.weight_count + length * V2_LITE.heads * (ROW + V2_LITE.latent))
    work = Work(flops, step.bytes)
    return Race(step.latenta(), peers, work, dtype, shown=("transformers fp32",))


def prepared_step(length: int) -> Race:
    step = Step(length, 1, torch.bfloat16)
    return Race(step.latenta(prepare=True), {"latenta, not prepared": step.latenta()}, None)


def prefill_step(length: int) -> Race:
    step = Step(length, length, torch.bfloat16)
    pairs = length * (length + 1) // 2 * V2_LITE.heads
    flops = 2 * (length * step.weight_count + pairs * (V2_LITE.nope + V2_LITE.rope + V2_LITE.value))
    peers = {name: step.stock(dtype) for name, dtype in STOCK.items()}
    return Race(step.latenta(), peers, Work(flops, step.bytes))


def prefill_memory(name: str) -> Result:
    random = Random()
    layer = MLAAttention(random.weights(V2_LITE))

    def extra(length: int) -> float:
        cache, table = random.paged([length], PAGE)
        batch = Batch.build(table, [length], PAGE, new_tokens=[length])
        hidden, cos_sin = random.normal(length, V2_LITE.hidden), latenta.rope_table(length, 64)
        return peak_memory(lambda: layer(hidden, cos_sin, cache, batch)) / 2**20

    short, long = extra(3200), extra(32000)
    return Result(name, figures={"MiB at 3.2K": short, "MiB at 32K": long, "x": long / short})


def model_generation(name: str) -> Result:
    model = v2_lite_model(2, torch.bfloat16)
    prompt = torch.randint(256, (1, 2048), generator=Random().generator)
    figures = {}
    for label, swap in (("", latenta.enable), (", transformers", latenta.disable)):
        run = generate(swap(model), prompt, 16)
        figures[f"tokens/s{label}"] = run.tokens_per_second
        figures[f"MiB peak{label}"] = peak_memory(partial(greedy, model, prompt, 2)) / 2**20
    return Result(name, figures=figures)


def batched_generation(name: str) -> Result:
    model, random = v2_lite_model(2, torch.bfloat16), Random()
    prompts = torch.randint(256, (8, 2048), generator=random.generator).tolist()
    ours, stock = (
        batch_decode_rate(x(model), prompts, 16) for x in (latenta.enable, latenta.disable)
    )
    return Result(
        name, figures={"tokens/s": ours, "tokens/s, transformers": stock, "x": ours / stock}
    )


CASES = [
    *(
        Case(f"layer decode L={n}{label}", partial(decode_step, n, dtype), needs_transformers=True)
        for n, label, dtype in [
            (1024, "", torch.bfloat16),
            (4096, "", torch.bfloat16),
            (32768, "", torch.bfloat16),
            (4096, " fp32", torch.float32),
        ]
    ),
    Case("layer decode L=1024 prepared", partial(prepared_step, 1024), needs_transformers=True),
    Case("layer prefill L=2048", partial(prefill_step, 2048), needs_transformers=True),
    Case(name := "layer prefill memory", partial(prefill_memory, name)),
    Case(name := "model generate L=2048", partial(model_generation, name), needs_transformers=True),
    Case(
        name := "model generate_batch B=8 L=2048",
        partial(batched_generation, name),
        needs_transformers=True,
    ),
]
