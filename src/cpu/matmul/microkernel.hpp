// The matrix micro-kernel: C = A . B over tiles that the tile loader has laid out.
#pragma once

#include "cpu/load/prefetch.hpp"
#include "cpu/load/tile_loader.hpp"
#include "cpu/matmul/format.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// A panel is this many columns of B, which are laid out together and fill the widest register
/// tile.
inline constexpr Index kPanel = Index{4} * kLanes;

/// One pass sums this many words. A panel of this depth fills at most 32 KB of L1.
inline constexpr Index kDepth = 128;

/// The pitch of a row-major A, in words. It is a constant, so that one register addresses all rows,
/// and an odd number of cache lines, so that the rows fall in different sets.
inline constexpr Index kRowPitch = kDepth + 16;

/// This many rows of A are laid out and then multiplied at once, while they are still in L1. They
/// make whole register tiles, or whole tiles of a matrix unit.
inline constexpr Index kRowGroup = kHasMatrixUnit ? 32 : 24;

/// C[m][n] = sum_k A(m, k) * B[k][n]. Each sum runs over k in order, from zero, so an element's
/// bits do not depend on its place in the tile or on the tile's size.
struct Product {
  Format format;
  Index rows;
  Index columns;  ///< B and C must have space for whole vectors.
  Index depth;    ///< In words
  const float* a;
  /// If this is 0, A(m, k) is a[m * kRowPitch + k]. Otherwise it is a[k * a_step + m]. Integers
  /// need 0.
  Index a_step = 0;
  Index a_pitch = kRowPitch;                 ///< Only a matrix unit takes another
  const std::byte* const* a_rows = nullptr;  ///< If set, the rows of A; see `multiplies_in_place`
  Index a_gap = 0;                           ///< Of those, in the NZ layout
  float* b;
  Index b_pitch;
  float* c;
  Index c_pitch;
  bool accumulate;                 ///< Add to C rather than replace it
  const float* rescale = nullptr;  ///< If set, row m of C is first multiplied by rescale[m]
  const float* factors =
      nullptr;  ///< If set, row m of A . B is multiplied by factors[m]; only bfloat16
  const float* column_factors = nullptr;  ///< The same for its columns
  bool shares_b = false;  ///< Later products use the B that `load_and_multiply` lays out
  int terms = 1;          ///< On a matrix unit, A may be a sum of several
};

/// Writes a tile of a product's sums to C.
template <Format kFormat, std::size_t kRows, std::size_t kVectors>
[[gnu::always_inline]] inline void write_sums(const Product& product, Index row, Index column,
                                              std::array<std::array<Vec, kVectors>, kRows>& sums) {
  const auto for_each = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (Index m = 0; m < Index{kRows}; ++m) {
#pragma GCC unroll 4
      for (Index v = 0; v < Index{kVectors}; ++v) body(sums[m][v], m, v * kLanes);
    }
  };
  if constexpr (kFormat == Format::kBFloat16Pair) {
    if (const float* factors = product.factors)
      for_each([&](Vec& sum, Index m, Index /*n*/) { sum *= factors[row + m]; });
    if (const float* factors = product.column_factors)
      for_each([&](Vec& sum, Index /*m*/, Index n) { sum *= load(factors + column + n); });
  }
  const Index pitch = product.c_pitch;
  float* const c = product.c + row * pitch + column;
  if (product.accumulate) {
    static constexpr std::array<float, 16> kOnes{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const float* keep = product.rescale == nullptr ? kOnes.data() : product.rescale + row;
    for_each([&](Vec& sum, Index m, Index n) {
      const Vec before = load(c + m * pitch + n);
      sum = kFormat == Format::kIntegers ? add_sums(kFormat, before, sum)
                                         : fma(before, splat(keep[m]), sum);
    });
  }
  for_each([&](Vec& sum, Index m, Index n) { store(c + m * pitch + n, sum); });
}

/// Says whether stored rows can serve as the rows of A without a copy, at any depth.
inline bool multiplies_in_place(Format format, DType dtype, Index width) {
  return !kHasMatrixUnit && format == Format::kBFloat16Pair && dtype == DType::kBFloat16 &&
         width % 2 == 0;
}

void multiply(const Product& product, Prefetcher& ahead);

/// Says whether `load_and_multiply` can read these rows directly from the NZ layout.
inline bool loads_panel_of_strips(const Source& rows, const Product& product) {
  const bool has_reader = size_of(rows.dtype) == 1
                              ? product.format != Format::kFloat || rows.has_one_scale()
                              : size_of(rows.dtype) == 2;
  return has_reader && rows.width == kPanel && product.a_step > 0 &&
         rows.count == product.depth * values_per_word(product.format);
}

/// Calls `load_panel(format, rows, product.b)`, then `multiply`. Where it can, the first register
/// tile lays the panel out as it goes, which hides the loading behind its arithmetic.
void load_and_multiply(const Source& rows, const Product& product, Prefetcher& ahead);

}  // namespace latenta::cpu::LATENTA_ISA
