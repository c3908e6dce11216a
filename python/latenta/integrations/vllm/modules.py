"""The steps before attention, from the modules of a vLLM layer: fused where their weights allow."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import layernorm, rotary_embedding
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from latenta._core.types import Pairing, Queries
from latenta.cache.paged import LatentCache
from latenta.layer.batch import Batch
from latenta.layer.heads import HeadWeights
from latenta.ops.cache import write_cache
from latenta.ops.preprocess import mla_preprocess
from latenta.ops.rope import mrope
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


def _rotate(rope: Any, positions: Tensor, q: Tensor, k: Tensor | None = None) -> Tensor:
    pairing: Any = "halves" if rope.is_neox_style else "adjacent"
    mrope(q, k, positions, rope.cos_sin_cache, pairing=pairing)
    return q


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
    absorbs = False

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(
        self, hidden: Tensor, cache: LatentCache, batch: Batch, heads: HeadWeights, absorb: bool
    ) -> Queries:
        layer = self.layer
        down, up = _projections(layer)
        widths = [layer.q_lora_rank or 0, layer.kv_lora_rank, layer.qk_rope_head_dim]
        q_inner, latent, k_rope = down(hidden)[0].split(widths, 1)
        q_inner = None if layer.q_lora_rank is None else layer.q_a_layernorm(q_inner)
        q = up(hidden if q_inner is None else q_inner)[0].unflatten(1, (heads.heads, -1))
        q, q_rope = q.split([heads.nope_dim, layer.qk_rope_head_dim], 2)
        rope, k_rope = layer.rotary_emb, k_rope[:, None]
        if rope is not None and is_plain_rotation(rope):
            _rotate(rope, batch.positions, q_rope, k_rope)
        elif rope is not None:
            q_rope, k_rope = rope(batch.positions, q_rope, k_rope)
        if batch.query_scale is not None:
            q, q_rope = (x.mul_(batch.query_scale[:, None, None]) for x in (q, q_rope))
        write_cache(layer.kv_a_layernorm(latent), k_rope.flatten(1), cache, batch.slots)
        return Queries(q, q_rope, q_inner)


class Fused:
    absorbs = True

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        for projection in _projections(layer):
            projection._cpu_skip_gemm_dispatch = True  # Or vLLM packs the weight, and drops it.

    def __call__(
        self, hidden: Tensor, cache: LatentCache, batch: Batch, heads: HeadWeights, absorb: bool
    ) -> Queries:
        rope = self.layer.rotary_emb
        return mla_preprocess(
            hidden,
            self._read_weights(heads),
            None if rope is None else rope.cos_sin_cache,
            batch.positions,
            cache,
            batch.slots,
            absorb=absorb,
            query_scale=batch.query_scale,
        )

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

        pairing: Pairing = "none"
        if layer.rotary_emb is not None:
            pairing = "halves" if layer.rotary_emb.is_neox_style else "adjacent"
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
            pairing=pairing,
        )


class IndexerModules:
    """The projections of vLLM's indexer, as `Indexer` calls them."""

    def __init__(self, indexer: Any, rope: Any, hidden: Tensor) -> None:
        self.indexer, self.rope = indexer, rope
        both = indexer.wk_weights_proj(hidden)[0]
        self.unnormed_keys = both[:, : indexer.head_dim]
        self.head_weights = both[:, indexer.head_dim :]

    def keys(self, hidden: Tensor, cos_sin: Tensor | None, positions: Tensor) -> Tensor:
        return _rotate(self.rope, positions, self.indexer.k_norm(self.unnormed_keys)[:, None])[:, 0]

    def queries(
        self, hidden: Tensor, q_inner: Tensor, cos_sin: Tensor | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        indexer = self.indexer
        q = indexer.wq_b(q_inner)[0].unflatten(1, (indexer.n_head, indexer.head_dim))
        return _rotate(self.rope, positions, q), self.head_weights.float()
