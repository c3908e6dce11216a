#pragma once

#include <cstddef>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct TopkIndicesArgs {
  TensorView scores{};   ///< [T, N], any value dtype; N is below 2^31
  TensorView lengths{};  ///< [T]; a row's later scores are never read
  TensorView out{};      ///< Result [T, k], int32
};

/// The places of each row's k highest scores, in rising order, then -1. Ties go to the lower place,
/// and -0 ties with 0. Every NaN ranks above infinity, so that a fault is not hidden. Throws Error
/// for a length outside [0, N].
void topk_indices(const TopkIndicesArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const TopkIndicesArgs& args, const Context& context = {});

}  // namespace latenta
