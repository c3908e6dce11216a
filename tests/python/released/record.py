"""Writes down what a release offers, and saves one of each object that users store.

Run it once with the release installed: `python tests/python/released/record.py NAME`.
"""

import argparse
import inspect
import json
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

import latenta
from latenta.cli import main
from latenta.synthetic import LayerShape, Random

HERE = Path(__file__).parent
SHAPE = LayerShape(hidden=16, query_rank=8, heads=2, latent=16, rope=4, nope=4, value=4)
WITH_SIGNATURES = ["", ".context_parallel", ".reference", ".integrations.flash_mla", ".synthetic"]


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
    paths = [x.name for x in pkgutil.walk_packages(latenta.__path__, "latenta.")]
    paths = [path for path in paths if "._" not in path and ".vllm." not in path]
    names = {
        path: defined_in(import_module(path)) if path.count(".") == 1 else [] for path in paths
    }
    modules = [import_module(f"latenta{path}") for path in WITH_SIGNATURES]
    return {
        "names": names,
        "signatures": {
            f"{module.__name__}:{name}": signatures_of(getattr(module, name))
            for module in modules
            for name in defined_in(module)
        },
        "schemas": [
            str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("latenta::")
        ],
        "flags": flags(),
    }


def step(layer, cache, key_cache, pages, seed):
    batch = pages.extend({"a": 1, "b": 9})
    hidden = Random(torch.float32, seed).normal(10, SHAPE.hidden)
    return layer(hidden, latenta.rope_table(32, SHAPE.rope), cache, batch, key_cache), batch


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


def models():
    """Enabled transformers models, each with a cache."""
    sys.path.insert(0, str(HERE.parent))
    from models import build, cache_of, tokens

    small = {"hidden_size": 16, "intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8}
    small |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    for variant, more in (("youtu", {}), ("deepseek_v32", {"index_n_heads": 8, "index_topk": 4})):
        model = latenta.enable(build(variant, **small, **more), cache_quant="int8")
        yield variant, model, cache_of(model(tokens(1, 9), use_cache=True))


@torch.no_grad()
def record(release):
    from copy import deepcopy

    stored = {"layers": {}, "models": {}}
    for name, state, batch in layers():
        stored["layers"][name] = state, batch, step(*deepcopy(state), seed=1)[0]
    for name, model, cache in models():
        logits = model(torch.tensor([[5]]), past_key_values=deepcopy(cache)).logits
        stored["models"][name] = model, cache, logits
    for kind, objects in stored.items():
        torch.save(objects, HERE / f"{release}-{kind}.pt")
    lines = [f" {json.dumps(key)}: {json.dumps(x)}" for key, x in interface().items()]
    (HERE / f"{release}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
