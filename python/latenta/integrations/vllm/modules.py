"""The steps before attention, from the modules of a vLLM layer: fused where their weights allow."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import layernorm, rotary_embedding
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from latenta._core.types import LayerQueries, Pairing, Projected
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch
from latenta.layer.indexer import Keys
from latenta.layer.stages import must_choose, rotate_and_cache
from latenta.ops.preprocess import mla_preprocess
from latenta.weights.heads import HeadWeights
from latenta.weights.mla import MLAWeights
from latenta.weights.parts import RMSNorm
from latenta.weights.projections import Projection

# They rotate by rows of `cos_sin_cache`, and do nothing else.
_PLAIN_ROTATIONS = (
    rotary_embedding.RotaryEmbedding.forward_native,
    rotary_embedding.DeepseekScalingRotaryEmbedding.forward_native,
)


def is_plain_rotation(rope: Any) -> bool:
    return type(rope).forward_native in _PLAIN_ROTATIONS and rope.rotary_dim == rope.head_size


def pairing_of(rope: Any) -> Pairing:
    return "none" if rope is None else "halves" if rope.is_neox_style else "adjacent"


def _projections(layer: Any) -> tuple[Any, Any]:
    if layer.q_lora_rank is None:
        return layer.kv_a_proj_with_mqa, layer.q_proj
    return layer.fused_qkv_a_proj, layer.q_b_proj


def why_not_fused(layer: Any) -> str | None:
    if get_current_vllm_config().lora_config is not None:
        return "LoRA is on"
    if any(type(x.quant_method) is not UnquantizedLinearMethod for x in _projections(layer)):
        return "their weights are in vLLM's quantised layouts"
    norms = [x for x in (layer.q_a_layernorm, layer.kv_a_layernorm) if x is not None]
    if any(type(x) is not layernorm.RMSNorm or not x.has_weight for x in norms):
        return "the model has norms of its own"
    if layer.rotary_emb is not None and not is_plain_rotation(layer.rotary_emb):
        return f"{type(layer.rotary_emb).__name__} is no plain rotation"
    return None


class Unfused:
    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(
        self, hidden: Tensor, cache: LatentCache, batch: Batch, heads: HeadWeights
    ) -> tuple[LayerQueries, Tensor | None]:
        """Caches the new keys, and returns the queries and q_inner."""
        layer, rope = self.layer, self.layer.rotary_emb
        down, up = _projections(layer)
        widths = [layer.q_lora_rank or 0, layer.kv_lora_rank, layer.qk_rope_head_dim]
        q_inner, latent, k_rope = down(hidden)[0].split(widths, 1)
        q_inner = None if layer.q_lora_rank is None else layer.q_a_layernorm(q_inner)
        q = up(hidden if q_inner is None else q_inner)[0].unflatten(1, (heads.heads, -1))
        q, q_rope = q.split([heads.nope_dim, layer.qk_rope_head_dim], 2)
        if rope is not None and not is_plain_rotation(rope):
            (q_rope, k_rope), rope = rope(batch.positions, q_rope, k_rope[:, None]), None
        projected = Projected(q, q_rope, layer.kv_a_layernorm(latent), k_rope.flatten(1))
        step = None if rope is None else rope.cos_sin_cache, cache, batch
        return rotate_and_cache(replace(heads, pairing=pairing_of(rope)), projected, *step), q_inner


class Fused:
    def __init__(self, layer: Any) -> None:
        self.layer = layer
        for projection in _projections(layer):
            projection._cpu_skip_gemm_dispatch = True  # Or vLLM packs the weight, and drops it.

    def __call__(
        self, hidden: Tensor, cache: LatentCache, batch: Batch, heads: HeadWeights
    ) -> tuple[LayerQueries, Tensor | None]:
        rope = self.layer.rotary_emb
        q, q_rope, q_inner = mla_preprocess(
            hidden,
            self._read_weights(heads),
            None if rope is None else rope.cos_sin_cache,
            batch.positions,
            cache,
            batch.slots,
            absorb=batch.decode_only,
            query_scale=batch.query_scale,
        )
        return LayerQueries(q, q_rope, batch.decode_only), q_inner

    def _read_weights(self, heads: HeadWeights) -> MLAWeights:
        """vLLM may move weights between steps, to load them again or to offload them."""
        layer, rank = self.layer, self.layer.q_lora_rank
        down, up = _projections(layer)

        def rows(linear: Any, part: slice) -> Projection:
            return Projection(
                linear.weight.detach()[part],
                None if linear.bias is None else linear.bias.detach()[part],
            )

        def norm(module: Any) -> RMSNorm:
            return RMSNorm(module.weight.detach(), None, module.variance_epsilon)

        return MLAWeights(
            heads=heads.heads,
            scale=heads.scale,
            q_down=None if rank is None else rows(down, slice(rank)),
            q_norm=None if rank is None else norm(layer.q_a_layernorm),
            q_up=rows(up, slice(None)),
            kv_down=rows(down, slice(rank, None)),
            kv_norm=norm(layer.kv_a_layernorm),
            kv_up=heads.kv_up,
            # That projection stays vLLM's, which also sums it over ranks.
            out=Projection(up.weight.new_empty(0, heads.heads * heads.value_dim)),
            pairing=pairing_of(layer.rotary_emb),
        )


def run_indexer(
    layer: Any,
    hidden: Tensor,
    q_inner: Tensor | None,
    heads: HeadWeights,
    cache: LatentCache,
    batch: Batch,
    keys: Keys,
) -> tuple[Tensor | None, Tensor | None]:
    """Caches the new index keys. Returns the indexer's queries and weights, if it has to choose."""
    indexer, q, head_weights = layer.indexer, None, None
    k, weights = indexer.wk_weights_proj(hidden)[0].tensor_split([indexer.head_dim], 1)
    if must_choose(heads.top_k or 0, batch):
        q = indexer.wq_b(q_inner)[0].unflatten(1, (indexer.n_head, indexer.head_dim))
        head_weights = weights.float()
    projected = Projected(index_q=q, index_k=indexer.k_norm(k))
    angles = layer.indexer_rope_emb.cos_sin_cache
    return rotate_and_cache(heads, projected, angles, cache, batch, keys).index_q, head_weights
