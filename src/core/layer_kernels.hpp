// The small kernels that only the layer calls. It checks their arguments, or makes them itself.
#pragma once

#include <algorithm>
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
  Index rate = 1;        ///< Tokens to an index key. `scored` counts those keys
  TensorView keys{};     ///< [T]: `visible` in index keys
};

/// The places of all tokens of some groups, and of the unfinished one; then -1.
struct ExpandGroupsArgs {
  TensorView groups{};   ///< [T, k]: those that there are, then -1
  TensorView visible{};  ///< [T], in tokens
  Index rate = 1;
  TensorView out{};  ///< Result [T, (k + 1) * rate - 1], int32
};

/// Entry i of a row of `expand_groups`.
template <typename GroupAt>
constexpr Index expanded_place(Index i, Index visible, Index rate, Index k,
                               const GroupAt& group_at) {
  const Index whole = std::min(visible / rate, k);
  if (i < whole * rate) return group_at(i / rate) * rate + i % rate;
  const Index place = visible / rate * rate + i - whole * rate;
  return place < visible ? place : -1;
}

/// Multiplies heads in place, by all that is given.
struct ScaleHeadsArgs {
  TensorView heads{};                       ///< [T, H, W]
  std::optional<TensorView> gates{};        ///< [T, H, 1 or W], through a sigmoid
  std::optional<TensorView> query_scale{};  ///< [T], float32
  std::optional<HeadScaling> head_scaling{};
  float factor = 1;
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
  TensorView out{};                   ///< Of any value dtype; it shares no memory with `source`
  std::optional<TensorView> slots{};  ///< With them, a GPU reports a cached token outside the table
};

}  // namespace latenta
