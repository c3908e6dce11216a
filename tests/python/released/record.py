"""Writes down what a release offers, and saves one of each object that users store.

Run it once with the release installed: `python tests/python/released/record.py NAME`.
"""

import argparse
import inspect
import json
import re
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

import latenta
from latenta.cli import main
from latenta.synthetic import CompressedShape, LayerShape, Random, v4_model

HERE = Path(__file__).parent
SHAPE = LayerShape(hidden=16, query_rank=8, heads=2, latent=16, rope=4, nope=4, value=4)
COMPRESSED = CompressedShape(16, 8, 2, 16, 4, 2, 8, window=6, index_heads=8, index_head=8)
WITH_SIGNATURES = ["", ".context_parallel", ".reference", ".synthetic"]
WITH_SIGNATURES += [f".integrations.{x}" for x in ("flash_mla", "deep_gemm", "ascend", "aiter")]


def defined_in(module):
    """Its public functions and classes."""
    home = module.__name__
    own = [name for name, x in vars(module).items() if getattr(x, "__module__", "") == home]
    return sorted(name for name in getattr(module, "__all__", own) if not name.startswith("_"))


def parameters(function):
    def default(x):
        return "required" if x is inspect.Parameter.empty else repr(x)

    each = inspect.signature(function).parameters.values()
    return [f"{x.name} {x.kind.name} {default(x.default)}" for x in each]


def signatures_of(value):
    """By the name of each member; "" is the call itself, and None marks a property."""
    if inspect.isfunction(value):
        return {"": parameters(value)}
    if not inspect.isclass(value) or issubclass(value, Exception):
        return {}
    bases = [x for x in value.__mro__ if x.__module__.startswith("latenta")]
    members = {name: getattr(value, name) for x in bases for name in vars(x) if name[0] != "_"}
    return {"": parameters(value)} | {
        name: parameters(x) if inspect.isroutine(x) else None for name, x in members.items()
    }


def flags():
    """Each command's options, with their choices."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = StopIteration
        try:
            main([])
        except StopIteration:
            commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    return {
        name: {(x.option_strings or [x.dest])[-1]: list(x.choices or []) for x in parser._actions}
        for name, parser in commands.items()
    }


def interface():
    modules = [import_module(f"latenta{path}") for path in WITH_SIGNATURES]
    return {
        "signatures": {
            f"{module.__name__}:{name}": signatures_of(getattr(module, name))
            for module in modules
            for name in defined_in(module)
        },
        "flags": flags(),
        "snippets": snippets(HERE.parents[2]),
    }


def step(layer, cache, key_cache, pages, seed):
    batch = pages.extend({"a": 1, "b": 9})
    hidden = Random(torch.float32, seed).normal(10, SHAPE.hidden)
    return layer(hidden, latenta.rope_table(32, SHAPE.rope), cache, batch, key_cache), batch


def from_checkpoint(plain):
    """Asymmetric int8 weights, whose scales and zero point are converted as they are read."""
    names = {"q_a_proj": plain.q_down, "q_b_proj": plain.q_up, "o_proj": plain.out}
    names |= {"kv_a_proj_with_mqa": plain.kv_down, "kv_b_proj": plain.kv_up}
    tensors = {"q_a_layernorm.weight": plain.q_norm.weight}
    tensors["kv_a_layernorm.weight"] = plain.kv_norm.weight
    for name, part in names.items():
        tensors[f"{name}.weight"] = (part.weight * 64).clamp(-127, 127).to(torch.int8)
        tensors[f"{name}.weight_scale"] = torch.full((1,), 1 / 64, dtype=torch.bfloat16)
        tensors[f"{name}.input_scale"] = torch.full((1,), 0.05)
        tensors[f"{name}.input_zero_point"] = torch.full((1,), 3, dtype=torch.int8)
    config = {"model_type": "deepseek_v3", "num_attention_heads": SHAPE.heads}
    return latenta.MLAWeights.from_tensors(tensors, config)


def layers():
    """Each with its caches and allocator after one step, and the output of the next."""
    random = Random(torch.float32)
    plain, typical = random.weights(SHAPE, bias=True), random.normal(20, SHAPE.hidden)
    forms = {
        "plain": (plain, {}, {"context_chunk": 4, "round_probabilities": True}),
        "fp8": (plain.quantize("fp8"), {"quant": "fp8"}, {"fp8_bmm": True}),
        "int8": (plain.quantize("int8"), {"quant": "int8"}, {}),
        "static": (
            plain.quantize("int8_static", calibration=typical),
            {"quant": "int8", "static_scale": 0.03},
            {},
        ),
        "sparse": (random.sparse(plain, top_k=6, heads=8, width=8), {}, {}),
        "prepared": (plain, {}, {"prepare": True}),
        "checkpoint": (from_checkpoint(plain), {}, {}),
    }
    for name, (weights, storage, options) in forms.items():
        widths = {"latent_dim": SHAPE.latent, "rope_dim": SHAPE.rope, "dtype": torch.float32}
        cache, keys = latenta.LatentCache.allocate(8, 4, **widths, **storage), None
        if weights.indexer is not None:
            planar = torch.zeros(8, 4, 12, dtype=torch.uint8)
            keys = latenta.LatentCache.from_planar(planar, dtype=torch.float32)
        state = latenta.MLAAttention(weights, **options), cache, keys, latenta.PageAllocator(8, 4)
        batch = step(*state, seed=0)[1]
        yield name, state, batch


def compressed_step(layer, caches, allocator, seed):
    batch = allocator.extend({"a": 1, "b": 22})
    hidden = Random(torch.float32, seed).normal(23, COMPRESSED.hidden)
    return layer(hidden, latenta.rope_table(128, COMPRESSED.rope), caches, batch), batch


def compressed_layers():
    """DeepSeek-V4's, likewise."""
    forms = {
        "sparse": ({"rate": 4, "top_k": 3}, {}, {}),
        "heavy": ({"rate": 8}, {"prepare": True}, {"format": "int8"}),
    }
    for name, (kind, options, storage) in forms.items():
        weights = Random(torch.float32).compressed(COMPRESSED, **kind)
        layer = latenta.CompressedAttention(weights, **options)
        allocator = latenta.CompressedAllocator(
            12, 8, sequences=2, step_tokens=24, window=COMPRESSED.window, draft=2
        )
        state = layer, layer.allocate_caches(allocator, **storage), allocator
        yield name, state, compressed_step(*state, seed=0)[1]


