// The rules of the options that attention operators share.
#pragma once

#include "core/attention_options.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// For results `out` [T, H, ...] and `lse` of queries with these axes. `stored` is the keys' dtype.
inline void check_options(const Check& check, const AttentionOptions& options, Dim tokens,
                          Dim heads, DType stored) {
  check.indices({"visible", options.visible}, {tokens});
  check.indices({"first_visible", options.first_visible}, {tokens});
  check.exactly(DType::kFloat32, {"q_scale", options.q_scale}, {tokens, heads});
  check.that(!options.q_scale || stored == DType::kInt8, "q_scale needs an int8 cache, got ",
             stored == DType::kUInt8 ? "one of parts" : name_of(stored));
  check.exactly(DType::kFloat32, {"sink", options.sink}, {heads});
  check.finite("scale", options.scale);
  check.that(options.window.value_or(1) >= 1, "window must be at least 1, got ",
             options.window.value_or(1));
  check.that(!options.integer_products || stored == DType::kInt8,
             "integer_products needs an int8 cache, got ",
             stored == DType::kUInt8 ? "one of parts" : name_of(stored));
  check.exactly(DType::kFloat32, {"max_logits", options.max_logits}, {tokens, heads});
}

inline void check_hide(const Check& check, const std::optional<TensorView>& hide, Index sequences) {
  if (!hide) return;
  const bool is_integer = hide->dtype == DType::kInt8 || hide->dtype == DType::kUInt8;
  check.codes(is_integer ? hide->dtype : DType::kBool, {"hide", hide},
              {{"B or 1"}, {"Lq"}, {"Lk"}});
  check.that(hide->shape[0] == 1 || hide->shape[0] == sequences,
             "hide must have one mask, or one for each of the ", sequences, " sequences, got ",
             hide->shape[0]);
}

/// That the mask covers sequence b.
inline void check_hide_covers(const Check& check, const std::optional<TensorView>& hide, Index b,
                              Index queries, Index keys) {
  if (!hide || queries == 0) return;
  check.that(queries <= hide->shape[1] && keys <= hide->shape[2], "hide must cover the ", queries,
             " queries and ", keys, " keys of sequence ", b, ", got ", hide->shape[1], " and ",
             hide->shape[2]);
}

/// That groups of `heads` can share the keys' heads, which lie along `axis`.
inline void check_key_heads(const Check& check, Index heads, Named keys, Named rope, int axis) {
  const Index kv_heads = keys.view->shape[axis];
  check.that(kv_heads > 0 ? heads % kv_heads == 0 : heads == 0, keys.name,
             " must have a number of heads that divides q's ", heads, ", got ", kv_heads);
  if (rope.view == nullptr) return;
  const Index own = rope.view->shape[axis];
  check.that(own == kv_heads || own == 1, rope.name, " must have one head or ", keys.name, "'s ",
             kv_heads, ", got ", own);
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
    check.disjoint(result, {"first_visible", options.first_visible});
    check.disjoint(result, {"hide", options.hide});
    check.disjoint(result, {"q_scale", options.q_scale});
  }
}

}  // namespace latenta
