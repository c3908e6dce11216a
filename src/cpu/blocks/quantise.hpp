// Rows of values to their 8-bit forms.
#pragma once

#include "core/matmul.hpp"
#include "cpu/blocks/slots.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// NaN if any value is.
float largest_magnitude(DType dtype, const std::byte* source, Index count);

/// Stores a latent of any value dtype in a row of a quantised cache.
void quantise_latent(DType dtype, const std::byte* source, const LatentCache& cache, CacheRow row);

/// Stores values as int8 with the largest at 127, and returns what 1 stands for: NaN if any is.
float round_to_int8(DType dtype, const std::byte* source, Index count, std::byte* target);

/// Fills `target` from `input` [T, K], if the projection takes its input as int8.
void quantise_input(const TensorView& input, const Projection& projection,
                    const QuantisedRows& target, int threads);

/// `values` holds `part` of a stored row. Rounds each to fp8, in units of its group's scale.
void round_groups(DType dtype, const std::byte* row, Index width, Index group, Range part,
                  float* values);

}  // namespace latenta::cpu::LATENTA_ISA
