// Views and projections of token rows, which the stages of both layers use.
#pragma once

#include "core/matmul.hpp"
#include "latenta/project.hpp"
#include "ops/pipeline.hpp"

namespace latenta::stages {

/// Returns `heads` [T, H, D] as [T, H * D]. Its rows must be dense.
inline TensorView flattened(TensorView heads) {
  heads.rank = 2;
  heads.shape = {heads.shape[0], heads.shape[1] * heads.shape[2]};
  heads.strides = {heads.strides[0], 1};
  return heads;
}

/// Returns `range` of the first axis.
inline TensorView rows_of(const TensorView& view, Range range) {
  return view.narrow(0, range.begin, range.size());
}

/// Copies [T, heads, W] values, and converts them to the dtype of `out`.
inline void copy_rows(Pipeline& pipeline, const TensorView& source, const TensorView& out) {
  pipeline.call(&KernelTable::index_rows, {.source = source, .out = out});
}

/// Projects rows [T, width]. Rows of 16 bits are first converted to the dtype of a plain weight.
inline void project_rows(Pipeline& pipeline, const TensorView& rows, const Projection& projection,
                         const TensorView& out) {
  const Pipeline::Scope scope(pipeline);
  TensorView x = as_one_head(rows);
  const DType dtype = projection.weight.dtype;
  if (!is_quantised(dtype) && dtype != x.dtype && x.dtype != DType::kFloat32) {
    const TensorView converted = pipeline.take(dtype, {x.shape[0], 1, x.shape[2]});
    copy_rows(pipeline, x, converted);
    x = converted;
  }
  pipeline.call(project, {x, projection, std::nullopt, as_one_head(out)});
}

}  // namespace latenta::stages
