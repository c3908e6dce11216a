// Conversions between floats and the 8-bit and 4-bit dtypes.
#pragma once

#include "cpu/simd/vec.hpp"
#include "format/row_format.hpp"

namespace latenta::cpu::LATENTA_ISA {

using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

/// This many stored values are widened together.
inline constexpr Index kByteRun = Index{2} * kLanes;

/// The results of `widen_run` must still be multiplied by this.
template <DType kType>
inline constexpr float kRunUnit = kType == DType::kFloat8E4M3 ? 256 : 1;
template <>
inline constexpr float kRunUnit<DType::kFloat4E2M1> = 1 << 14;
template <>
inline constexpr float kRunUnit<DType::kFloat8E4M3Fnuz> = 128;

/// An e4m3 code keeps its subnormals if it is moved under float16's four low exponent bits. The
/// fifth bit then holds a copy of the sign. It must be set for NaN alone, the one code in which
/// adding 1 carries.
[[gnu::always_inline]] inline std::array<Vec, 2> widen_moved_float8(Pairs moved) {
  const auto [low, high] = halves_of(moved ^ ((moved + 0x80) & 0x4000));
  return {from_float16(low), from_float16(high)};
}

/// Returns kByteRun values, in kRunUnit.
template <DType kType>
[[gnu::always_inline]] inline std::array<Vec, 2> widen_run(const std::byte* source) {
  if constexpr (kType == DType::kInt8) {
    return {from_int8(source), from_int8(source + kLanes)};
  } else if constexpr (kType == DType::kFloat4E2M1) {
    // Move each byte's two codes under the two low exponent bits of a pair of float16.
    const Bits two =
        __builtin_convertvector(__builtin_convertvector(load<Bytes>(source), Shorts), Bits);
    const Bits apart = two << 9 | two << 21;
    const auto [low, high] =
        halves_of(std::bit_cast<Pairs>((apart & 0x0E000E00) | (apart << 3 & 0x80008000)));
    return {from_float16(low), from_float16(high)};
  } else if constexpr (kType == DType::kFloat8E4M3Fnuz) {
    const Pairs moved = widen_bytes(load<Shorts>(source)) << 7;  // Its one NaN is where -0 would be
    const auto [low, high] = halves_of(moved == 0xC000 ? ~Pairs{} : moved & 0xBFFF);
    return {from_float16(low), from_float16(high)};
  } else {
    return widen_moved_float8(widen_bytes(load<Shorts>(source)) << 7);
  }
}

/// Returns the first `count` of those values, followed by zeros.
template <DType kType>
std::array<Vec, 2> widen_run(const std::byte* source, Index count) {
  const auto bytes = load_first<Shorts>(source, bytes_of(kType, count));
  return widen_run<kType>(reinterpret_cast<const std::byte*>(&bytes));
}

/// NaN stays NaN.
inline Vec saturate(Vec values, float lowest, float highest) {
  return -max(splat(-highest), -max(splat(lowest), values));
}

/// Rounds to the nearest e4m3 value, with ties to even, and saturates.
inline Vec round_to_float8(Vec values) {
  const Bits bits = bits_of(saturate(values, -kLargestFloat8, kLargestFloat8));
  const Vec size = from_bits(bits & 0x7FFFFFFF);
  // Added to 2^20 times its own power of two, a float keeps three bits of its fraction.
  const Vec rounder = max(splat(1.0F / 64), from_bits(bits & 0x7F800000)) * float{1 << 20};
  return from_bits(bits_of((size + rounder) - rounder) | (bits & 0x80000000));
}

/// Does the same for values that a grid can hold, where the sign of a zero does not matter.
inline Vec round_within(const CodeGrid& grid, Vec values) {
  constexpr float kRounder = 3 << 19;
  const Vec power = max(splat(grid.least_power), from_bits(bits_of(values) & grid.exponent_bits));
  return fma(power, splat(-kRounder), fma(power, splat(kRounder), values));
}

/// Rounds to nearest, with ties to even, and saturates. In int8 and e2m1, NaN becomes 0. Codes of
/// e2m1 fill the first half of the bytes.
template <DType kType>
Bytes narrow_to(Vec values) {
  const auto is_number = values >= splat(kMinusInfinity);
  Bits codes;
  if constexpr (kType == DType::kInt8) {
    constexpr float kRounder = 3 << 22;
    codes = is_number ? bits_of(saturate(values, -128, kLargestInt8) + kRounder) & 0xFF : Bits{};
  } else if constexpr (kType == DType::kFloat4E2M1) {
    const Vec size = saturate(from_bits(bits_of(values) & 0x7FFFFFFF), 0, kLargestFloat4);
    // Added to 2^22 times its own power of two, a float keeps one bit of its fraction.
    const Vec rounder = max(splat(1), from_bits(bits_of(size) & 0x7F800000)) * float{1 << 22};
    const Shorts half = to_float16(((size + rounder) - rounder) / kRunUnit<kType>);
    const Bits single = __builtin_convertvector(half, Bits) >> 9 | (bits_of(values) >> 28 & 8);
    const Bits each = is_number ? single : Bits{};
    codes = Bits{};
    for (int i = 0; i < kLanes; ++i) codes[i / 2] |= each[i] << i % 2 * 4;
  } else {
    const Bits half = bits_of(round_to_float8(values) / kRunUnit<kType>);
    codes = __builtin_convertvector(to_float16(from_bits(half & 0x7FFFFFFF)), Bits) >> 7;
    codes = (is_number ? codes : Bits{} + 0x7F) | (bits_of(values) >> 24 & 0x80);
  }
  return __builtin_convertvector(narrow(codes), Bytes);
}

/// Calls `body.operator()<dtype>()` for an 8-bit dtype.
template <typename Body>
[[gnu::always_inline]] inline void with_byte_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kInt8) {
    body.template operator()<DType::kInt8>();
  } else {
    body.template operator()<DType::kFloat8E4M3>();
  }
}

/// Does the same for weights, which may also be kFloat8E4M3Fnuz.
template <typename Body>
[[gnu::always_inline]] inline void with_weight_codes(DType dtype, const Body& body) {
  if (dtype == DType::kFloat8E4M3Fnuz) return body.template operator()<DType::kFloat8E4M3Fnuz>();
  with_byte_dtype(dtype, body);
}

}  // namespace latenta::cpu::LATENTA_ISA
