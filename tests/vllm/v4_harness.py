"""The attention layers of vLLM's DeepSeek-V4 and V4.1, on pages as its scheduler lends them."""

import json
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import (
    process_weights_after_loading,
)
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from harness import common_metadata, engine_config, spec_of
from latenta.integrations.vllm.compressed.models import _attention

LONGEST, SEQUENCES = 512, 3
SETTINGS = {"max_model_len": LONGEST, "block_size": 256}


class NoExperts(torch.nn.Module):
    """vLLM's need its compiled code."""

    is_fused_shared_expert_enabled = False

    def __init__(self, *_, **__):
        super().__init__()


@contextmanager
def loaded_v4(folder, tensors, dtype, **options):
    """vLLM builds and loads the whole model, but for its experts."""
    kept = {name: x for name, x in tensors.items() if ".ffn." not in name}
    save_file(kept, folder / "model.safetensors")
    with (
        engine_config(folder, dtype, **SETTINGS | options) as config,
        mock.patch("vllm.models.deepseek_v4.cpu.model.DeepseekV4MoE", NoExperts),
    ):
        yield Runner([x.attn for x in get_model(vllm_config=config).model.layers], config)


_MERGED = {"attn.wq_a": ("attn.fused_wqa_wkv", 0), "attn.wkv": ("attn.fused_wqa_wkv", 1)}
_MERGED |= {
    f"compressor.{x}": ("compressor.fused_wkv_wgate", x == "wgate") for x in ("wkv", "wgate")
}


@contextmanager
def loaded_v4_1(folder, settings, tensors, dtype, **options):
    """Only the attention, as vLLM's model builds it on sm_89: the rest needs a GPU."""
    (folder / "config.json").write_text(json.dumps(settings))
    with engine_config(folder, dtype, **SETTINGS | options) as config:
        own = _attention("vllm.models.deepseek_v41")
        model, count = torch.nn.Module(), settings["text_config"]["num_hidden_layers"]
        with set_default_torch_dtype(dtype):
            layers = [own(config, prefix=f"model.layers.{i}.attn") for i in range(count)]
        model.layers = torch.nn.ModuleList(torch.nn.ModuleDict({"attn": x}) for x in layers)
        for stored, tensor in tensors.items():
            name, shard = stored.replace(".scale", ".weight_scale"), ()
            for part, (merged, place) in _MERGED.items():
                if f"{part}." in name:
                    name, shard = name.replace(part, merged), (int(place),)
            parameter = model.get_parameter(name)
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        yield Runner(layers, config)


class Group:
    """Caches with one block table. Page 0 is no sequence's, and all start as NaN."""

    def __init__(self, block_size, window, is_ring):
        self.size, self.window = block_size, window
        count = SEQUENCES * (LONGEST // block_size)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(block_size))
        self.table, self.builders = order.view(SEQUENCES, -1) + 1, {}
        if is_ring:
            self.table[:, 1:] = 0

    def add(self, name, layer, spec, config):
        rows = self.size // getattr(spec, "tokens_per_state", 1)
        width = getattr(spec, "state_content_bytes", None) or spec.head_size
        pages = torch.full((self.table.numel() + 1, spec.page_size_bytes + 64), 255).byte()
        layer.bind_kv_cache(pages.view(spec.dtype)[:, : rows * width].view(-1, 1, rows, width))
        builder = layer.get_attn_backend().get_builder_cls()
        self.builders[name] = builder(spec, [name], config, torch.device("cpu"))

    def metadata(self, spans):
        table = self.table.clone()
        for row, span in zip(table, spans, strict=False):
            row[: max(span.start - self.window + 1, 0) // self.size] = 0
        places = [(b, t) for b, span in enumerate(spans) for t in span]
        slots = [table[b, t // self.size] * self.size + t % self.size for b, t in places]
        common = common_metadata(spans, table, torch.tensor(slots))
        return {name: each.build(0, common) for name, each in self.builders.items()}


class Runner:
    def __init__(self, layers, config):
        self.layers, self.config, self.groups = layers, config, {}
        for name, layer in config.compilation_config.static_forward_context.items():
            if (spec := spec_of(layer, config)) is not None:
                window = layer.window_size if name.endswith("swa_cache") else LONGEST
                is_ring = name.endswith("state_cache") and not hasattr(layer, "sliding_window")
                key = spec.block_size, getattr(layer, "sliding_window", window), is_ring
                self.groups.setdefault(key, Group(*key)).add(name, layer, spec, config)

    def step(self, hidden, spans, padding=0):
        """Each layer's output for tokens `spans[b]` of each `hidden[b]`: [T, layers, X]."""
        positions = torch.tensor([t for span in spans for t in span] + [0] * padding)
        rows = [x[span.start : span.stop] for x, span in zip(hidden, spans, strict=False)]
        rows = torch.cat([*rows, torch.full_like(hidden[0][:padding], torch.nan)])
        metadata = {k: v for each in self.groups.values() for k, v in each.metadata(spans).items()}
        with set_forward_context(metadata, self.config):
            return torch.stack([layer(positions, rows, None) for layer in self.layers], 1)
