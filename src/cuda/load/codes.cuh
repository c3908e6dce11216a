// Widens runs of 16 codes to 16-bit values, exactly, in about two instructions for each.
#pragma once

#include "cuda/load/values.cuh"

namespace latenta::cuda {

constexpr std::uint32_t twice(std::uint32_t half) { return half * 0x10001; }

template <DType kType>
LATENTA_DEVICE std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs<kType>(a, b, twice(0x8000));
}

/// Puts two neighbouring bytes of a word into its halves, each extended by its sign.
LATENTA_DEVICE std::uint32_t spread_bytes(std::uint32_t word, bool upper) {
  return pick_bytes(word, 0, upper ? 0xB3A2 : 0x9180);
}

/// Returns the e4m3 codes of the four e2m1 codes in the low half of a word.
LATENTA_DEVICE std::uint32_t float4_as_float8(std::uint32_t nibbles) {
  constexpr std::uint32_t kSigns = 0x80808080;
  const std::uint32_t sizes = pick_bytes(0x3C383000, 0x4C484440, nibbles & 0x7777);
  return sizes | (pick_bytes(kSigns, kSigns, nibbles) << 1 & kSigns);
}

/// kStorage is int8 or e4m3, with 16 bytes for a run, or e2m1, with the first 8.
template <DType kType, DType kStorage>
class CodeRun {
 public:
  LATENTA_DEVICE explicit CodeRun(const Words& stored) : codes_(stored) {
    if constexpr (kStorage == DType::kFloat4E2M1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) codes_.at[i] = float4_as_float8(stored.at[i / 2] >> i % 2 * 16);
    } else if constexpr (kStorage == DType::kFloat8E4M3) {
      // Only NaN carries into its sign. It makes the whole run NaN.
      std::uint32_t carries = 0;
#pragma unroll
      for (const std::uint32_t word : stored.at) carries |= (word & 0x7F7F7F7F) + 0x01010101;
      if ((carries & 0x80808080) != 0) unit_ = ~0U;
    }
  }

  /// Returns the first eight values, or the `later` eight.
  [[nodiscard]] LATENTA_DEVICE Words eight(bool later) const {
    const std::uint32_t first = later ? codes_.at[2] : codes_.at[0];
    const std::uint32_t second = later ? codes_.at[3] : codes_.at[1];
    return {{pair(spread_bytes(first, false)), pair(spread_bytes(first, true)),
             pair(spread_bytes(second, false)), pair(spread_bytes(second, true))}};
  }

 private:
  static constexpr bool kBFloat16 = kType == DType::kBFloat16;

  [[nodiscard]] LATENTA_DEVICE std::uint32_t pair(std::uint32_t bytes) const {
    if constexpr (kStorage != DType::kInt8) {
      // Under the low bits of a wider exponent, e4m3 keeps its subnormals.
      return multiply_pairs<kType>(
          kBFloat16 ? bytes << 4 & twice(0x87F0) : bytes << 7 & twice(0xBF80), unit_);
    } else if constexpr (kBFloat16) {
      // 128 plus the low seven bits, minus 128 or 256.
      return fma_pairs<kType>((bytes & twice(0x7F)) | twice(0x4300), twice(0x3F80),
                              (bytes & twice(0x80)) | twice(0xC300));
    } else {
      // 1152 plus the code, minus 1152.
      return fma_pairs<kType>((bytes & twice(0xFF)) ^ twice(0x6480), twice(0x3C00), twice(0xE480));
    }
  }

  Words codes_;
  std::uint32_t unit_ = twice(kBFloat16 ? 0x7B80 : 0x5C00);  ///< 2^120, or 2^8
};

}  // namespace latenta::cuda
