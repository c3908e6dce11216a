// The stages of a layer, as steps of a pipeline.
#pragma once

#include <algorithm>

#include "latenta/compress.hpp"
#include "latenta/layer.hpp"
#include "layer/common/rows.hpp"

namespace latenta::stages {

/// A sparse prefill takes this many tokens into the latent space at once.
inline constexpr Index kSparseChunk = 256;

inline bool has_sparse_route(const Step& step) {
  return std::ranges::any_of(step.plan, [](const Route& x) { return x.path == Path::kSparse; });
}

/// Returns a table that rotates no channel, and has a row for any position.
inline TensorView no_angles(TensorView like) {
  like.rank = 2;
  like.dtype = DType::kFloat32;
  like.data = nullptr;
  like.shape = {Index{1} << 30, 0};
  like.strides = {0, 1};
  return like;
}

/// Whether `mla_preprocess` does all that comes before the indexer.
inline bool is_fused(const LayerWeights& weights) {
  return !weights.gated_queries && !weights.rope_norm && !weights.shares_latents;
}

/// Returns how many tokens one index key stands for.
inline Index pooling_rate(const LayerWeights& weights) {
  return weights.indexer && weights.indexer->pooling
             ? weights.indexer->pooling->position_bias.shape[0]
             : 1;
}

/// Returns how many gates each head has: 0, 1 or V.
inline Index gate_width(const Layer& layer) {
  const LayerWeights& weights = layer.weights;
  if (weights.gated_queries) return shape_of(layer).value_dim;
  return weights.gate ? weights.gate->weight.shape[0] / weights.attention.heads : 0;
}

/// Returns the call that pools a layer's index keys, without its values and gates.
CompressArgs pooling_of(const Layer& layer, const Step& step);

/// The parts of `rotate_and_cache`. `prepare` calls each as soon as it has projected its input.
/// Keys are rounded to `dtype`, that of the activations, before they are cached.
class RotateAndCache {
 public:
  RotateAndCache(Pipeline& pipeline, const Layer& layer, const Step& step, const Queries& out);

  void queries(const TensorView& q, const TensorView& q_rope) const;
  /// This is the end of `queries`, and works in place.
  void scale_queries() const;
  void keys(TensorView latent, const TensorView& rope, DType dtype) const;
  void index_queries(const TensorView& q) const;
  /// The kernel that rotates also applies `norm`, which saves a pass.
  void index_keys(const TensorView& k, const std::optional<LayerNorm>& norm,
                  const std::optional<TensorView>& gates, DType dtype) const;

 private:
  void rotate(const TensorView& source, const TensorView& out) const;
  void rotate_for(const IndexerWeights& indexer, const TensorView& source,
                  const std::optional<LayerNorm>& norm, const TensorView& out) const;

  Pipeline& pipeline_;
  const Layer& layer_;
  const Step& step_;
  const Queries& out_;
  Index tokens_;
  Index rope_dim_;
};

void prepare(Pipeline& pipeline, const PrepareArgs& args);
void rotate_and_cache(Pipeline& pipeline, const RotateAndCacheArgs& args);

/// Returns the call with which `prepare` begins, if `is_fused`.
MlaPreprocessArgs preprocessing_of(Pipeline& pipeline, const PrepareArgs& args);

/// If `first` is given, it has yet to run, and shares its launches with the one absorbed route.
void attend(Pipeline& pipeline, const AttendArgs& args, const MlaPreprocessArgs* first = nullptr);

}  // namespace latenta::stages
