// The stage that follows the projections: it rotates, scales and caches their results.
#include "layer/mla/stages.hpp"

namespace latenta::stages {

RotateAndCache::RotateAndCache(Pipeline& pipeline, const Layer& layer, const Step& step,
                               const Queries& out)
    : pipeline_(pipeline),
      layer_(layer),
      step_(step),
      out_(out),
      tokens_(step.slots.shape[0]),
      rope_dim_(shape_of(layer.cache).rope_dim) {}

void RotateAndCache::queries(const TensorView& q, const TensorView& q_rope) const {
  if (out_.absorbed) {
    pipeline_.call(project, {q, layer_.weights.attention.kv_up, HeadRows{0, true}, out_.q});
  } else {
    copy_rows(pipeline_, q, out_.q);
  }
  rotate(q_rope, out_.q_rope);
  if (step_.query_scale || layer_.weights.head_scaling) scale_queries();
}

void RotateAndCache::scale_queries() const {
  for (const TensorView& part : {out_.q, out_.q_rope}) {
    pipeline_.call(&KernelTable::scale_heads,
                   {part, std::nullopt, step_.query_scale, layer_.weights.head_scaling});
  }
}

void RotateAndCache::keys(TensorView latent, const TensorView& rope, DType dtype) const {
  const Pipeline::Scope scope(pipeline_);
  if (latent.dtype != dtype) {
    const TensorView rounded = pipeline_.take(dtype, {tokens_, latent.shape[1]});
    copy_rows(pipeline_, as_one_head(latent), as_one_head(rounded));
    latent = rounded;
  }
  const TensorView rotated = pipeline_.take(dtype, {tokens_, rope_dim_});
  rotate(as_one_head(rope), as_one_head(rotated));
  pipeline_.call(write_cache, {latent, rotated, layer_.cache, step_.slots});
}

void RotateAndCache::index_queries(const TensorView& q) const {
  const auto& indexer = layer_.weights.indexer;
  if (!indexer || !out_.index_q) return;  // Both were checked
  rotate_for(*indexer, q, std::nullopt, *out_.index_q);
  if (!indexer->head_scaling) return;
  pipeline_.call(&KernelTable::scale_heads,
                 {*out_.index_q, std::nullopt, step_.query_scale, indexer->head_scaling});
}

void RotateAndCache::index_keys(const TensorView& k, const std::optional<LayerNorm>& norm,
                                const std::optional<TensorView>& gates, DType dtype) const {
  const auto& indexer = layer_.weights.indexer;
  if (!indexer || !layer_.key_cache) return;  // Both were checked
  const Pipeline::Scope scope(pipeline_);
  const TensorView keys = pipeline_.take(dtype, {tokens_, k.shape[1]});
  rotate_for(*indexer, as_one_head(k), norm, as_one_head(keys));
  if (!indexer->pooling) {
    const TensorView slots = step_.key_slots.value_or(step_.slots);
    pipeline_.call(write_cache, {keys, keys.narrow(1, 0, 0), *layer_.key_cache, slots});
  } else if (step_.causal) {  // Other tokens join no sequence, and so no group.
    CompressArgs call = pooling_of(layer_, step_);
    call.values = keys;
    call.gates = gates;
    pipeline_.call(compress, call);
  }
}

void RotateAndCache::rotate(const TensorView& source, const TensorView& out) const {
  const Pairing pairing = layer_.weights.attention.pairing;
  if (pairing == Pairing::kNone || rope_dim_ == 0) return copy_rows(pipeline_, source, out);
  pipeline_.call(&KernelTable::index_rows,
                 {source, std::nullopt, pairing, step_.cos_sin, step_.positions, out, step_.slots});
}

void RotateAndCache::rotate_for(const IndexerWeights& indexer, const TensorView& source,
                                const std::optional<LayerNorm>& norm, const TensorView& out) const {
  IndexRowsArgs call{.source = source, .norm = norm, .pairing = indexer.pairing, .out = out};
  if (rope_dim_ == 0 || !step_.positions) return pipeline_.call(&KernelTable::index_rows, call);
  const Pipeline::Scope scope(pipeline_);
  if (indexer.turns_last) {
    const Index first = source.shape[2] - rope_dim_;
    if (norm) {
      call.source = pipeline_.take(DType::kFloat32, {tokens_, source.shape[1], source.shape[2]});
      pipeline_.call(&KernelTable::index_rows,
                     {.source = source, .norm = norm, .out = call.source});
    }
    copy_rows(pipeline_, call.source.narrow(2, 0, first), out.narrow(2, 0, first));
    call = {.source = call.source.narrow(2, first, rope_dim_),
            .pairing = indexer.pairing,
            .out = out.narrow(2, first, rope_dim_)};
  }
  call.cos_sin = step_.cos_sin;
  call.positions = step_.positions;
  pipeline_.call(&KernelTable::index_rows, call);
}

CompressArgs pooling_of(const Layer& layer, const Step& step) {
  CompressArgs call{.rate = pooling_rate(layer.weights),
                    .cos_sin = no_angles(step.slots),
                    .seq_lens = step.seq_lens,
                    .cu_seqlens_q = step.cu_seqlens_q,
                    .state = layer.key_state,
                    .state_table = step.state_table.value_or(step.block_table),
                    .cache = layer.key_cache.value_or(LatentCache{}),
                    .block_table = step.key_block_table.value_or(step.block_table)};
  if (const auto& indexer = layer.weights.indexer; indexer && indexer->pooling)
    call.position_bias = indexer->pooling->position_bias;
  return call;
}

void rotate_and_cache(Pipeline& pipeline, const RotateAndCacheArgs& args) {
  const Projected& given = args.projected;
  const RotateAndCache stage(pipeline, args.layer, args.step, args.queries);
  if (given.q && given.q_rope) stage.queries(*given.q, *given.q_rope);
  if (given.latent && given.rope) stage.keys(*given.latent, *given.rope, given.latent->dtype);
  if (given.index_q) stage.index_queries(*given.index_q);
  if (given.index_k)
    stage.index_keys(*given.index_k, std::nullopt, given.index_gates, given.index_k->dtype);
}

}  // namespace latenta::stages
