// The stages of a layer, as steps of a pipeline.
#pragma once

#include <algorithm>

#include "latenta/layer.hpp"
#include "ops/pipeline.hpp"

namespace latenta::stages {

/// Tokens of a sparse prefill that are in the latent space at once.
inline constexpr Index kSparseChunk = 256;

inline bool has_sparse_route(const Step& step) {
  return std::ranges::any_of(step.plan, [](const Route& x) { return x.path == Path::kSparse; });
}

/// The same memory as [T, 1, width], which is how `project` takes it.
inline TensorView as_one_head(const TensorView& rows) { return rows.split(1, 1); }

/// Rows `range` along the first axis.
inline TensorView rows_of(const TensorView& view, Range range) {
  return view.narrow(0, range.begin, range.size());
}

void prepare(Pipeline& pipeline, const PrepareArgs& args);
void attend(Pipeline& pipeline, const AttendArgs& args);

}  // namespace latenta::stages
