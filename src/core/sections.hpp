#pragma once

#include "core/index.hpp"
#include "latenta/mrope.hpp"

namespace latenta {

/// Which row of `positions` each frequency follows.
class Sections {
 public:
  explicit Sections(const MropeArgs& args) {
    if (args.positions.rank == 1 || !args.sections) return;
    const auto [time, height, width] = *args.sections;
    interleaved_ = args.interleave_sections;
    first_ = interleaved_ ? 3 * height : time;
    second_ = interleaved_ ? 3 * width : time + height;
  }

  [[nodiscard]] constexpr int row_of(Index frequency) const {
    if (!interleaved_) return frequency < first_ ? 0 : frequency < second_ ? 1 : 2;
    const auto row = static_cast<int>(frequency % 3);
    return frequency < (row == 1 ? first_ : second_) ? row : 0;
  }

 private:
  // As they are, all follow row 0.
  bool interleaved_ = true;
  Index first_ = 0;
  Index second_ = 0;
};

/// The channels of a head that turn.
inline Range turned_channels(const MropeArgs& args) {
  return {args.first_channel,
          args.first_channel + args.cos_sin.shape[1] / (args.per_channel ? 2 : 1)};
}

/// `positions` as [3, T]; a single row stands for all three.
inline TensorView three_rows(const TensorView& positions) {
  if (positions.rank == 2) return positions;
  TensorView rows = positions.split(0, 1);
  rows.shape[0] = 3;
  rows.strides[0] = 0;
  return rows;
}

}  // namespace latenta
