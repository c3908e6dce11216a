// The stages of a layer, as steps of a pipeline.
#pragma once

#include <algorithm>

#include "core/matmul.hpp"
#include "latenta/compress.hpp"
#include "latenta/layer.hpp"
#include "ops/pipeline.hpp"

namespace latenta::stages {

/// Tokens of a sparse prefill that are in the latent space at once.
inline constexpr Index kSparseChunk = 256;

inline bool has_sparse_route(const Step& step) {
  return std::ranges::any_of(step.plan, [](const Route& x) { return x.path == Path::kSparse; });
}

/// `heads` [T, H, D] as [T, H * D]; its rows must be dense.
inline TensorView flattened(TensorView heads) {
  heads.rank = 2;
  heads.shape = {heads.shape[0], heads.shape[1] * heads.shape[2]};
  heads.strides = {heads.strides[0], 1};
  return heads;
}

/// A table that turns no channel, and has a row for any position.
inline TensorView no_angles(TensorView like) {
  like.rank = 2;
  like.dtype = DType::kFloat32;
  like.data = nullptr;
  like.shape = {Index{1} << 30, 0};
  like.strides = {0, 1};
  return like;
}

/// Rows `range` along the first axis.
inline TensorView rows_of(const TensorView& view, Range range) {
  return view.narrow(0, range.begin, range.size());
}

/// The most index scores that a prefill holds at once.
inline constexpr Index kChunkScores = Index{1} << 22;

/// With tokens enough for each thread to take its own, their index scores are never stored.
inline bool selects_at_once(const Pipeline& pipeline, Index tokens) {
  return pipeline.is_on_cpu() && tokens >= Index{4} * pipeline.threads();
}

/// Of rows [T, width]. A plain weight may have another dtype than they do.
inline void project_rows(Pipeline& pipeline, const TensorView& rows, const Projection& projection,
                         const TensorView& out) {
  const Pipeline::Scope scope(pipeline);
  TensorView x = as_one_head(rows);
  const DType dtype = projection.weight.dtype;
  if (!is_quantised(dtype) && dtype != x.dtype) {
    const TensorView converted = pipeline.take(dtype, {x.shape[0], 1, x.shape[2]});
    pipeline.call(&KernelTable::index_rows, {.source = x, .out = converted});
    x = converted;
  }
  pipeline.call(project, {x, projection, std::nullopt, as_one_head(out)});
}

/// Whether `mla_preprocess` does all that comes before the indexer.
inline bool is_fused(const LayerWeights& weights) {
  return !weights.gated_queries && !weights.rope_norm && !weights.shares_latents;
}

/// Tokens to an index key.
inline Index pooling_rate(const LayerWeights& weights) {
  return weights.indexer && weights.indexer->pooling
             ? weights.indexer->pooling->position_bias.shape[0]
             : 1;
}

/// Gates for each head: 0, 1 or V.
inline Index gate_width(const Layer& layer) {
  const LayerWeights& weights = layer.weights;
  if (weights.gated_queries) return shape_of(layer).value_dim;
  return weights.gate ? weights.gate->weight.shape[0] / weights.attention.heads : 0;
}

/// All of the call that pools a layer's index keys, but its values and gates.
CompressArgs pooling_of(const Layer& layer, const Step& step);

/// `mla_preprocess` as separate steps, for the layers that it does not fit. Returns q_inner.
std::optional<TensorView> preprocess_unfused(Pipeline& pipeline, const PrepareArgs& args);

void prepare(Pipeline& pipeline, const PrepareArgs& args);
void attend(Pipeline& pipeline, const AttendArgs& args);

}  // namespace latenta::stages
