// What one warp does to one row: an RMS norm, and a rotation.
#pragma once

#include "cuda/blocks/values.cuh"
#include "latenta/mla_preprocess.hpp"

namespace latenta::cuda {

struct RowNorm {
  explicit RowNorm(const RmsNorm& norm)
      : weight(norm.weight),
        bias(norm.bias),
        width(static_cast<int>(norm.weight.shape[0])),
        eps(norm.eps) {}

  /// 1 / rms(source), from float32.
  [[nodiscard]] LATENTA_DEVICE float inverse_of(const std::byte* source) const {
    float squares = 0;
#pragma unroll 2
    for (int first = 8 * lane_id(); first < width; first += 8 * kWarp) {
      const Floats<8> values = load_eight(DType::kFloat32, source, first, width);
#pragma unroll
      for (const float value : values.at) squares = fmaf(value, value, squares);
    }
    return 1 / sqrtf(sum_of_lanes(squares) / static_cast<float>(width) + eps);
  }

  /// Entry i of norm(source).
  [[nodiscard]] LATENTA_DEVICE float entry(const std::byte* source, float inverse, int i) const {
    return fmaf(load_value(DType::kFloat32, source, i) * inverse,
                load_value(weight.dtype, weight.data, i),
                bias.present ? load_value(bias.dtype, bias.data, i) : 0);
  }

  /// target = factor * norm(source)
  LATENTA_DEVICE void apply(const std::byte* source, float factor, DType dtype,
                            std::byte* target) const {
    const float inverse = inverse_of(source);
    for (int first = 8 * lane_id(); first < width; first += 8 * kWarp) {
      Floats<8> values = load_eight(DType::kFloat32, source, first, width);
      const Floats<8> gains = load_eight(weight.dtype, weight.data, first, width);
      const Floats<8> shifts =
          bias.present ? load_eight(bias.dtype, bias.data, first, width) : Floats<8>{};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values.at[i] = fmaf(values.at[i] * inverse, gains.at[i], shifts.at[i]) * factor;
      store_eight(dtype, target, first, width, values);
    }
  }

  Strided weight;
  Strided bias;
  int width;
  float eps;
};

struct TypedRow {
  DType dtype;
  std::byte* data;
};

/// target = factor * source
LATENTA_DEVICE void scale_row(TypedRow source, int width, float factor, TypedRow target) {
  for (int first = 8 * lane_id(); first < width; first += 8 * kWarp) {
    Floats<8> values = load_eight(source.dtype, source.data, first, width);
#pragma unroll
    for (float& value : values.at) value *= factor;
    store_eight(target.dtype, target.data, first, width, values);
  }
}

LATENTA_DEVICE void turn(float& a, float& b, float cos, float sin) {
  const float first = fmaf(-b, sin, a * cos);
  b = fmaf(a, sin, b * cos);
  a = first;
}

/// target = factor * rotated source. `cos_sin` has width / 2 of each.
LATENTA_DEVICE void rotate_row(Pairing pairing, TypedRow source, TypedRow cos_sin, int width,
                               float factor, TypedRow target) {
  const int pairs = width / 2;
  const bool read_halves = pairing == Pairing::kHalves;
  const bool store_halves = pairing != Pairing::kAdjacent;
  for (int i = lane_id(); i < pairs; i += kWarp) {
    float a = load_value(source.dtype, source.data, read_halves ? i : 2 * i);
    float b = load_value(source.dtype, source.data, read_halves ? pairs + i : 2 * i + 1);
    turn(a, b, load_value(cos_sin.dtype, cos_sin.data, i),
         load_value(cos_sin.dtype, cos_sin.data, pairs + i));
    store_value(target.dtype, target.data, store_halves ? i : 2 * i, a * factor);
    store_value(target.dtype, target.data, store_halves ? pairs + i : 2 * i + 1, b * factor);
  }
}

}  // namespace latenta::cuda
