// The rules of ggml's q8_0 and q4_0, in which a block of 32 channels shares a float16 scale.
#pragma once

#include "core/matmul.hpp"

namespace latenta {

inline constexpr Index kBlock = 32;

/// As ggml stores a block, its scale comes first and its codes follow.
inline constexpr Index kScaleBytes = 2;

constexpr Index block_bytes(DType codes) {
  return kScaleBytes + (codes == DType::kInt4 ? kBlock / 2 : kBlock);
}

/// An int4 code is its nibble minus this.
inline constexpr int kNibbleOffset = 8;

/// Chooses a block's scale and codes. The codes come from the scale before it is rounded to
/// float16.
class BlockCoder {
 public:
  /// `value(i)` returns channel i of the block. If any is NaN, so is the scale.
  template <typename Value>
  constexpr BlockCoder(DType storage, const Value& value) {
    float extreme = 0;
    float largest = 0;
    for (int i = 0; i < kBlock; ++i) {
      const float own = value(i);
      const float size = own < 0 ? -own : own;
      if (size <= largest || !(largest >= 0)) continue;
      extreme = own;
      largest = size;
    }
    scale_ = storage == DType::kInt4 ? extreme / -kNibbleOffset : largest / kLargestInt8;
    inverse_ = scale_ == 0 ? 0 : 1 / scale_;
  }

  [[nodiscard]] constexpr float scale() const { return scale_; }

  /// Rounds to nearest, with ties away from zero.
  [[nodiscard]] constexpr std::byte int8_of(float value) const {
    const int halves = static_cast<int>(2 * ratio_of(value, -kLargestInt8, kLargestInt8));
    return static_cast<std::byte>(halves - halves / 2);
  }

  /// Returns the byte of two int4 codes. They are rounded to nearest, with ties upwards.
  [[nodiscard]] constexpr std::byte nibbles_of(float low, float high) const {
    return static_cast<std::byte>(nibble_of(low) | nibble_of(high) << 4);
  }

 private:
  /// Saturates, and makes NaN 0.
  [[nodiscard]] constexpr float ratio_of(float value, float lowest, float highest) const {
    const float ratio = value * inverse_;
    if (ratio >= lowest) return ratio < highest ? ratio : highest;
    return ratio < lowest ? lowest : 0;
  }

  [[nodiscard]] constexpr int nibble_of(float value) const {
    constexpr float kOffset = kNibbleOffset + 0.5F;
    return static_cast<int>(ratio_of(value, -kNibbleOffset, kNibbleOffset - 1) + kOffset);
  }

  float scale_ = 0;
  float inverse_ = 0;
};

}  // namespace latenta
