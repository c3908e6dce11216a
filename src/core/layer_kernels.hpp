// The small kernels that only the layer calls. It checks their arguments, or makes them itself.
#pragma once

#include <limits>
#include <optional>

#include "core/index.hpp"
#include "latenta/index_scores.hpp"
#include "latenta/layer.hpp"

namespace latenta {

/// out[i] = first + step * i; with a source, first + step * (source[i] - source[0]). Results are
/// clamped to [0, most].
struct CountArgs {
  std::optional<TensorView> source{};
  Index first = 0;
  Index step = 1;
  TensorView out{};  ///< [n], int64
  Index most = std::numeric_limits<Index>::max();
};

/// How many keys each token of some sparse sequences sees. All results are int64.
struct VisibleKeysArgs {
  TensorView seq_lens{};  ///< [B]
  TensorView offsets{};   ///< [B + 1]
  bool causal = true;
  Index top_k = 0;
  TensorView visible{};  ///< [T]
  TensorView counts{};   ///< [T]: the same, but at most top_k
  TensorView scored{};   ///< [B]: seq_lens, but 0 where all keys are taken and none needs a score
};

/// `index_scores` and `topk_indices` in one, on the CPU: a thread holds one token's scores at a
/// time.
struct SelectKeysArgs {
  IndexScoresArgs scores{};  ///< Its `out` gives only a shape
  TensorView visible{};      ///< [T]
  TensorView places{};       ///< Result [T, k], int32
};

void select_keys(const SelectKeysArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const SelectKeysArgs& args, const Context& context);

/// out = rotate(norm(source)), row by row; without both, a change of dtype.
struct IndexRowsArgs {
  TensorView source{};  ///< [T, heads, W]
  std::optional<LayerNorm> norm{};
  Pairing pairing = Pairing::kNone;
  /// [P, R] and [T]. A position outside the table is that of an uncached token, which stays as is.
  std::optional<TensorView> cos_sin{};
  std::optional<TensorView> positions{};
  TensorView out{};  ///< Of any value dtype; it shares no memory with `source`
};

}  // namespace latenta
