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
from latenta.weights.following import Source
from latenta.weights.projections import AnyProjection

HOME = "transformers.models.deepseek_v4.modeling_deepseek_v4"
OLDEST = (5, 26)
_HOMES = (HOME, "torch.nn.modules.linear", "transformers.integrations.finegrained_fp8")


def is_v4_attention(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == (HOME, "DeepseekV4Attention")


def _plain_tensors(op: str, attention: Any) -> dict[str, Tensor]:
    """All parameters by name. Each module is read in place of being called, so it must be plain."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        raise UnsupportedError(f"{op}: a global module hook is not supported in DeepSeek-V4")
    tensors = {}
    for name, module in attention.named_modules():
        kind = type(module)
        found = name and interference(module)
        if kind.__module__ not in _HOMES:
            found = f"is a {kind.__module__}.{kind.__name__}"
        if found:
            raise UnsupportedError(f"{op}: {name} {found}, which is not supported in DeepSeek-V4")
        for field, tensor in module._parameters.items():
            if tensor is not None:
                tensors[f"{name}.{field}" if name else field] = tensor
    return tensors


def compressed_weights_of_module(attention: Any) -> CompressedWeights:
    read = partial(compressed_weights_of, "CompressedWeights.from_module")
    weights: CompressedWeights = Source(attention, read).attach(read(attention))
    return weights


def compressed_weights_of(op: str, attention: Any) -> CompressedWeights:
    if not is_v4_attention(attention):
        raise UnsupportedError(
            f"{op}: {type(attention).__name__} is not supported; it must be transformers' own "
            "DeepseekV4Attention"
        )
    require_release(op, OLDEST, "DeepSeek-V4")
    left = _plain_tensors(op, attention)

    def matrix(name: str) -> AnyProjection:
        check_blocks(op, attention.get_submodule(name).__dict__.get("block_size"))
        return projection_of(Stored(op, left, name), name == "o_a_proj")

    def norm(name: str) -> HeadNorm:
        weight = Stored(op, left, name).need("weight")
        return HeadNorm(weight, attention.get_submodule(name).variance_epsilon)

    def compressor(name: str, overlap: bool) -> CompressorWeights:
        matrices = matrix(f"{name}.kv_proj"), matrix(f"{name}.gate_proj")
        bias = Stored(op, left, name).need("position_bias")
        return CompressorWeights(*matrices, bias, norm(f"{name}.kv_norm"), overlap)

    more: dict[str, Any] = {}
    if (own := attention.compressor) is not None:
        more = {
            "rate": own.compress_rate,
            "compressor": compressor("compressor", bool(own.overlap_groups)),
        }
    if own is not None and (indexer := own.indexer) is not None:
        if indexer.compress_rate != own.compress_rate:
            raise UnsupportedError(f"{op}: an indexer with another compress_rate is not supported")
        if indexer.scorer.softmax_scale * indexer.scorer.weights_scaling <= 0:
            raise UnsupportedError(f"{op}: an indexer whose scale is not positive is not supported")
        name = "compressor.indexer"
        queries = matrix(f"{name}.q_b_proj"), matrix(f"{name}.scorer.weights_proj")
        more["indexer"] = EntryIndexerWeights(*queries, compressor(name, True))
        more["top_k"] = indexer.index_topk
    weights = CompressedWeights(
        heads=attention.num_heads,
        scale=attention.scaling,
        window=attention.config.sliding_window,
        q_down=matrix("q_a_proj"),
        q_norm=norm("q_a_norm"),
        q_up=matrix("q_b_proj"),
        head_eps=attention.q_b_norm.variance_epsilon,
        kv=matrix("kv_proj"),
        kv_norm=norm("kv_norm"),
        sink=derived(Tensor.float, left.pop("sinks").detach()),
        groups=attention.config.o_groups,
        out_down=matrix("o_a_proj"),
        out_up=matrix("o_b_proj"),
        **more,
    )
    if left:
        raise UnsupportedError(f"{op}: the tensor '{next(iter(left))}' is not supported")
    return weights
