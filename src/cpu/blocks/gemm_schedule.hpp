// How matrix products are cut into tasks for threads, and each task into steps along k.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/blocks/dots.hpp"
#include "cpu/blocks/gemm.hpp"
#include "cpu/blocks/microkernel.hpp"
#include "cpu/blocks/scaled.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// A task's sums fill at most 256 KB of L2 and its slice of `a` 144 KB. Each weight that it loads
/// then serves 256 tokens, and each activation 256 columns.
constexpr Index kTaskTokens = 256;
constexpr Index kTaskColumns = 256;

/// With few tokens the sums are small, and whole rows of `b` stream better than parts of them.
constexpr Index kFewTokens = 64;
constexpr Index kWideTaskColumns = 512;

inline Index widest_task(Index tokens, Index unit) {
  const Index columns = tokens <= kFewTokens ? kWideTaskColumns : kTaskColumns;
  return std::max(unit, columns / unit * unit);
}

inline Format format_of(const Gemm& gemm) {
  if (gemm.integers) return Format::kIntegers;
  return gemm.b_scales ? Format::kFloat : format_for(gemm.a.dtype);
}

/// With few enough tokens, weights that are dense along k are read in place, against this many
/// words of activations at a time: whole rows of weights stream better than parts of them.
constexpr Index kInPlaceTokens = 2 * kMaxDotVectors;
constexpr Index kInPlaceWords = 16384;

/// Scaled weights meet a few tokens at a time, whose words must stay in L1.
constexpr Index kScaledInPlaceTokens = 4 * kMaxScaledVectors;
constexpr Index kScaledInPlaceWords = kInPlaceWords / 4;

/// Whole register tiles, whose sums fit where a panel of weights would lie.
constexpr Index kInPlaceColumns = 48;
static_assert(kInPlaceColumns * kMaxDotVectors <= kDepth * kPanel);

inline bool in_place(const Gemm& gemm) {
  const Index most = gemm.b_scales ? kScaledInPlaceTokens : kInPlaceTokens;
  return gemm.dense_along_k() && gemm.a.shape[0] <= (on_matrix_unit(format_of(gemm)) ? 4 : most);
}

inline Index in_place_work(Index tokens) {
  return tokens / kMaxDotVectors * dot_work(kMaxDotVectors) + dot_work(tokens % kMaxDotVectors);
}

inline Index words_in_step(const Gemm& gemm) {
  const Index tokens = gemm.a.shape[0];
  if (!in_place(gemm)) return kDepth;
  if (gemm.b_scales && tokens > 1)
    return kScaledInPlaceWords / std::min(tokens, kMaxScaledVectors) / kDepth * kDepth;
  return kInPlaceWords / in_place_work(tokens) / kLanes * kLanes;
}

/// One pass over a stretch of k, for a task's tokens and columns.
struct GemmStep {
  const Gemm* gemm = nullptr;  ///< Null when the tasks have run out
  Index head = 0;
  Range tokens;
  Range columns;
  Range depth;
};

class GemmSchedule {
 public:
  GemmSchedule(std::span<const Gemm> gemms, int threads) : gemms_(gemms), threads_(threads) {}

  /// The first step of task `i`.
  [[nodiscard]] GemmStep task(Index i) const {
    for (const Gemm& gemm : gemms_) {
      const Index tokens = gemm.a.shape[0];
      const Index columns = gemm.b.shape[2];
      if (tokens == 0 || columns == 0 || gemm.b.shape[0] == 0) continue;
      const Index height = ceil_div(tokens, ceil_div(tokens, kTaskTokens));
      const Index down = ceil_div(tokens, height);
      const Index width = task_width(gemm, down);
      const Index across = ceil_div(columns, width);
      if (const Index count = gemm.b.shape[0] * across * down; i >= count) {
        i -= count;
        continue;
      }
      const Index token = i % down * height;
      const Index column = i / down % across * width;
      return at_depth({.gemm = &gemm,
                       .head = i / down / across,
                       .tokens = {token, std::min(token + height, tokens)},
                       .columns = {column, std::min(column + width, columns)},
                       .depth = {}},
                      0);
    }
    return {};
  }

  static GemmStep at_depth(GemmStep step, Index first) {
    const Index values = words_in_step(*step.gemm) * values_per_word(format_of(*step.gemm));
    step.depth = {first, std::min(first + values, step.gemm->a.shape[2])};
    return step;
  }

 private:
  /// As wide as the scratch memory allows, but narrow enough for several tasks a thread.
  [[nodiscard]] Index task_width(const Gemm& gemm, Index down) const {
    const Index tokens = gemm.a.shape[0];
    const Index unit = gemm.column_unit > 1 ? gemm.column_unit : 64;
    if (in_place(gemm)) {
      // Tasks are even: none is a sliver.
      const Index columns = gemm.b.shape[2];
      return round_up(ceil_div(columns, std::max<Index>(1, columns / (2 * kInPlaceColumns))),
                      gemm.column_unit);
    }
    const Index across = ceil_div(Index{4} * threads_, gemm.b.shape[0] * down);
    return std::min(round_up(ceil_div(gemm.b.shape[2], across), unit), widest_task(tokens, unit));
  }

  std::span<const Gemm> gemms_;
  int threads_;
};

}  // namespace latenta::cpu::LATENTA_ISA
