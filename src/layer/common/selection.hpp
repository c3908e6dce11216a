// How the indexers of both layers choose each token's best keys.
#pragma once

#include <algorithm>

#include "latenta/index_scores.hpp"
#include "latenta/topk_indices.hpp"
#include "ops/pipeline.hpp"

namespace latenta::stages {

/// Returns how many tokens are scored together, so that a prefill stores at most 2^22 scores.
inline Index tokens_scored_together(Index keys) {
  return std::max<Index>((Index{1} << 22) / std::max<Index>(keys, 1), 1);
}

/// If each thread can take whole tokens, their scores need not be stored at all.
inline bool selects_at_once(const Pipeline& pipeline, Index tokens) {
  return pipeline.is_on_cpu() && tokens >= Index{4} * pipeline.threads();
}

/// Writes to `best` [T, k] the places of each token's best keys among its `visible` ones, of which
/// there are at most `keys`. Unless `at_once`, `adjust(scores)` runs before the choice.
template <typename Adjust>
void select_best(Pipeline& pipeline, IndexScoresArgs scoring, const TensorView& visible, Index keys,
                 const TensorView& best, bool at_once, const Adjust& adjust) {
  const Pipeline::Scope scope(pipeline);
  scoring.causal = false;
  scoring.visible = visible;
  scoring.out = pipeline.take(DType::kFloat32, {at_once ? 1 : best.shape[0], keys});
  scoring.out.shape[0] = best.shape[0];
  if (at_once) return pipeline.call(select_keys, {scoring, visible, best});
  pipeline.call(index_scores, scoring);
  adjust(scoring.out);
  pipeline.call(topk_indices, {scoring.out, visible, best});
}

}  // namespace latenta::stages
