// This cuts a matrix product into tasks. It uses only integers, and is the same for every
// instruction set. No cut changes a bit, because a sum is always made in slices along k, which are
// added in order.
#pragma once

#include <cstdint>

#include "core/index.hpp"

namespace latenta::cpu {

/// A task's sums fill at most 272 KB of L2. Each weight that it loads then serves 256 tokens, and
/// each activation 256 columns.
inline constexpr Index kTaskTokens = 256;
inline constexpr Index kTaskColumns = 256;

/// If each thread has this many tasks, none gets more than 9/8 of the mean. A product is cut into
/// slices only if it has fewer.
inline constexpr Index kEnoughTasks = 8;

/// Returns the pitch of a task's sums. It leaves space for a last whole vector, and is an odd
/// number of cache lines.
constexpr Index sums_pitch(Index columns) { return round_up(columns, 32) + 16; }

inline constexpr Index kTaskSums = kTaskTokens * sums_pitch(kTaskColumns);

/// With few tokens the sums are small, and whole rows of weights stream better than parts of them.
inline constexpr Index kFewTokens = 64;
inline constexpr Index kWideTaskColumns = 512;

/// With up to kStreamedTokens tokens, packed weights are streamed from memory, and a task is one
/// panel. With the fewest tokens, a slice has kStreamedSlice values.
inline constexpr Index kStreamedTokens = 16;
inline constexpr Index kStreamedSlice = 1024;

/// A thread's tasks may leave this many floats for another thread to add up.
inline constexpr Index kPartialSums = 8192;

struct GemmExtent {
  Index tokens;
  Index heads;
  Index columns;
  Index depth;
  Index unit;        ///< A task has whole runs of this many columns.
  Index widest = 0;  ///< It has at most this many, unless the unit is wider.
  Index slice = 0;   ///< If set, threads may share a sum, in slices of this depth
};

enum class Weights : std::uint8_t { kPacked, kInPlace, kLaidOutAsUsed };

/// Returns the product with the unit and the width that suit such weights.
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

  /// The tasks may leave `capacity` floats to be added up.
  GemmPlan(const GemmExtent& extent, int threads, Index capacity);

  [[nodiscard]] Index tasks() const { return extent_.heads * across_ * down_ * slices_; }

  /// Tasks come in the order in which the weights are stored. The slices of one sum are
  /// consecutive.
  [[nodiscard]] GemmTask task(Index i) const;

  [[nodiscard]] Index slices() const { return slices_; }

  /// Returns the floats that each task leaves, if there are several slices.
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
