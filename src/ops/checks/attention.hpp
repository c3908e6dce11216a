// The one check of attention's arguments, under all of its names.
#pragma once

#include <string_view>

#include "latenta/attention.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// What the caller calls the function and its arguments.
struct AttentionNames {
  std::string_view op = "attention";
  /// A wrapper takes the first segment as arguments of its own, and counts `segments` after it.
  bool is_wrapper = false;
  std::string_view q = "q";
  std::string_view k = "k";
  std::string_view v = "v";
  std::string_view k_rope = "k_rope";
  CacheNames cache = LATENTA_CACHE_NAMES("cache");
  CacheNames value_cache = LATENTA_CACHE_NAMES("value_cache");
};

/// Checks all that the size of the workspace depends on. It reads no tensor's contents.
[[nodiscard]] Check check_attention(const AttentionNames& names, const AttentionArgs& args);

/// Checks that no result shares memory, and the index values if the host can read them.
void check_attention_memory(const Check& check, const AttentionNames& names,
                            const AttentionArgs& args, const Context& context);

}  // namespace latenta
