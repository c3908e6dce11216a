"""Reads transformers' DeepSeek-V4 attention module."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.modules import module as all_modules

from latenta._core.errors import UnsupportedError
from latenta._core.staleness import derived
from latenta._core.types import HeadNorm
from latenta.models.checkpoint_forms import Stored, projection_of
from latenta.models.modules import interference
from latenta.models.releases import require_release
from latenta.models.settings import check_blocks
from latenta.weights.compressed import CompressedWeights, CompressorWeights, EntryIndexerWeights
from latenta.weights.following import Reading, Source
from latenta.weights.projections import AnyProjection

HOME = "transformers.models.deepseek_v4.modeling_deepseek_v4"
OLDEST = (5, 26)
_HOMES = (HOME, "torch.nn.modules.linear", "transformers.integrations.finegrained_fp8")


def is_v4_attention(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == (HOME, "DeepseekV4Attention")


def compressed_weights_of_module(attention: Any) -> CompressedWeights:
    read = partial(read_v4_module, "CompressedWeights.from_module")
    weights: CompressedWeights = Source.weights_of(attention, read)
    return weights


def read_v4_module(op: str, attention: Any) -> Reading:
    """Each module is read in place of being called, so it must be plain."""
    if not is_v4_attention(attention):
        raise UnsupportedError(
            f"{op}: {type(attention).__name__} is not supported; it must be transformers' own "
            "DeepseekV4Attention"
        )
    require_release(op, OLDEST, "DeepSeek-V4")
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        raise UnsupportedError(f"{op}: a global module hook is not supported in DeepSeek-V4")
    tensors: dict[str, Tensor] = {}
    epsilons: dict[str, Any] = {}
    for name, module in attention.named_modules():
        kind = type(module)
        found = name and interference(module)
        if kind.__module__ not in _HOMES:
            found = f"is a {kind.__module__}.{kind.__name__}"
        if found:
            raise UnsupportedError(f"{op}: {name} {found}, which is not supported in DeepSeek-V4")
        check_blocks(op, module.__dict__.get("block_size"))
        epsilons[name] = module.__dict__.get("variance_epsilon")
        for field, tensor in module._parameters.items():
            if tensor is not None:
                tensors[f"{name}.{field}" if name else field] = tensor

    config, overlap = attention.config, None
    numbers = {
        "heads": attention.num_heads,
        "scale": attention.scaling,
        "window": config.sliding_window,
        "groups": config.o_groups,
    }
    if (own := attention.compressor) is not None:
        numbers["rate"], overlap = own.compress_rate, bool(own.overlap_groups)
    if own is not None and (indexer := own.indexer) is not None:
        if indexer.compress_rate != own.compress_rate:
            raise UnsupportedError(f"{op}: an indexer with another compress_rate is not supported")
        if indexer.scorer.softmax_scale * indexer.scorer.weights_scaling <= 0:
            raise UnsupportedError(f"{op}: an indexer whose scale is not positive is not supported")
        numbers["top_k"] = indexer.index_topk
    return Reading(tensors, (numbers, epsilons, overlap), partial(_assemble, op))


def _assemble(op: str, tensors: dict[str, Tensor], settings: Any) -> CompressedWeights:
    left, (numbers, epsilons, overlap) = dict(tensors), settings

    def matrix(name: str) -> AnyProjection:
        return projection_of(Stored(op, left, name), name == "o_a_proj")

    def norm(name: str) -> HeadNorm:
        return HeadNorm(Stored(op, left, name).need("weight"), epsilons[name])

    def compressor(name: str, overlap: bool) -> CompressorWeights:
        matrices = matrix(f"{name}.kv_proj"), matrix(f"{name}.gate_proj")
        bias = Stored(op, left, name).need("position_bias")
        return CompressorWeights(*matrices, bias, norm(f"{name}.kv_norm"), overlap)

    indexer, name = None, "compressor.indexer"
    if "top_k" in numbers:
        queries = matrix(f"{name}.q_b_proj"), matrix(f"{name}.scorer.weights_proj")
        indexer = EntryIndexerWeights(*queries, compressor(name, True))
    weights = CompressedWeights(
        q_down=matrix("q_a_proj"),
        q_norm=norm("q_a_norm"),
        q_up=matrix("q_b_proj"),
        head_eps=epsilons["q_b_norm"],
        kv=matrix("kv_proj"),
        kv_norm=norm("kv_norm"),
        compressor=compressor("compressor", overlap) if "rate" in numbers else None,
        indexer=indexer,
        sink=derived(Tensor.float, left.pop("sinks").detach()),
        out_down=matrix("o_a_proj"),
        out_up=matrix("o_b_proj"),
        **numbers,
    )
    if left:
        raise UnsupportedError(f"{op}: the tensor '{next(iter(left))}' is not supported")
    return weights
