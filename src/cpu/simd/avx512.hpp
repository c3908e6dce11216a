// Primitives for AVX-512, with or without its bfloat16 and int8 dot products.
#pragma once

// GCC 12 reports the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace latenta::cpu::LATENTA_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));
using Shorts = std::uint16_t __attribute__((vector_size(32)));
using Pairs = std::uint16_t __attribute__((vector_size(64)));

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

/// Returns the second operand wherever either is NaN.
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

inline Vec from_bfloat16(Shorts values) {
  const auto wide = std::bit_cast<Bits>(_mm512_cvtepu16_epi32(std::bit_cast<__m256i>(values)));
  return std::bit_cast<Vec>(wide << 16);
}

inline Shorts narrow(Bits values) {
  return std::bit_cast<Shorts>(_mm512_cvtepi32_epi16(std::bit_cast<__m512i>(values)));
}

inline Vec from_float16(Shorts values) { return _mm512_cvtph_ps(std::bit_cast<__m256i>(values)); }

inline Shorts to_float16(Vec values) {
  return std::bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

/// Extends each byte by its sign.
inline Pairs widen_bytes(Shorts bytes) {
  return std::bit_cast<Pairs>(_mm512_cvtepi8_epi16(std::bit_cast<__m256i>(bytes)));
}

inline std::array<Shorts, 2> halves_of(Pairs pairs) {
  const auto whole = std::bit_cast<__m512i>(pairs);
  return {std::bit_cast<Shorts>(_mm512_castsi512_si256(whole)),
          std::bit_cast<Shorts>(_mm512_extracti64x4_epi64(whole, 1))};
}

inline Vec from_int8(const void* source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(source)));
}

inline Bits from_uint8(const void* source) {
  return std::bit_cast<Bits>(_mm512_cvtepu8_epi32(_mm_loadu_epi8(source)));
}

/// Returns the lowest four bits of each lane, minus 8.
inline Vec from_nibbles(Bits nibbles) {
  constexpr Vec kValues{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  return _mm512_permutexvar_ps(std::bit_cast<__m512i>(nibbles), kValues);
}

#ifndef LATENTA_INTEGER_DOT
inline constexpr int kIntegersPerWord = 2;
inline constexpr int kWeightOffset = 0;

inline Bits dot_integers(Vec inputs, Vec weights, Bits sums) {
  return sums + std::bit_cast<Bits>(
                    _mm512_madd_epi16(_mm512_castps_si512(inputs), _mm512_castps_si512(weights)));
}
#else
inline constexpr int kIntegersPerWord = 4;
inline constexpr int kWeightOffset = 128;  // VNNI takes one operand unsigned.

inline Bits dot_integers(Vec inputs, Vec weights, Bits sums) {
  const auto raised = std::bit_cast<__m512i>(std::bit_cast<Bits>(weights) ^ 0x80808080);
  return std::bit_cast<Bits>(
      _mm512_dpbusd_epi32(std::bit_cast<__m512i>(sums), raised, _mm512_castps_si512(inputs)));
}
#endif

#ifdef LATENTA_BFLOAT16_DOT
/// c + a.low * b.low + a.high * b.high, for the two bfloat16 values in each lane.
inline Vec dot_bfloat16(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, std::bit_cast<__m512bh>(a), std::bit_cast<__m512bh>(b));
}

/// Pairs the first (kHalf = 0) or the last 16 bfloat16 values of `a` with those of `b`.
template <unsigned kHalf>
Vec zip_bfloat16(Vec a, Vec b) {
  constexpr Bits kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Bits places = (kLane + 16 * kHalf) * 0x10001 + (32 << 16);
  return std::bit_cast<Vec>(_mm512_permutex2var_epi16(
      std::bit_cast<__m512i>(a), std::bit_cast<__m512i>(places), std::bit_cast<__m512i>(b)));
}

