// The micro-kernel multiplies 32-bit words. A format says what a word holds.
#pragma once

#include <cstdint>

#include "cpu/simd/vec.hpp"

namespace latenta::cpu::LATENTA_ISA {

enum class Format : std::uint8_t {
  kFloat,         ///< One float
  kBFloat16Pair,  ///< Two bfloat16 values that follow each other along the summed axis
  kIntegers,      ///< kIntegersPerWord int8 values likewise. Sums are int32.
};

#ifdef LATENTA_BFLOAT16_DOT
inline constexpr Format kBFloat16Format = Format::kBFloat16Pair;
#else
inline constexpr Format kBFloat16Format = Format::kFloat;
#endif

/// Returns the fastest format that holds stored values of `dtype` exactly.
constexpr Format format_for(DType dtype) {
  return dtype == DType::kBFloat16 ? kBFloat16Format : Format::kFloat;
}

constexpr bool on_matrix_unit(Format format) { return kHasMatrixUnit && format != Format::kFloat; }

constexpr Index values_per_word(Format format) {
  if (format == Format::kIntegers) return kIntegersPerWord;
  return format == Format::kFloat ? 1 : 2;
}

constexpr Index words_for(Format format, Index values) {
  if (format == Format::kIntegers) return ceil_div(values, kIntegersPerWord);
  return format == Format::kFloat ? values : (values + 1) / 2;
}

/// Each integer of `b` counts as kWeightOffset more than it is.
template <Format kFormat>
Vec multiply_add(Vec a, Vec b, Vec sum) {
#ifdef LATENTA_BFLOAT16_DOT
  if constexpr (kFormat == Format::kBFloat16Pair) return dot_bfloat16(a, b, sum);
#endif
  if constexpr (kFormat == Format::kIntegers) return from_bits(dot_integers(a, b, bits_of(sum)));
  return fma(a, b, sum);
}

/// sums[v] += (the word at `a`) . b[v]
template <Format kFormat, std::size_t kVectors>
[[gnu::always_inline]] inline void multiply_add_row(const void* a,
                                                    const std::array<Vec, kVectors>& b,
                                                    std::array<Vec, kVectors>& sums) {
#ifdef LATENTA_OPERANDS_FROM_MEMORY
  // Wider tiles would wait for their loads on processors that multiply twice in a cycle.
  if constexpr (kVectors == 2 && kFormat == Format::kFloat)
    return add_products(*static_cast<const Word*>(a), b, sums);
  if constexpr (kVectors <= 2 && kFormat == Format::kBFloat16Pair)
    return add_dots(*static_cast<const Word*>(a), b, sums);
#endif
  const Vec word = splat(load<float>(a));
#pragma GCC unroll 8
  for (std::size_t v = 0; v < kVectors; ++v) sums[v] = multiply_add<kFormat>(word, b[v], sums[v]);
}

inline Vec add_sums(Format format, Vec a, Vec b) {
  return format == Format::kIntegers ? from_bits(bits_of(a) + bits_of(b)) : a + b;
}

inline Vec first_of_pair(Vec words) { return from_bits(bits_of(words) << 16); }
inline Vec second_of_pair(Vec words) { return from_bits(bits_of(words) & 0xFFFF0000); }

/// Both must be bfloat16 values already.
inline Vec make_pair(Vec first, Vec second) {
  return from_bits(bits_of(first) >> 16 | (bits_of(second) & 0xFFFF0000));
}

/// Pairs the nearest bfloat16 values, with ties to even. A NaN may become any value.
inline Vec round_to_pair(Vec first, Vec second) {
  if (!kRoundsInHalves) return make_pair(round_to_bfloat16(first), round_to_bfloat16(second));
  const Bits cut = (bits_of(first) & 0xFFFF) | bits_of(second) << 16;
  return std::bit_cast<Vec>(
      round_halves(std::bit_cast<Halves>(make_pair(first, second)), std::bit_cast<Halves>(cut)));
}

/// Does the same for the terms of a dot product, which treats subnormal numbers as zero anyway.
inline Vec round_sum_terms(Vec first, Vec second) {
#if defined(LATENTA_BFLOAT16_DOT) && defined(LATENTA_AVX512)
  return round_and_zip(first, second);
#else
  return round_to_pair(first, second);
#endif
}

}  // namespace latenta::cpu::LATENTA_ISA
