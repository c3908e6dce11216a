// Reading 8-bit rows that have scales: the tile loader's part, and a micro-kernel for few vectors.
#pragma once

#include "cpu/blocks/tile_loader.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// As `load_rows` into floats.
void widen_rows(const Source& source, float* tile, Index pitch, Prefetcher& ahead);

inline constexpr Index kMaxScaledVectors = 4;

/// c[row][v] = stored row . vector v, as in `Dots`.
struct ScaledDots {
  Source rows;
  const float* vectors;  ///< [count][pitch]
  Index pitch;
  Index count;
  float* c;
};

void multiply(const ScaledDots& dots, Prefetcher& ahead);

}  // namespace latenta::cpu::LATENTA_ISA
