// Primitives for NEON with its int8 dot product, with or without the one for bfloat16.
#pragma once

#include <arm_neon.h>

#include <array>
#include <bit>
#include <cstdint>
#include <functional>

namespace latenta::cpu::LATENTA_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));
using Shorts = std::uint16_t __attribute__((vector_size(8)));
using Pairs = std::uint16_t __attribute__((vector_size(16)));

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

/// Returns the second operand wherever either is NaN, which neither of NEON's maxima does.
inline Vec max(Vec a, Vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

inline Vec from_bfloat16(Shorts values) { return vreinterpretq_f32_u32(vshll_n_u16(values, 16)); }
inline Shorts narrow(Bits values) { return vmovn_u32(values); }
inline Vec from_float16(Shorts values) { return vcvt_f32_f16(vreinterpret_f16_u16(values)); }
inline Shorts to_float16(Vec values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }

/// Extends each byte by its sign.
inline Pairs widen_bytes(Shorts bytes) {
  return vreinterpretq_u16_s16(vmovl_s8(vreinterpret_s8_u16(bytes)));
}

inline std::array<Shorts, 2> halves_of(Pairs pairs) {
  return {vget_low_u16(pairs), vget_high_u16(pairs)};
}

inline Vec from_int8(const void* source) {
  std::int32_t word = 0;
  __builtin_memcpy(&word, source, sizeof word);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word))))));
}

inline Bits from_uint8(const void* source) {
  std::uint32_t word = 0;
  __builtin_memcpy(&word, source, sizeof word);
  return vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word)))));
}

/// Returns the lowest four bits of each lane, minus 8.
inline Vec from_nibbles(Bits nibbles) {
  return std::bit_cast<Vec>((nibbles & 15) | 0x4B000000) - (0x1p23F + 8);
}

inline constexpr int kIntegersPerWord = 4;
inline constexpr int kWeightOffset = 0;

inline Bits dot_integers(Vec inputs, Vec weights, Bits sums) {
  return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_f32(inputs),
                                         vreinterpretq_s8_f32(weights)));
}

#ifdef LATENTA_BFLOAT16_DOT
/// c + a.low * b.low + a.high * b.high, for the two bfloat16 values in each lane.
inline Vec dot_bfloat16(Vec a, Vec b, Vec c) {
  return vbfdotq_f32(c, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

/// Pairs the first (kHalf = 0) or the last 4 bfloat16 values of `a` with those of `b`.
template <unsigned kHalf>
Vec zip_bfloat16(Vec a, Vec b) {
  const uint16x8_t first = vreinterpretq_u16_f32(a);
  const uint16x8_t second = vreinterpretq_u16_f32(b);
  return vreinterpretq_f32_u16(kHalf == 0 ? vzip1q_u16(first, second) : vzip2q_u16(first, second));
}

/// Packs the values of `a` and then of `b`, which bfloat16 must hold exactly.
inline Vec pack_bfloat16(Vec a, Vec b) {
  return vreinterpretq_f32_u16(vuzp2q_u16(vreinterpretq_u16_f32(a), vreinterpretq_u16_f32(b)));
}
#endif

inline void transpose(std::array<Vec, kLanes>& rows) {
  const Vec ac_low = vzip1q_f32(rows[0], rows[2]);
  const Vec ac_high = vzip2q_f32(rows[0], rows[2]);
  const Vec bd_low = vzip1q_f32(rows[1], rows[3]);
  const Vec bd_high = vzip2q_f32(rows[1], rows[3]);
  rows = {vzip1q_f32(ac_low, bd_low), vzip2q_f32(ac_low, bd_low), vzip1q_f32(ac_high, bd_high),
          vzip2q_f32(ac_high, bd_high)};
}

/// Returns a bit for each lane in which a comparison held.
template <typename Mask>
unsigned lanes_where(Mask holds) {
  return vaddvq_u32(std::bit_cast<Bits>(holds) & Bits{1, 2, 4, 8});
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
