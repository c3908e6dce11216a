// Primitives for any processor, in the compiler's generic vectors: SSE2 on x86-64, NEON on aarch64.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace latenta::cpu::LATENTA_ISA {

inline constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Shorts = std::uint16_t __attribute__((vector_size(8)));
using Pairs = std::uint16_t __attribute__((vector_size(16)));

inline Vec splat(float value) { return Vec{value, value, value, value}; }

#ifdef __aarch64__
inline constexpr int kRegisters = 32;
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
inline constexpr int kRegisters = 16;
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif

/// Returns the second operand wherever either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline Bits widen(Shorts values) { return __builtin_convertvector(values, Bits); }
inline Shorts narrow(Bits values) { return __builtin_convertvector(values, Shorts); }

inline Vec from_bfloat16(Shorts values) { return std::bit_cast<Vec>(widen(values) << 16); }

inline Vec from_float16(Shorts values) {
  const Bits bits = widen(values);
  const Bits magnitude = bits & 0x7FFF;
  // Moving the exponent's bias from 15 to 127 adds 112; infinity and NaN need twice that.
  const Bits normal = (magnitude << 13) + (112U << 23);
  const Bits special = normal + (112U << 23);
  // A subnormal counts steps of 2^-24, which is also the spacing of floats just above 0.5.
  const auto subnormal = std::bit_cast<Bits>(std::bit_cast<Vec>(magnitude | 0x3F000000) - 0.5F);
  const Bits finite = magnitude < 0x0400 ? subnormal : normal;
  return std::bit_cast<Vec>((magnitude >= 0x7C00 ? special : finite) | (bits & 0x8000) << 16);
}

inline Shorts to_float16(Vec values) {
  const auto bits = std::bit_cast<Bits>(values);
  const Bits magnitude = bits & 0x7FFFFFFF;
  const Bits normal = (magnitude - (112U << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = std::bit_cast<Bits>(std::bit_cast<Vec>(magnitude) + 0.5F) - 0x3F000000;
  Bits result = magnitude < (113U << 23) ? subnormal : normal;
  result = magnitude >= (143U << 23) ? Bits{} + 0x7C00 : result;
  result = magnitude > 0x7F800000 ? Bits{} + 0x7E00 : result;
  return narrow(result | (bits >> 16 & 0x8000));
}

/// Extends each byte by its sign.
inline Pairs widen_bytes(Shorts bytes) {
  using Signed = std::int8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(std::bit_cast<Signed>(bytes), Pairs);
}

inline std::array<Shorts, 2> halves_of(Pairs pairs) {
  return std::bit_cast<std::array<Shorts, 2>>(pairs);
}

inline Vec from_int8(const void* source) {
  const auto* values = static_cast<const std::int8_t*>(source);
  return __builtin_convertvector((Ints{values[0], values[1], values[2], values[3]}), Vec);
}

inline Bits from_uint8(const void* source) {
  const auto* values = static_cast<const std::uint8_t*>(source);
  return Bits{values[0], values[1], values[2], values[3]};
}

/// Returns the lowest four bits of each lane, minus 8.
inline Vec from_nibbles(Bits nibbles) {
  return std::bit_cast<Vec>((nibbles & 15) | 0x4B000000) - (0x1p23F + 8);
}

inline constexpr int kIntegersPerWord = 2;
inline constexpr int kWeightOffset = 0;

inline Bits dot_integers(Vec a, Vec b, Bits sums) {
#ifdef __aarch64__
  return sums + std::bit_cast<Bits>(
                    vpaddlq_s16(vmulq_s16(vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b))));
#elif defined(__SSE2__)
  return sums + std::bit_cast<Bits>(_mm_madd_epi16(_mm_castps_si128(a), _mm_castps_si128(b)));
#else
  const auto products = std::bit_cast<Ints>(std::bit_cast<Pairs>(a) * std::bit_cast<Pairs>(b));
  return sums + std::bit_cast<Bits>((products << 16 >> 16) + (products >> 16));
#endif
}

inline void transpose(std::array<Vec, kLanes>& rows) {
  const auto [a, b, c, d] = rows;
  const Vec ab_low{a[0], b[0], a[1], b[1]};
  const Vec ab_high{a[2], b[2], a[3], b[3]};
  const Vec cd_low{c[0], d[0], c[1], d[1]};
  const Vec cd_high{c[2], d[2], c[3], d[3]};
  rows[0] = Vec{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  rows[1] = Vec{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  rows[2] = Vec{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  rows[3] = Vec{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/// Returns a bit for each lane in which a comparison held.
inline unsigned lanes_where(Ints holds) {
  const Ints bits = holds & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

inline Vec in_register(Vec value) { return value; }

/// Four lanes are never cut into groups.
template <typename V, int kGroups>
V load_repeated(const void* source) = delete;
template <int kGroups>
Vec repeat_bfloat16(const void* source) = delete;

/// Lane i is the sum of the lanes of four[i].
template <int kGroups, typename Add = std::plus<>>
Vec sum_groups(std::array<Vec, 4> four, Add add = {}) {
  transpose(four);
  return add(add(four[0], four[1]), add(four[2], four[3]));
}

}  // namespace latenta::cpu::LATENTA_ISA
