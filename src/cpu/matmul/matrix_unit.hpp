// The micro-kernel of a processor with a matrix unit. It takes every format but kFloat.
#pragma once

#include "cpu/matmul/microkernel.hpp"
#include "cpu/matmul/panels.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// One term of a row of A starts this many words after the one before.
inline constexpr Index kTermWords = 32;

/// A must be row-major, with zeros up to a whole vector, and have space for whole tiles of rows.
/// The thread must hold a MatrixUnit.
void multiply_on_tiles(const Product& product, Prefetcher& ahead);

/// This works like `multiply_panel`. The tiles read packed weights in place, and keep their sums
/// for the whole depth of a piece, which is four times that of other products. A must have whole
/// tiles.
void multiply_on_tiles(const PanelProduct& piece, const std::byte* next, float* buffer);

/// Makes A from `values` [depth][pitch], for a depth of at most 2 * kTermWords. Each value becomes
/// a sum of `terms` bfloat16 values, each of which holds 8 of its bits.
void split_into_terms(const float* values, Index depth, Index pitch, int terms, float* a);

}  // namespace latenta::cpu::LATENTA_ISA
