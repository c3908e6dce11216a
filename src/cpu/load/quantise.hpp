// These convert rows of values to their 8-bit forms.
#pragma once

#include "core/matmul.hpp"
#include "cpu/load/prefetch.hpp"
#include "cpu/load/slots.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Returns NaN if any value is NaN.
float largest_magnitude(DType dtype, const std::byte* source, Index count);

/// Stores a latent of any value dtype in a row of scaled codes.
void quantise_latent(DType dtype, const std::byte* source, const Cache& cache, PageRow row,
                     bool through_float16);

/// target = i8(factor * source)
void store_int8_row(const float* source, Index count, float factor, bool through_float16,
                    std::byte* target);

/// Stores values as int8 with the largest at 127. Returns what code 1 stands for, or NaN if any
/// value is NaN.
float round_to_int8(DType dtype, const std::byte* source, Index count, std::byte* target);

/// Fills `target` from `input` [T, K], if the projection takes its input as int8.
void quantise_input(const TensorView& input, const Projection& projection,
                    const QuantisedRows& target, int threads);

/// A stored row that is rounded to 8 bits in groups, each in units of its own scale.
struct GroupedRow {
  [[nodiscard]] float scale_of(Index first) const;

  DType dtype;
  const std::byte* values;
  Index width;
  Index group;
  CodeGrid grid;
};

/// Rounds `values`, which hold `part` of the row.
void round_groups(const GroupedRow& row, Range part, float* values);

/// Rows like `first`, and where their codes go.
struct CodedRows {
  GroupedRow first;
  Index stride;  ///< In bytes
  Index count;
  float* words;
  Index pitch;
  float* scales;  ///< [stretch of kWeightBlock values][row]
};

/// Stores the codes of `part` of each row as pairs of bfloat16, and their scales. The groups are
/// multiples of kWeightBlock, and `part` begins at one.
void round_to_codes(const CodedRows& rows, Range part, Prefetcher& ahead);

}  // namespace latenta::cpu::LATENTA_ISA
