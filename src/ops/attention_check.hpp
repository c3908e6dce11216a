// The rules of the options that attention operators share.
#pragma once

#include "core/attention_options.hpp"
#include "ops/check.hpp"

namespace latenta {

/// For results `out` [T, H, ...] and `lse` of queries with these axes. `stored` is the keys' dtype.
inline void check_options(const Check& check, const AttentionOptions& options, Dim tokens,
                          Dim heads, DType stored) {
  check.indices({"visible", options.visible}, {tokens});
  check.exactly(DType::kFloat32, {"sink", options.sink}, {heads});
  check.finite("scale", options.scale);
  check.that(options.window.value_or(1) >= 1, "window must be at least 1, got ",
             options.window.value_or(1));
  check.that(!options.integer_products || stored == DType::kInt8,
             "integer_products needs an int8 cache, got ",
             stored == DType::kUInt8 ? "one of parts" : name_of(stored));
  check.exactly(DType::kFloat32, {"max_logits", options.max_logits}, {tokens, heads});
}

/// No result shares memory with itself, another result, an option or one of `inputs`.
inline void check_state(const Check& check, const AttentionOptions& options, const TensorView& out,
                        const TensorView& lse, std::initializer_list<Named> inputs) {
  const std::initializer_list<Named> results{
      {"out", out}, {"lse", lse}, {"max_logits", options.max_logits}};
  check.results(results, inputs);
  for (const Named& result : results) {
    check.disjoint(result, {"visible", options.visible});
    check.disjoint(result, {"sink", options.sink});
  }
}

}  // namespace latenta
