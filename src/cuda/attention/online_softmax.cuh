// The running state of one row's softmax.
#pragma once

#include <numbers>

#include "cuda/load/values.cuh"

namespace latenta::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// score = (query * `query`) . key * `rest`. The first factor is exact, and keeps the product from
/// overflowing unless the score does. The second is positive, so it can wait until the largest
/// product has been subtracted.
struct ScoreScale {
  float query;
  float rest;
  float rest_log2;  ///< rest * log2(e)
};

inline ScoreScale split_scale(float scale, DType dtype) {
  const float size = std::abs(scale);
  if (size == 0) return {0, 1, kLog2E};
  // float16 products cannot overflow, and scaled float16 queries could underflow.
  const bool shrink = dtype != DType::kFloat16 && std::isnormal(size) && size < 1;
  const float power = shrink ? std::ldexp(1.0F, std::ilogb(size)) : 1;
  const float rest = size / power;
  return {std::copysign(power, scale), rest,
          std::fmin(rest * kLog2E, std::numeric_limits<float>::max())};
}

/// What is subtracted before exp. A row that has seen no key must not compute -inf - -inf.
LATENTA_DEVICE float shift_for(float largest) { return largest == -kInfinity ? 0 : largest; }

/// A NaN product is passed over by `largest`, and reaches `sum` through its weight.
struct OnlineSoftmax {
  float largest = -kInfinity;  ///< Product, over all lanes that share the row
  float sum = 0;               ///< Of this lane's weights

  /// Takes in a tile's largest product. Returns the factor for what was summed before.
  LATENTA_DEVICE float advance(float of_tile, const ScoreScale& scale) {
    const float before = largest;
    largest = fmaxf(largest, of_tile);
    const float keep = fast_exp2((before - shift_for(largest)) * scale.rest_log2);
    sum *= keep;
    return keep;
  }

  /// The weight of a product, times 2^kBoost.
  template <int kBoost = 0>
  LATENTA_DEVICE float weigh(float product, const ScoreScale& scale) {
    const float weight = fast_exp2(fmaf(product - shift_for(largest), scale.rest_log2, kBoost));
    sum += weight;
    return weight;
  }
};

/// Kept apart until the end: beside a huge score, an LSE would lose the number of keys.
struct alignas(8) RowTotals {
  float largest;  ///< Score
  float sum;      ///< Of exp(score - largest); 0 in an empty row

  [[nodiscard]] LATENTA_DEVICE float lse() const {
    return sum == 0 ? -kInfinity : largest + logf(sum);
  }
};

/// An empty row is zero, whatever its weighted sum picked up from masked keys.
LATENTA_DEVICE float normalised(float weighted, float sum, float inverse) {
  return sum == 0 ? 0 : weighted * inverse;
}

}  // namespace latenta::cuda
