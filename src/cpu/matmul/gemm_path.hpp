// This chooses a product's kernel, its format, and how much of k one step takes. The choice follows
// from the operands and the number of tokens, and never from the thread count.
#pragma once

#include <algorithm>

#include "cpu/load/scaled.hpp"
#include "cpu/matmul/dots.hpp"
#include "cpu/matmul/gemm.hpp"
#include "cpu/matmul/gemm_plan.hpp"
#include "cpu/matmul/microkernel.hpp"
#include "cpu/matmul/panels.hpp"
#include "cpu/simd/codes.hpp"

namespace latenta::cpu::LATENTA_ISA {

enum class GemmKernel : std::uint8_t {
  kPanels,      ///< Weights are packed
  kDots,        ///< Few tokens, and weights that are dense along k are read in place
  kScaledDots,  ///< The same, from 8 bits
  kTiles,       ///< Weights are laid out as they are used
};

/// Size of the activation buffer for unpacked weights, in 32-bit words. It is large so that each
/// weight row is read in one pass.
constexpr Index kInPlaceWords = 16384;
constexpr Index kInPlaceTokens = 2 * kMaxDotVectors;

/// Scaled weights multiply a few tokens at a time, whose activations must stay in L1.
constexpr Index kScaledInPlaceWords = kInPlaceWords / 4;

/// These columns make whole register tiles, and their sums fit the buffer for a panel of weights.
constexpr Index kInPlaceColumns = 48;
static_assert(kInPlaceColumns * kMaxDotVectors <= kDepth * kPanel);

static_assert(kStreamedTokens * kStreamedSlice <= kInPlaceWords);

inline Index in_place_work(Index tokens) {
  return tokens / kMaxDotVectors * dot_work(kMaxDotVectors) + dot_work(tokens % kMaxDotVectors);
}

/// Says whether each column has one scale for each kWeightBlock values of k.
inline bool has_steady_scales(const Gemm& gemm, const BlockScales& scales) {
  if (!scales.rows_along_k) return true;
  return scales.block_rows == kWeightBlock && scales.first_row % kWeightBlock == 0 &&
         (scales.head_rows % kWeightBlock == 0 || gemm.b.shape[0] == 1);
}

/// Every 8-bit code is a bfloat16 value, so scales can wait until a stretch of k is summed.
inline Format scaled_format(const Gemm& gemm, const BlockScales& scales) {
  const bool exact =
      gemm.a_group > 0 ? gemm.a_group % kWeightBlock == 0 : gemm.a.dtype == DType::kBFloat16;
  if (!exact || !widens_codes_quickly()) return Format::kFloat;
  // Packed int8 weights are stored in runs of four, which only the reader of floats takes.
  if (gemm.packed && gemm.b.dtype == DType::kInt8) return Format::kFloat;
  // For a few tokens, only fp8 weights have a kernel that makes pairs in registers.
  const bool few = gemm.a.shape[0] <= kMaxScaledVectors;
  if (few && (gemm.b.dtype != DType::kFloat8E4M3 || gemm.a_group > 0)) return Format::kFloat;
  const bool folds = gemm.may_round && scales.block_rows == 1 && !few;
  return has_steady_scales(gemm, scales) || folds ? kBFloat16Format : Format::kFloat;
}

struct GemmPath {
  GemmPath() = default;

  explicit GemmPath(const Gemm& product) : gemm(&product), format(format_for(product.a.dtype)) {
    if (gemm->integers) format = Format::kIntegers;
    if (gemm->b_scales) format = scaled_format(*gemm, *gemm->b_scales);
    const Index tokens = gemm->a.shape[0];
    const Index per_word = values_per_word(format);
    const bool has_codes = gemm->b_scales && format != Format::kFloat;
    uses_matrix_unit = on_matrix_unit(format) && tokens > 4;
    const bool in_place = gemm->dense_along_k() && !uses_matrix_unit && gemm->strips.run == 0;
    if (gemm->packed) {
      kernel = GemmKernel::kPanels;
      streams = tokens <= most_streamed_rows(format, gemm->b.dtype) && !uses_matrix_unit;
      // The slices have equal lengths, because each prefetches as much as it reads.
      const Index depth = std::max<Index>(gemm->a.shape[2], 1);
      const Index most = streams ? kStreamedSlice : panel_words(format) * per_word;
      slice = round_up(ceil_div(depth, ceil_div(depth, most)), kWeightBlock);
      // For small batches, take as much of k in one step as fits the activation buffer.
      const bool goes_on = tokens <= kStreamedTokens && !uses_matrix_unit;
      step = goes_on
                 ? kInPlaceWords / (std::max<Index>(tokens, 1) * words_for(format, slice)) * slice
                 : slice;
    } else if (in_place && !gemm->b_scales && tokens <= kInPlaceTokens) {
      kernel = GemmKernel::kDots;
      step = kInPlaceWords / std::max<Index>(in_place_work(tokens), 1) / kLanes * kLanes * per_word;
    } else if (in_place && gemm->b_scales && tokens <= (has_codes ? 1 : 4) * kMaxScaledVectors) {
      kernel = GemmKernel::kScaledDots;
      const Index words =
          tokens > 1 ? kScaledInPlaceWords / std::min(tokens, kMaxScaledVectors) : kInPlaceWords;
      step = words / kDepth * kDepth * per_word;
    } else {
      uses_matrix_unit = on_matrix_unit(format);
      step = kDepth * per_word;
    }
  }

  [[nodiscard]] GemmExtent extent() const {
    const GemmExtent product{gemm->a.shape[0],
                             gemm->b.shape[0],
                             gemm->b.shape[2],
                             gemm->a.shape[2],
                             gemm->column_unit,
                             0,
                             slice};
    if (kernel == GemmKernel::kPanels) return extent_of(product, Weights::kPacked);
    return extent_of(product,
                     kernel == GemmKernel::kTiles ? Weights::kLaidOutAsUsed : Weights::kInPlace);
  }

  const Gemm* gemm = nullptr;
  GemmKernel kernel = GemmKernel::kTiles;
  Format format = Format::kFloat;
  bool uses_matrix_unit = false;
  bool streams = false;
  Index slice = 0;  ///< Of packed weights: values of k in one call of the micro-kernel
  Index step = 0;   ///< Values of k
};

}  // namespace latenta::cpu::LATENTA_ISA
