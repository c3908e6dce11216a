"""vLLM's own attention layers, driven as its model runner drives them, without an engine."""

from contextlib import contextmanager
from itertools import accumulate
from unittest import mock

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 - It stands in for torch.accelerator on a CPU.
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import CommonAttentionMetadata

PAGES, PAGE_SIZE = 48, 16


def configured(make):
    """Later releases ask for Triton's CPU build here, which only the engine's runner uses."""
    with (
        mock.patch("vllm.triton_utils.HAS_TRITON", True),
        # vLLM would import itself again, in a new process, to look at each class of model.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    ):
        return make()


@contextmanager
def engine_config(folder, dtype, **options):
    """Within it, vLLM's layers can be built for the checkpoint in `folder`."""
    settings = {"max_model_len": 256, "block_size": PAGE_SIZE, "skip_tokenizer_init": True}
    arguments = EngineArgs(str(folder), dtype=dtype, enforce_eager=True, **settings | options)
    config = configured(arguments.create_engine_config)
    # vLLM asks for several collections with each model, which would take most of a test's time.
    with set_current_vllm_config(config), torch.inference_mode(), mock.patch("gc.collect"):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            ensure_model_parallel_initialized(1, 1)
            yield config
        finally:
            cleanup_dist_env_and_memory()


@contextmanager
def loaded(model, folder, **options):
    """The attention of the first layer, as vLLM builds and loads it from `model`'s checkpoint."""
    model.save_pretrained(folder)
    with engine_config(folder, model.dtype, **options) as config:
        yield Runner(get_model(vllm_config=config).model.layers[0].self_attn)


def common_metadata(spans, table, slots):
    offsets = torch.tensor([0, *accumulate(map(len, spans))], dtype=torch.int32)
    lengths = torch.tensor([span.stop for span in spans], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(spans),
        num_actual_tokens=len(slots),
        max_query_len=max(map(len, spans)),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table[: len(spans)].int(),
        slot_mapping=slots,
    )


def spec_of(layer, config):
    if hasattr(layer, "get_kv_cache_config"):
        return getattr(layer.get_kv_cache_config(config), "spec", None)
    return layer.get_kv_cache_spec(config)


class Runner:
    def __init__(self, attention):
        self.attention, self.config = attention, get_current_vllm_config()
        self.table = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0)).view(3, -1)
        self.builders = {}
        for name, layer in self.config.compilation_config.static_forward_context.items():
            if name.startswith("model.layers.0.self_attn"):
                spec = spec_of(layer, self.config)
                width = spec.page_size_bytes // PAGE_SIZE // spec.dtype.itemsize
                layer.kv_cache = torch.zeros(PAGES, PAGE_SIZE, width, dtype=spec.dtype)
                builder = layer.get_attn_backend().get_builder_cls()
                self.builders[name] = builder(spec, [name], self.config, torch.device("cpu"))

    def step(self, hidden, spans, padding=0, query_scale=None):
        """Tokens `spans[b]` of each `hidden[b]`, then the padding of a captured graph."""
        positions = torch.tensor([t for span in spans for t in span] + [0] * padding)
        slots = [
            self.table[b, t // PAGE_SIZE] * PAGE_SIZE + t % PAGE_SIZE
            for b, span in enumerate(spans)
            for t in span
        ]
        slots = torch.tensor(slots + [-1] * padding)
        spans = spans + [range(0)] * padding
        common = common_metadata(spans, self.table, slots)
        rows = [x[span.start : span.stop] for x, span in zip(hidden, spans, strict=False)]
        rows = torch.cat([*rows, torch.full_like(hidden[0][:padding], torch.nan)])
        metadata = {name: each.build(0, common) for name, each in self.builders.items()}
        scale = None if query_scale is None else query_scale(positions)[:, None, None]
        with set_forward_context(
            metadata, self.config, slot_mapping=dict.fromkeys(metadata, slots)
        ):
            return self.attention(positions, rows, scale)
