// The micro-kernel of a processor with a matrix unit. It takes every format but kFloat.
#pragma once

#include "cpu/matmul/microkernel.hpp"
#include "cpu/matmul/panels.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Words from one term of a row of A to the next.
inline constexpr Index kTermWords = 32;

/// A is row-major, with zeros up to a whole vector, and has room for whole tiles of rows. The
/// thread must hold a MatrixUnit.
void multiply_on_tiles(const Product& product, Prefetcher& ahead);

/// As `multiply_panel`. The tiles read packed weights where they lie, and keep their sums for the
/// whole depth of a piece, which is four times that of other products. A has whole tiles.
void multiply_on_tiles(const PanelProduct& piece, const std::byte* next, float* room);

/// Makes A of `values` [depth][pitch], for a depth of at most 2 * kTermWords: each value becomes a
/// sum of `terms` bfloat16 values, which hold 8 of its bits each.
void split_into_terms(const float* values, Index depth, Index pitch, int terms, float* a);

}  // namespace latenta::cpu::LATENTA_ISA
