// Three operators as one call on a GPU, which then share launches.
#pragma once

#include "latenta/attention.hpp"
#include "latenta/mla_preprocess.hpp"
#include "latenta/project.hpp"

namespace latenta {

/// It takes fewer tokens and sequences than this. With more, a launch costs little beside its work.
inline constexpr std::int64_t kDecodeStepLimit = 64;

struct DecodeStepArgs {
  MlaPreprocessArgs preprocess;  ///< Of at least one token, to a cache that is not made of parts
  MlaDecodeArgs attention;       ///< Without further segments
  ProjectArgs values;            ///< Of each head of attention's result
};

void decode_step(const DecodeStepArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const DecodeStepArgs& args, const Context& context);

/// Kernels rotate exactly when they are given a table.
MlaPreprocessArgs without_unused_table(MlaPreprocessArgs args);

}  // namespace latenta
