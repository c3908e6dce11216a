// These read 8-bit rows that have scales, for the tile loader and as a micro-kernel for few
// vectors.
#pragma once

#include "cpu/load/tile_loader.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Loads the rows as floats, like `load_rows`.
void widen_rows(const Source& source, float* tile, Index pitch, Prefetcher& ahead);

inline constexpr Index kMaxScaledVectors = 4;

/// c[row][v] = stored row . vector v, as in `Dots`.
struct ScaledDots {
  Format format;  ///< Pairs only for e4m3 whose scales change at multiples of kWeightBlock
  Source rows;
  const float* vectors;  ///< [count][pitch]
  Index pitch;
  Index count;
  float* c;
};

/// Puts vectors from `load_rows` in the order that `multiply` needs. `pitch` must be a multiple of
/// two vectors.
void arrange_scaled_vectors(Format format, float* vectors, Index pitch, Index count, Index words);

void multiply(const ScaledDots& dots, Prefetcher& ahead);

}  // namespace latenta::cpu::LATENTA_ISA
