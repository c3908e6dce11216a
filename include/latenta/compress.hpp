#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/mrope.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// With m = `rate`, group g is tokens g m to g m + m - 1 of a sequence. n is 2 with `overlap`, else
/// 1, and D is the width of an entry.
struct CompressArgs {
  TensorView values{};                ///< [T, n D], any value dtype
  std::optional<TensorView> gates{};  ///< Likewise; needed unless n m is 1
  std::int64_t rate = 0;
  /// An entry pools the first D channels of the group before and the last D of its own group.
  bool overlap = false;
  std::optional<TensorView> position_bias{};  ///< [m, n D], added to the gates
  std::optional<HeadNorm> norm{};
  TensorView cos_sin{};  ///< [P, R]: rotates an entry's last R channels, in adjacent pairs
  /// [T]: the row of `cos_sin` for the entry that a token closes; by default g m. Those of other
  /// tokens may hold anything.
  std::optional<TensorView> positions{};
  TensorView seq_lens{};      ///< [B], in tokens, the new ones included
  TensorView cu_seqlens_q{};  ///< [B + 1]
  /// [pages, page_size, 2 n D]; needed with `gates`. It has the dtype of `values`, or else
  /// float32 values and gates are rounded to its dtype. It keeps those of a sequence's last tokens:
  /// token p in page state_table[b, p / page_size % columns]. That ring needs n m - 1 rows, and
  /// each further row lets one more token be taken back.
  std::optional<TensorView> state{};
  std::optional<TensorView> state_table{};  ///< [B, columns]
  LatentCache cache{};                      ///< Result, with C = D and no rope part
  TensorView block_table{};                 ///< [B, pages per sequence], which counts entries
  /// Result [T, D], in the cache's dtype or float32: the entry that a token closes, before it is
  /// turned; zeros for other tokens.
  std::optional<TensorView> unturned{};
};

/// DeepSeek-V4's compressor. Caches an entry for each group that the new tokens complete:
///
///   entry[g] = rotate(norm(sum_i softmax_i(gates[i] + bias[i % m]) * values[i]))
///
/// Each channel has a softmax of its own. Throws Error for a missing page or row of `cos_sin`.
void compress(const CompressArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const CompressArgs& args, const Context& context = {});

}  // namespace latenta
