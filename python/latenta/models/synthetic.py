"""Seeded random layers and models in the shapes of real ones, for demos, checks and benchmarks."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta._core.types import HeadNorm, Pairing
from latenta.cache.paged import LatentCache
from latenta.ops.cache import write_cache
from latenta.weights.compressed import CompressedWeights, CompressorWeights, EntryIndexerWeights
from latenta.weights.indexer import IndexerWeights, LayerNorm
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import Projection


class LayerShape(NamedTuple):
    hidden: int
    query_rank: int | None
    heads: int
    latent: int = 512
    rope: int = 64
    nope: int = 128
    value: int = 128


V3 = LayerShape(hidden=7168, query_rank=1536, heads=128)
V2_LITE = LayerShape(hidden=2048, query_rank=None, heads=16)


class CompressedShape(NamedTuple):
    """By default DeepSeek-V4-Flash's."""

    hidden: int = 4096
    query_rank: int = 1024
    heads: int = 64
    head: int = 512
    rope: int = 64
    groups: int = 8
    out_rank: int = 1024
    window: int = 128
    index_heads: int = 64
    index_head: int = 128


class Random:
    """A source of tensors that leaves PyTorch's global generator alone."""

    def __init__(
        self, dtype: torch.dtype = torch.bfloat16, seed: int = 0, device: torch.device | str = "cpu"
    ) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        values = torch.empty(shape, device=self.device)
        return values.normal_(mean, std, generator=self.generator).to(self.dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(
            count, generator=self.generator, dtype=torch.int32, device=self.device
        )

    def weights(
        self, shape: LayerShape, *, bias: bool = False, pairing: Pairing = "adjacent"
    ) -> MLAWeights:
        """Projections that keep their input's size, so that scores have a spread of about 1."""

        def projection(outputs: int, inputs: int, biased: bool = bias) -> Projection:
            weight = self.normal(outputs, inputs, std=1 / math.sqrt(max(inputs, 1)))
            return Projection(weight, self.normal(outputs, std=0.3) if biased else None)

        def norm(width: int) -> RMSNorm:
            weight = self.normal(width, std=0.2, mean=1)
            return RMSNorm(weight, self.normal(width, std=0.3) if bias else None)

        hidden, rank, heads, latent, rope, nope, value = shape
        return MLAWeights(
            heads=heads,
            scale=1 / math.sqrt(max(nope + rope, 1)),
            q_down=None if rank is None else projection(rank, hidden),
            q_norm=None if rank is None else norm(rank),
            q_up=projection(heads * (nope + rope), hidden if rank is None else rank),
            kv_down=projection(latent + rope, hidden),
            kv_norm=norm(latent),
            kv_up=projection(heads * (nope + value), latent, biased=False),
            out=projection(hidden, heads * value),
            pairing=pairing,
        )

    def sparse(
        self, weights: MLAWeights, top_k: int, heads: int = 64, width: int = 128
    ) -> MLAWeights:
        """The same layer with an indexer; by default in DeepSeek-V3.2's shape."""
        indexer = IndexerWeights(
            q=self.matrix(heads * width, weights.q_up.weight.shape[1]),
            k=self.matrix(width, weights.hidden_dim),
            k_norm=LayerNorm(self.normal(width, std=0.2, mean=1), self.normal(width, std=0.3)),
            head_weights=self.matrix(heads, weights.hidden_dim),
        )
        return replace(weights, top_k=top_k, indexer=indexer)

    def matrix(self, outputs: int, inputs: int) -> Projection:
        return Projection(self.normal(outputs, inputs, std=1 / math.sqrt(max(inputs, 1))))

    def head_norm(self, width: int) -> HeadNorm:
        return HeadNorm(self.normal(width, std=0.2, mean=1).float())

    def compressed(
        self, shape: CompressedShape, rate: int = 0, top_k: int | None = None
    ) -> CompressedWeights:
        """A layer of DeepSeek-V4: sliding; heavily compressed with `rate`; sparse with `top_k`."""
        hidden, rank, heads, head, _, groups, out_rank, window, index_heads, index_head = shape

        def compressor(width: int) -> CompressorWeights:
            both = width if top_k is None else 2 * width
            matrices = self.matrix(both, hidden), self.matrix(both, hidden)
            bias = self.normal(rate, both).float()
            return CompressorWeights(*matrices, bias, self.head_norm(width), top_k is not None)

        indexer = None
        if top_k is not None:
            queries = self.matrix(index_heads * index_head, rank), self.matrix(index_heads, hidden)
            indexer = EntryIndexerWeights(*queries, compressor(index_head))
        return CompressedWeights(
            heads=heads,
            scale=head**-0.5,
            window=window,
            q_down=self.matrix(rank, hidden),
            q_norm=self.head_norm(rank),
            q_up=self.matrix(heads * head, rank),
            head_eps=1e-6,
            kv=self.matrix(head, hidden),
            kv_norm=self.head_norm(head),
            sink=self.normal(heads).float(),
            groups=groups,
            out_down=self.matrix(groups * out_rank, heads * head // groups),
            out_up=self.matrix(hidden, groups * out_rank),
            rate=rate,
            compressor=compressor(head) if rate else None,
            top_k=top_k,
            indexer=indexer,
        )

    def paged(
        self,
        lengths: list[int],
        page_size: int,
        latent: int = 512,
        rope: int = 64,
        quant: str | None = None,
    ) -> tuple[LatentCache, Tensor]:
        """A full cache, and a block table that deals its pages out in shuffled order."""
        counts = [-(-length // page_size) for length in lengths]
        order = self.permutation(sum(counts))
        table = order.new_full((len(counts), max(counts, default=0)), -1)
        for row, pages in zip(table, order.split(counts), strict=True):
            row[: len(pages)] = pages
        packed = self.normal(sum(counts), page_size, latent + rope)
        cache = LatentCache.from_packed(packed, latent_dim=latent)
        return cache if quant is None else quantised(cache, quant), table

    def fill(self, model: torch.nn.Module) -> None:
        """Replaces a model's parameters by values large enough for attention to matter."""
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                std = 1 if "embed_tokens" in name else 1 / math.sqrt(parameter.shape[-1])
                sharp = name.endswith(("q_proj.weight", "q_b_proj.weight"))
                values = self.normal(*parameter.shape, std=3 * std if sharp else std)
            else:
                values = self.normal(*parameter.shape, std=0.2, mean=name.endswith("weight"))
            parameter.detach().copy_(values)


def quantised(plain: LatentCache, quant: str) -> LatentCache:
    """A copy of a whole cache in 8 bits."""
    device = plain.rope.device
    cache = LatentCache.allocate(
        plain.pages,
        plain.page_size,
        latent_dim=plain.latent_dim,
        rope_dim=plain.rope_dim,
        dtype=plain.dtype,
        quant=quant,
        device=device,
    )
    slots = torch.arange(plain.pages * plain.page_size, device=device)
    write_cache(plain.latent.flatten(0, 1), plain.rope.flatten(0, 1), cache, slots)
    return cache


def v2_lite_model(layers: int, dtype: torch.dtype) -> Any:
    """A transformers model with DeepSeek-V2-Lite's attention, small MLPs, and bytes as tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "deepseek_v2",
        vocab_size=256,
        hidden_size=V2_LITE.hidden,
        intermediate_size=512,
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        num_attention_heads=V2_LITE.heads,
        num_key_value_heads=V2_LITE.heads,
        q_lora_rank=None,
        kv_lora_rank=V2_LITE.latent,
        qk_rope_head_dim=V2_LITE.rope,
        qk_nope_head_dim=V2_LITE.nope,
        v_head_dim=V2_LITE.value,
        max_position_embeddings=163_840,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    Random(dtype).fill(model)
    return model.eval()


def v4_model(shape: CompressedShape, kinds: list[str], dtype: torch.dtype, **settings: Any) -> Any:
    """A transformers DeepSeek-V4 model with tiny experts, and bytes as tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    stated = {
        "vocab_size": 256,
        "hidden_size": shape.hidden,
        "q_lora_rank": shape.query_rank,
        "num_attention_heads": shape.heads,
        "head_dim": shape.head,
        "partial_rotary_factor": shape.rope / shape.head,
        "o_groups": shape.groups,
        "o_lora_rank": shape.out_rank,
        "sliding_window": shape.window,
        "index_n_heads": shape.index_heads,
        "index_head_dim": shape.index_head,
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
        "mlp_layer_types": ["moe"] * len(kinds),
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 65536,
        },
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = AutoConfig.for_model("deepseek_v4", **stated | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    Random(dtype).fill(model)
    return model.eval()
