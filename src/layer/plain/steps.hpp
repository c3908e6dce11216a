// The steps that an MLP and a plain decoder layer share.
#pragma once

#include "layer/plain/plain.hpp"
#include "ops/pipeline.hpp"

namespace latenta::plain {

/// Tokens that pass through an MLP together; it bounds the scratch memory.
inline constexpr Index kMlpTokens = 512;

inline void project_rows(Pipeline& pipeline, const TensorView& x, const Projection& projection,
                         const TensorView& out) {
  pipeline.call(project, {.x = as_one_head(x), .projection = projection, .out = as_one_head(out)});
}

/// `x` and `out` have at most kMlpTokens rows.
void mlp_steps(Pipeline& pipeline, const TensorView& x, const MlpWeights& mlp,
               const TensorView& out);

}  // namespace latenta::plain
