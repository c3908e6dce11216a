// Conversions between floats and the 8-bit dtypes, which need no fp8 arithmetic.
#pragma once

#include <bit>

#include "core/matmul.hpp"
#include "cuda/load/values.cuh"

namespace latenta::cuda {

LATENTA_DEVICE std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
LATENTA_DEVICE float from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// The upper byte of each half of a word.
LATENTA_DEVICE Floats<2> widen_upper_bytes(DType dtype, std::uint32_t word) {
  if (dtype == DType::kInt8) {
    // Beside 2^15, a float's second byte counts ones.
    const std::uint32_t biased = word ^ 0x80008000;
    return {{from_bits(0x47000000 | (biased & 0xFF00)) - 32896,
             from_bits(0x47000000 | (biased >> 16 & 0xFF00)) - 32896}};
  }
  // Under float16's four low exponent bits, e4m3 keeps its subnormals. Only NaN carries into the
  // fifth.
  const std::uint32_t moved = (word & 0x80008000) | (word >> 1 & 0x3F803F80);
  if (dtype == DType::kFloat8E4M3Fnuz) {
    // The same bits stand for half as much, and its one NaN is where -0 would be.
    const std::uint32_t nan =
        ((moved & 0xFFFF) == 0x8000 ? 0x7E00 : 0) | (moved >> 16 == 0x8000 ? 0x7E000000 : 0);
    const Floats<2> tiny = widen_pair<DType::kFloat16>(moved | nan);
    return {{128 * tiny.at[0], 128 * tiny.at[1]}};
  }
  const Floats<2> small = widen_pair<DType::kFloat16>(moved | ((moved + 0x00800080) & 0x40004000));
  return {{256 * small.at[0], 256 * small.at[1]}};
}

LATENTA_DEVICE float load_byte(DType dtype, const std::byte* address) {
  return widen_upper_bytes(dtype, static_cast<std::uint32_t>(*address) << 8).at[0];
}

/// Eight 8-bit values, times `factor`, as 16-bit ones. With a factor of 1 that is exact.
template <DType kType>
LATENTA_DEVICE Words widen_eight(DType dtype, std::uint32_t first, std::uint32_t second,
                                 float factor) {
  Words words;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const std::uint32_t word = i == 0 ? first : second;
    const Floats<2> even = widen_upper_bytes(dtype, word << 8);
    const Floats<2> odd = widen_upper_bytes(dtype, word);
    words.at[i] = round_pair<kType>(even.at[0] * factor, odd.at[0] * factor);
    words.at[i + 1] = round_pair<kType>(even.at[1] * factor, odd.at[1] * factor);
  }
  return words;
}

/// The nearest value of a grid, ties to even, saturating.
LATENTA_DEVICE float round_to(const CodeGrid& grid, float value) {
  const float size = fabsf(value) > grid.largest ? grid.largest : fabsf(value);
  // Beside 2^20 times a number's power of two, a float keeps three bits of its fraction.
  const float rounder =
      fmaxf(from_bits(bits_of(size) & grid.exponent_bits), grid.least_power) * (1 << 20);
  return copysignf((size + rounder) - rounder, value);
}

LATENTA_DEVICE float round_to_float8(float value) {
  return round_to(grid_of(DType::kFloat8E4M3), value);
}

/// To nearest, ties to even, saturating. In int8, NaN becomes 0.
LATENTA_DEVICE std::byte narrow_to(DType dtype, float value) {
  const bool is_number = value >= -kInfinity;
  if (dtype == DType::kInt8) {
    const float rounded = is_number ? rintf(fminf(fmaxf(value, -128), kLargestInt8)) : 0;
    return static_cast<std::byte>(static_cast<int>(rounded));
  }
  const std::uint32_t half = round_pair<DType::kFloat16>(round_to_float8(value) / 256, 0);
  return static_cast<std::byte>(is_number ? (half >> 8 & 0x80) | (half >> 7 & 0x7F) : 0x7F);
}

/// The largest |value(i)| in [first, end), which each kLanes neighbours find together. NaN if any
/// is: as integers, magnitudes keep their order, and NaN is the largest.
template <int kLanes = kWarp, typename Value>
LATENTA_DEVICE float largest_magnitude(int first, int end, const Value& value) {
  std::uint32_t largest = 0;
#pragma unroll 4
  for (int i = first + lane_id() % kLanes; i < end; i += kLanes)
    largest = greater(largest, bits_of(value(i)) & 0x7FFFFFFF);
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2)
    largest = greater(largest, shuffle_xor(largest, mask));
  return from_bits(largest);
}

LATENTA_DEVICE std::byte to_int8(float value, bool through_float16) {
  return narrow_to(DType::kInt8, through_float16 ? rounded_to(DType::kFloat16, value) : value);
}

/// target[i] = value(i) / scale + offset over [first, end), by a warp. A scale of 0 gives zeros.
template <typename Value>
LATENTA_DEVICE void quantise(int first, int end, const Value& value, float scale, float offset,
                             bool through_float16, TypedRow target) {
  const float divisor = scale == 0 ? kInfinity : scale;
#pragma unroll 4
  for (int i = first + lane_id(); i < end; i += kWarp) {
    const float ratio = value(i) / divisor;
    target.data[across_strips(i, target.gap)] = target.dtype == DType::kInt8
                                                    ? to_int8(ratio + offset, through_float16)
                                                    : narrow_to(target.dtype, ratio);
  }
}

}  // namespace latenta::cuda
