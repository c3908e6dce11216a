// Weights in Ascend's NZ layout, which the CPU kernels read in place. The view of such a weight has
// one axis more than usual: its last axis is cut into [strips, values of a strip].
#pragma once

#include "core/index.hpp"
#include "latenta/mla_preprocess.hpp"

namespace latenta::cpu {

/// Value i of a row is stored `i / run * gap + i % run` values after the row's first.
struct WeightStrips {
  Index run = 0;  ///< 0 for a weight with plain rows
  Index gap = 0;
};

/// `rank` is that of a weight with plain rows.
inline WeightStrips strips_of(const TensorView& weight, int rank) {
  if (weight.rank != rank + 1) return {};
  return {weight.shape.at(rank), weight.strides.at(rank - 1)};
}

/// The weight with its usual axes. If it has strips, this view locates only the first of each row.
inline TensorView without_strips(TensorView weight, int rank) {
  if (weight.rank != rank + 1) return weight;
  weight.shape.at(rank - 1) *= weight.shape.at(rank);
  weight.strides.at(rank - 1) = 1;
  weight.rank = rank;
  return weight;
}

/// Only the three projections of the tokens may have strips.
inline MlaPreprocessArgs without_strips(MlaPreprocessArgs args) {
  MlaWeights& weights = args.weights;
  for (Projection* part :
       {weights.q_down ? &*weights.q_down : nullptr, &weights.q_up, &weights.kv_down}) {
    if (part != nullptr) part->weight = without_strips(part->weight, 2);
  }
  return args;
}

}  // namespace latenta::cpu