def models():
    """Enabled transformers models, each with a cache."""
    sys.path.insert(0, str(HERE.parent))
    from models import build, cache_of, tokens
    from mrope_models import build_mrope

    small = {"hidden_size": 16, "intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8}
    small |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    sparse = build("deepseek_v32", **small, index_n_heads=8, index_topk=4)
    kinds = ["compressed_sparse_attention"]
    qwen = build_mrope("qwen2_vl", num_hidden_layers=1, intermediate_size=8)
    qwen.model.visual.blocks = qwen.model.visual.blocks[:1]
    del qwen.model.visual.merger  # It is the largest part, and text does not need it.
    enabled = {
        "youtu": latenta.enable(build("youtu", **small), cache_quant="int8"),
        "deepseek_v32": latenta.enable(sparse, cache_quant="int8"),
        "by name": build("youtu", **small, attn_implementation="latenta"),
        "deepseek_v4": latenta.enable(v4_model(COMPRESSED, kinds, torch.float32, index_topk=9)),
        "qwen2_vl": latenta.enable(qwen),
    }
    for name, model in enabled.items():
        yield name, model, cache_of(model(tokens(1, 9), use_cache=True))


def snippets(root):
    """The Python of each page. A block that needs a checkpoint says so on its first line."""
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    pages.remove(root / "docs/context-parallel.md")  # Its blocks need several ranks.
    block = re.compile(r"```python\n(?!# With)(.*?)```", re.DOTALL)
    found = {str(x.relative_to(root)): "\n".join(block.findall(x.read_text())) for x in pages}
    return {page: code for page, code in found.items() if code}


@torch.no_grad()
def record(release):
    stored = {"layers": {}, "compressed": {}, "models": {}}
    for name, state, batch in layers():
        stored["layers"][name] = state, batch, step(*deepcopy(state), seed=1)[0]
    for name, state, batch in compressed_layers():
        stored["compressed"][name] = state, batch, compressed_step(*deepcopy(state), seed=1)[0]
    for name, model, cache in models():
        logits = model(torch.tensor([[5]]), past_key_values=deepcopy(cache)).logits
        stored["models"][name] = model, cache, logits
    for kind, objects in stored.items():
        torch.save(objects, HERE / f"{release}-{kind}.pt")
    lines = [f" {json.dumps(key)}: {json.dumps(x)}" for key, x in interface().items()]
    (HERE / f"{release}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