/// Rounds the values of `a` and then of `b` to nearest, with ties to even. Subnormal numbers become
/// zero.
inline Vec pack_bfloat16(Vec a, Vec b) { return std::bit_cast<Vec>(_mm512_cvtne2ps_pbh(b, a)); }

inline bool has_nan_or_subnormal(Vec a, Vec b) {
  constexpr int kClasses = 0xA1;
  return (_mm512_fpclass_ps_mask(a, kClasses) | _mm512_fpclass_ps_mask(b, kClasses)) != 0;
}

/// Pairs the nearest bfloat16 values, with ties to even. Subnormal numbers become zero.
inline Vec round_and_zip(Vec a, Vec b) {
  constexpr Bits kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto both = std::bit_cast<__m512i>(pack_bfloat16(a, b));
  return std::bit_cast<Vec>(
      _mm512_permutexvar_epi16(std::bit_cast<__m512i>(kLane * 0x10001 + (16 << 16)), both));
}

// VBMI is asked for at run time, so the compiler must not know of it.
#ifdef LATENTA_X86_MODEL
inline bool has_byte_tables() { return true; }
#else
inline bool has_byte_tables() { return __builtin_cpu_supports("avx512vbmi"); }
#endif

/// Looks up each byte of `places`, without its highest bit, in the table that `first` and `second`
/// hold.
inline Vec look_up_bytes(Vec places, Vec first, Vec second) {
#ifdef LATENTA_X86_MODEL
  return std::bit_cast<Vec>(_mm512_permutex2var_epi8(
      _mm512_castps_si512(first), _mm512_castps_si512(places), _mm512_castps_si512(second)));
#else
  asm("vpermi2b %2, %1, %0" : "+v"(places) : "v"(first), "v"(second));
  return places;
#endif
}

/// Returns `bytes`, and also sets the highest bit of each where that of `signs` is set.
inline Vec with_signs(Vec bytes, Vec signs) {
  return std::bit_cast<Vec>(
      _mm512_ternarylogic_epi32(_mm512_castps_si512(bytes), _mm512_castps_si512(signs),
                                std::bit_cast<__m512i>(Bits{} + 0x80808080), 0xF8));
}

/// Within each 16 bytes, interleaves the first 8 of `low` and `high`, and likewise the last 8.
inline std::array<Vec, 2> zip_bytes(Vec low, Vec high) {
  const __m512i a = _mm512_castps_si512(low);
  const __m512i b = _mm512_castps_si512(high);
  return {std::bit_cast<Vec>(_mm512_unpacklo_epi8(a, b)),
          std::bit_cast<Vec>(_mm512_unpackhi_epi8(a, b))};
}
#endif

// Of the sets here, AMD's processors take this one. Intel's would wait for the loads, as they
// multiply two vectors in a cycle and load only two.
#if defined(LATENTA_BFLOAT16_DOT) && !defined(LATENTA_AMX) && !defined(LATENTA_X86_MODEL)
#define LATENTA_OPERANDS_FROM_MEMORY

/// Four bytes of any type and alignment.
struct [[gnu::may_alias, gnu::packed]] Word {
  std::uint32_t bits;
};

// If two threads share a core of Zen 4, a separate broadcast takes most of a multiply-add's time,
// but one within that instruction is free. GCC joins the two only for a single float.
inline void add_products(const Word& a, const std::array<Vec, 2>& b, std::array<Vec, 2>& sums) {
  Vec first = sums[0];
  Vec second = sums[1];
  asm("vfmadd231ps %4%{1to16%}, %2, %0\n\tvfmadd231ps %4%{1to16%}, %3, %1"
      : "+&v"(first), "+v"(second)
      : "v"(b[0]), "v"(b[1]), "m"(a));
  sums[0] = first;
  sums[1] = second;
}

inline void add_dots(const Word& a, const std::array<Vec, 1>& b, std::array<Vec, 1>& sums) {
  Vec sum = sums[0];
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b[0]), "m"(a));
  sums[0] = sum;
}

