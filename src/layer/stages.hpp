// The stages of a layer, as steps of a pipeline.
#pragma once

#include <algorithm>

#include "core/matmul.hpp"
#include "latenta/layer.hpp"
#include "ops/pipeline.hpp"

namespace latenta::stages {

/// Tokens of a sparse prefill that are in the latent space at once.
inline constexpr Index kSparseChunk = 256;

inline bool has_sparse_route(const Step& step) {
  return std::ranges::any_of(step.plan, [](const Route& x) { return x.path == Path::kSparse; });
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

void prepare(Pipeline& pipeline, const PrepareArgs& args);
void attend(Pipeline& pipeline, const AttendArgs& args);

}  // namespace latenta::stages
