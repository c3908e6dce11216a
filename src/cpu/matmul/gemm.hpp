// Batched matrix products. They read weights where those are stored, in either orientation, and
// hand each finished row to the caller while it is still in cache.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "core/arena.hpp"
#include "core/matmul.hpp"
#include "cpu/load/prefetch.hpp"
#include "cpu/matmul/weight_strips.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Finished sums for some columns of one token and head. They may be changed in place, and a
/// whole vector may be read from any of them.
struct GemmRow {
  Index token;
  Index head;
  Range columns;
  float* sums;
  int thread;
};

class GemmSink {
 public:
  /// Many threads call this, but never twice for one element.
  virtual void take(const GemmRow& row) const = 0;

  /// A sink may list the memory that `take` is about to write for these rows, to have it
  /// prefetched.
  virtual void expect(Range /*tokens*/, Index /*head*/, Range /*columns*/,
                      PrefetchList& /*list*/) const {}

 protected:
  ~GemmSink() = default;
};

/// Rounds rows into a tensor [T, H, N].
class StoreSink final : public GemmSink {
 public:
  explicit StoreSink(const TensorView& out) : out_(out) {}
  void take(const GemmRow& row) const override;
  void expect(Range tokens, Index head, Range columns, PrefetchList& list) const override;

 private:
  TensorView out_;
};

/// A row's bits depend on the number of tokens, which picks the micro-kernel, but not on its place
/// among them or on the thread count.
struct Gemm : Matmul {
  const GemmSink* sink;
  Index column_unit = 1;  ///< The sink gets whole runs of this many columns
  /// The sink rounds to bfloat16, so `a` times a scale may be rounded likewise.
  bool may_round = false;
  WeightStrips strips{};  ///< Along the dense axis of `b`
};

/// Bounds for all the products that share some scratch memory.
struct GemmShape {
  Index tokens;
  Index weights;  ///< Of all that run together
  Index column_unit = 1;
  bool packed = false;  ///< Some of them may be packed.
  bool strips = false;  ///< Some of them may be stored in strips.
};

/// A thread's tiles.
struct GemmTiles {
  GemmTiles(Arena& arena, const GemmShape& shape);

  float* a;
  float* b;
  float* sums;  ///< [token][sums_pitch(columns)]
  float* row_factors;
  const std::byte** rows;
  const std::byte** scales;
  std::byte* joined;  ///< One panel of a weight with strips, as plain rows
};

/// Scratch memory for as many of `threads` as the work can keep busy.
class GemmScratch {
 public:
  static constexpr Index kMostGemms = 2;

  GemmScratch(Arena& arena, int threads, const GemmShape& shape);

  /// Runs at most kMostGemms independent products.
  void run(std::span<const Gemm> gemms) const;

 private:
  int threads_;
  int workers_;
  Index capacity_;
  Repeated<GemmTiles, GemmShape> tiles_;
  TaskShares::Cursor* cursors_;
  float* partials_;
  Index* arrived_;
};

}  // namespace latenta::cpu::LATENTA_ISA
