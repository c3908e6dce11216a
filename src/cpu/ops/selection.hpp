// The places of a row's k largest scores. A sample of the row gives a rank that somewhat more than
// k of them should reach. One pass collects those, and the exact search looks at them alone. If
// they are too few, it looks at all.
#pragma once

#include <cstdint>

#include "core/arena.hpp"
#include "latenta/tensor.hpp"

namespace latenta::cpu::LATENTA_ISA {

struct ScoreRow {
  DType dtype;
  const std::byte* scores;
  Index length;
};

class Selection {
 public:
  Selection(Arena& arena, Index columns);

  /// Writes row `token` of `out` [T, k], int32: the places in order, and then -1.
  void select(const ScoreRow& row, const TensorView& out, Index token) const;

  /// The same, with the pass over the row shared among threads.
  void select_together(const ScoreRow& row, const TensorView& out, Index token, int threads) const;

 private:
  [[nodiscard]] std::uint32_t likely_floor(const ScoreRow& row, Index k) const;
  /// Candidates go where their stretch starts. Returns their count.
  [[nodiscard]] Index collect(const ScoreRow& row, Range stretch, std::uint32_t floor) const;
  void finish(const ScoreRow& row, Index count, const TensorView& out, Index token) const;

  std::uint32_t* ranks_;
  std::int32_t* places_;
};

}  // namespace latenta::cpu::LATENTA_ISA
