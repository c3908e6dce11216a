// How a matrix product is cut into tasks. Integer arithmetic only, the same for every instruction
// set. No cut changes a bit: a sum is always made slice by slice along k, and those added in order.
#pragma once

#include <cstdint>

#include "core/index.hpp"

namespace latenta::cpu {

/// A task's sums fill at most 272 KB of L2. Each weight that it loads then serves 256 tokens, and
/// each activation 256 columns.
inline constexpr Index kTaskTokens = 256;
inline constexpr Index kTaskColumns = 256;

/// With so many tasks for each, no thread gets more than 9/8 of the mean. A product is cut into
/// slices only if it has fewer.
inline constexpr Index kEnoughTasks = 8;

/// Between the rows of a task's sums: room for a last whole vector, and an odd number of lines.
constexpr Index sums_pitch(Index columns) { return round_up(columns, 32) + 16; }

inline constexpr Index kTaskSums = kTaskTokens * sums_pitch(kTaskColumns);

/// With few tokens the sums are small, and whole rows of weights stream better than parts of them.
inline constexpr Index kFewTokens = 64;
inline constexpr Index kWideTaskColumns = 512;

/// Up to so many tokens, packed weights are a stream from memory, and a task is one panel.
/// With the fewest, a slice has so many values.
inline constexpr Index kStreamedTokens = 16;
inline constexpr Index kStreamedSlice = 1024;

/// Floats that a thread's tasks may leave for another to add up.
inline constexpr Index kPartialSums = 8192;

struct GemmExtent {
  Index tokens;
  Index heads;
  Index columns;
  Index depth;
  Index unit;        ///< A task has whole runs of so many columns
  Index widest = 0;  ///< And no more than this many, unless the unit is wider
  Index slice = 0;   ///< If set, threads may share a sum, in slices of this depth
};

enum class Weights : std::uint8_t { kPacked, kInPlace, kLaidOutAsUsed };

/// With the unit and the width that suit such weights.
GemmExtent extent_of(GemmExtent product, Weights weights);

struct GemmTask {
  Index head = 0;
  Range tokens;
  Range columns;
  Range depth;
};

class GemmPlan {
 public:
  GemmPlan() = default;

  /// `room` is the floats that the tasks may leave to be added up.
  GemmPlan(const GemmExtent& extent, int threads, Index room);

  [[nodiscard]] Index tasks() const { return extent_.heads * across_ * down_ * slices_; }

  /// In the order in which the weights lie. The slices of one sum are consecutive tasks.
  [[nodiscard]] GemmTask task(Index i) const;

  [[nodiscard]] Index slices() const { return slices_; }

  /// The floats that each task leaves, if there are several slices.
  [[nodiscard]] Index partial_sums() const {
    return slices_ > 1 ? height_ * sums_pitch(width_) : 0;
  }

 private:
  GemmExtent extent_{};
  Index height_ = 0;
  Index width_ = 0;
  Index down_ = 0;
  Index across_ = 0;
  Index slices_ = 1;
};

}  // namespace latenta::cpu
