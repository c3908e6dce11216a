"""The weights of vLLM's DeepSeek-V4 layer, in the form in which its checkpoint has them."""

from typing import Any

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta._core.staleness import derived
from latenta._core.types import HeadNorm
from latenta.integrations.vllm.compressed.pages import OP
from latenta.weights.compressed import (
    Candidates,
    CompressedWeights,
    CompressorWeights,
    EntryIndexerWeights,
)
from latenta.weights.projections import WEIGHT_BLOCK, AnyProjection, Fp8Projection, Projection


def is_v4_1(layer: Any) -> bool:
    return hasattr(layer, "is_kv_source")


def take_linear(linear: Any, dtype: torch.dtype) -> None:
    """Once it is loaded, vLLM would put its weight in the layout of a kernel of its own."""
    stored = getattr(getattr(linear, "weight", None), "dtype", None)
    has_blocks = stored == torch.float8_e4m3fn and getattr(linear, "weight_block_size", None)
    if not (stored == dtype or has_blocks) or linear.quant_method.uses_meta_device:
        raise UnsupportedError(
            f"{OP}: {linear.prefix} must be stored unquantised or in blocks of fp8, got "
            f"{type(linear.quant_method).__name__}"
        )
    linear.quant_method = None


def _floats(scale: Tensor) -> Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()


def _parts(linear: Any, dtype: torch.dtype) -> list[AnyProjection]:
    """One for each projection that vLLM has merged into it."""
    weight: Tensor = linear.weight.detach()
    rows = linear.output_partition_sizes
    if weight.dtype != dtype:
        scale = getattr(linear, "weight_scale_inv", None)
        scale = (linear.weight_scale if scale is None else scale).detach()
        high, wide = linear.weight_block_size
        if high == wide == WEIGHT_BLOCK:
            scales = scale.split([-(-count // high) for count in rows])
            return [*map(Fp8Projection, weight.split(rows), (derived(_floats, x) for x in scales))]
        # V4.1's scales are powers of two, so bfloat16 holds the products exactly.
        scale = _floats(scale).repeat_interleave(high, 0).repeat_interleave(wide, 1)
        weight = (weight.float() * scale[: len(weight), : weight.shape[1]]).to(dtype)
    return [*map(Projection, weight.split(rows))]


def weights_of(layer: Any, config: Any, dtype: torch.dtype) -> CompressedWeights:
    def matrix(linear: Any) -> AnyProjection:
        return _parts(linear, dtype)[0]

    def norm(module: Any) -> HeadNorm:
        return HeadNorm(module.weight.detach(), module.variance_epsilon)

    def compressor(owner: Any) -> CompressorWeights | None:
        if (own := getattr(owner, "compressor", None)) is None:
            return None
        values, *gates = _parts(own.fused_wkv_wgate, dtype)
        if is_v4_1(layer):
            return CompressorWeights(values, gates[0] if gates else None, None, norm(own.norm))
        return CompressorWeights(values, gates[0], own.ape.detach(), norm(own.norm), own.overlap)

    indexer = candidates = None
    if (own := layer.indexer) is not None:
        keys = (matrix(own.wk), norm(own.k_norm)) if hasattr(own, "wk") else (None, None)
        indexer = EntryIndexerWeights(
            matrix(own.wq_b), matrix(own.weights_proj), compressor(own), *keys
        )
        source = layer.candidate_source_layer if is_v4_1(layer) else -1
        if source >= 0 and layer.layer_id >= source and layer.candidate_topk_blocks > 0:
            blocks = layer.candidate_block_size, layer.candidate_topk_blocks
            candidates = Candidates(*blocks, picks=layer.layer_id == source)
    # V4 calls a sliding layer's rate 1, and in V4.1 every layer with entries chooses among them.
    rate = layer.compress_ratio if is_v4_1(layer) or layer.compressor is not None else 0
    is_sparse = rate > 0 if is_v4_1(layer) else indexer is not None
    q_down, kv = _parts(layer.fused_wqa_wkv, dtype)
    return CompressedWeights(
        heads=layer.n_local_heads,
        scale=layer.scale,
        window=layer.window_size,
        kv=kv,
        kv_norm=norm(layer.kv_norm),
        rate=rate,
        compressor=compressor(layer),
        q_down=q_down,
        q_norm=norm(layer.q_norm),
        q_up=matrix(layer.wq_b),
        head_eps=None if is_v4_1(layer) else layer.eps,
        top_k=config.index_topk if is_sparse else None,
        indexer=indexer,
        candidates=candidates,
        sink=layer.attn_sink.detach(),
        groups=layer.n_local_groups,
        out_down=matrix(layer.wo_a),
        out_up=matrix(layer.wo_b),
    )
