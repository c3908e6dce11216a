// Primitives for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <array>
#include <bit>
#include <cstdint>
#include <functional>

namespace latenta::cpu::LATENTA_ISA {

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));
using Bits = std::uint32_t __attribute__((vector_size(32)));
using Shorts = std::uint16_t __attribute__((vector_size(16)));
using Pairs = std::uint16_t __attribute__((vector_size(32)));

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

/// Returns the second operand wherever either is NaN.
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

/// Returns the bytes of each half of `source`, in the order of `places`. Those stay in memory,
/// because the compiler would give them a register, and spill a sum of the register tile for it.
inline Vec shuffle_bytes(__m256i source, const Bits& places) {
  Vec result;
  asm("vpshufb %2, %1, %0" : "=x"(result) : "x"(source), "m"(places));
  return result;
}

/// A broadcast from memory is free, so this costs one shuffle, and not a widening and a shift.
inline Vec from_bfloat16(Shorts values) {
  static constexpr Bits kPlaces{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
  return shuffle_bytes(_mm256_broadcastsi128_si256(std::bit_cast<__m128i>(values)), kPlaces);
}

/// Each lane must be below 2^16.
inline Shorts narrow(Bits values) {
  const auto whole = std::bit_cast<__m256i>(values);
  return std::bit_cast<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
}

/// Does the same for two vectors, one after the other.
inline Pairs narrow(Bits first, Bits second) {
  const __m256i by_halves =
      _mm256_packus_epi32(std::bit_cast<__m256i>(first), std::bit_cast<__m256i>(second));
  return std::bit_cast<Pairs>(_mm256_permute4x64_epi64(by_halves, 0xD8));
}

inline Vec from_float16(Shorts values) { return _mm256_cvtph_ps(std::bit_cast<__m128i>(values)); }

inline Shorts to_float16(Vec values) {
  return std::bit_cast<Shorts>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

/// Extends each byte by its sign.
inline Pairs widen_bytes(Shorts bytes) {
  return std::bit_cast<Pairs>(_mm256_cvtepi8_epi16(std::bit_cast<__m128i>(bytes)));
}

inline std::array<Shorts, 2> halves_of(Pairs pairs) {
  const auto whole = std::bit_cast<__m256i>(pairs);
  return {std::bit_cast<Shorts>(_mm256_castsi256_si128(whole)),
          std::bit_cast<Shorts>(_mm256_extracti128_si256(whole, 1))};
}

inline Vec from_int8(const void* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}

inline Bits from_uint8(const void* source) {
  return std::bit_cast<Bits>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

/// Returns the lowest four bits of each lane, minus 8.
inline Vec from_nibbles(Bits nibbles) {
  return std::bit_cast<Vec>((nibbles & 15) | 0x4B000000) - (0x1p23F + 8);
}

// The multiply-add of bytes would be faster, but it saturates.
inline constexpr int kIntegersPerWord = 2;
inline constexpr int kWeightOffset = 0;

inline Bits dot_integers(Vec inputs, Vec weights, Bits sums) {
  return sums + std::bit_cast<Bits>(
                    _mm256_madd_epi16(_mm256_castps_si256(inputs), _mm256_castps_si256(weights)));
}

/// Returns a bit for each lane in which a comparison held.
template <typename Mask>
unsigned lanes_where(Mask holds) {
  return _mm256_movemask_ps(std::bit_cast<__m256>(holds));
}

/// Keeps the compiler from loading `value` again at each use.
inline Vec in_register(Vec value) {
  asm("" : "+x"(value));
  return value;
}

/// Loads the first 1 / kGroups of a vector into each of kGroups groups of lanes.
template <typename V, int kGroups>
V load_repeated(const void* source) {
  static_assert(kGroups == 2);
  if constexpr (sizeof(V) == 16) {
    return std::bit_cast<V>(_mm_broadcastq_epi64(_mm_loadu_si64(source)));
  } else {
    const __m128 half = _mm_loadu_ps(static_cast<const float*>(source));
    return std::bit_cast<V>(_mm256_broadcastsi128_si256(_mm_castps_si128(half)));
  }
}

/// from_bfloat16(load_repeated(source))
template <int kGroups>
Vec repeat_bfloat16(const void* source) {
  static_assert(kGroups == 2);
  static constexpr Bits kPlaces{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                0x01008080, 0x03028080, 0x05048080, 0x07068080};
  return shuffle_bytes(_mm256_broadcastq_epi64(_mm_loadu_si64(source)), kPlaces);
}

/// Lane 4g + i is the sum of the lanes in group g of four[i]; lanes after those are zero.
template <int kGroups, typename Add = std::plus<>>
Vec sum_groups(const std::array<Vec, 4>& four, Add add = {}) {
  const auto& [a, b, c, d] = four;
  const Vec ab = add(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  const Vec cd = add(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
  const Vec sums = add(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE));
  if constexpr (kGroups == 2) return sums;
  return add(_mm256_zextps128_ps256(_mm256_castps256_ps128(sums)),
             _mm256_zextps128_ps256(_mm256_extractf128_ps(sums, 1)));
}

[[gnu::always_inline]] inline void transpose(std::array<Vec, kLanes>& rows) {
  std::array<Vec, kLanes> quads{};
  for (int i = 0; i < kLanes; i += 4) {
    const Vec ab_low = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const Vec ab_high = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const Vec cd_low = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Vec cd_high = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(ab_low, cd_low, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(ab_low, cd_low, 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(ab_high, cd_high, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(ab_high, cd_high, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
