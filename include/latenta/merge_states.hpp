#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct MergeStatesArgs {
  std::span<const TensorView> outs{};  ///< One or more [T, H, D], each of any value dtype
  std::span<const TensorView> lses{};  ///< As many [T, H], float32
  TensorView out{};                    ///< Result [T, H, D]; may be one of `outs`
  TensorView lse{};                    ///< Result [T, H], float32; may be one of `lses`
  std::optional<TensorView> sink{};    ///< [H], float32; as in AttentionArgs
};

/// Joins attention over disjoint sets of keys:
///
///   lse = ln sum_i exp(lses[i]),  out = sum_i exp(lses[i] - lse) * outs[i]
///
/// An LSE of -inf or +inf marks an empty state, whose output is not read. If all are empty the
/// result is (0, -inf).
void merge_states(const MergeStatesArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const MergeStatesArgs& args, const Context& context = {});

}  // namespace latenta