inline void add_dots(const Word& a, const std::array<Vec, 2>& b, std::array<Vec, 2>& sums) {
  Vec first = sums[0];
  Vec second = sums[1];
  asm("vdpbf16ps %4%{1to16%}, %2, %0\n\tvdpbf16ps %4%{1to16%}, %3, %1"
      : "+&v"(first), "+v"(second)
      : "v"(b[0]), "v"(b[1]), "m"(a));
  sums[0] = first;
  sums[1] = second;
}
#endif

/// Returns a bit for each lane in which a comparison held.
template <typename Mask>
unsigned lanes_where(Mask holds) {
  return _mm512_movepi32_mask(std::bit_cast<__m512i>(holds));
}

/// Keeps the compiler from loading `value` again at each use.
inline Vec in_register(Vec value) {
#ifdef __AVX512F__
  asm("" : "+v"(value));
#endif
  return value;
}

/// Loads the first 1 / kGroups of a vector into each of kGroups groups of lanes.
template <typename V, int kGroups>
V load_repeated(const void* source) {
  constexpr std::size_t kBytes = sizeof(V) / kGroups;
  if constexpr (kBytes == 8) {
    return std::bit_cast<V>(_mm256_broadcastq_epi64(_mm_loadu_si64(source)));
  } else if constexpr (kBytes == 32) {
    return std::bit_cast<V>(_mm512_broadcast_i64x4(_mm256_loadu_epi8(source)));
  } else if constexpr (sizeof(V) == 32) {
    return std::bit_cast<V>(_mm256_broadcastsi128_si256(_mm_loadu_epi8(source)));
  } else {
    return _mm512_broadcast_f32x4(_mm_loadu_ps(static_cast<const float*>(source)));
  }
}

/// A broadcast from memory is free, so this costs one shuffle, and not a widening and a shift.
template <int kGroups>
Vec repeat_bfloat16(const void* source) {
  constexpr Bits kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Bits places = kLane % (kLanes / kGroups) * 0x02020000 + 0x01008080;
  const __m512i stored = kGroups == 4 ? _mm512_broadcastq_epi64(_mm_loadu_si64(source))
                                      : std::bit_cast<__m512i>(load_repeated<Vec, 4>(source));
  return std::bit_cast<Vec>(_mm512_shuffle_epi8(stored, std::bit_cast<__m512i>(places)));
}

/// Lane 4g + i is the sum of the lanes in group g of four[i]; lanes after those are zero.
template <int kGroups, typename Add = std::plus<>>
Vec sum_groups(const std::array<Vec, 4>& four, Add add = {}) {
  const auto& [a, b, c, d] = four;
  const Vec ab = add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
  const Vec cd = add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
  Vec sums = add(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xEE));
  for (int groups = 4; groups > kGroups; groups /= 2) {
    sums = add(_mm512_shuffle_f32x4(sums, Vec{}, 0x88), _mm512_shuffle_f32x4(sums, Vec{}, 0xDD));
  }
  return sums;
}

[[gnu::always_inline]] inline void transpose(std::array<Vec, kLanes>& rows) {
  std::array<Vec, kLanes> quads{};
  for (int i = 0; i < kLanes; i += 4) {
    const Vec ab_low = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
    const Vec ab_high = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    const Vec cd_low = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Vec cd_high = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm512_shuffle_ps(ab_low, cd_low, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(ab_low, cd_low, 0xEE);
    quads[i + 2] = _mm512_shuffle_ps(ab_high, cd_high, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(ab_high, cd_high, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    const Vec ab_even = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
    const Vec ab_odd = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xDD);
    const Vec cd_even = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
    const Vec cd_odd = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xDD);
    rows[i] = _mm512_shuffle_f32x4(ab_even, cd_even, 0x88);
    rows[i + 4] = _mm512_shuffle_f32x4(ab_odd, cd_odd, 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(ab_even, cd_even, 0xDD);
    rows[i + 12] = _mm512_shuffle_f32x4(ab_odd, cd_odd, 0xDD);
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
