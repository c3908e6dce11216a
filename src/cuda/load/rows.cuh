// What one warp does to one row: an RMS norm, and a rotation.
#pragma once

#include "cuda/load/values.cuh"
#include "latenta/mla_preprocess.hpp"

namespace latenta::cuda {

struct RowNorm {
  explicit RowNorm(const RmsNorm& norm)
      : weight(norm.weight),
        bias(norm.bias),
        width(static_cast<int>(norm.weight.shape[0])),
        eps(norm.eps) {}

  /// 1 / rms(source)
  [[nodiscard]] LATENTA_DEVICE float inverse_of(TypedRow source) const {
    float squares = 0;
#pragma unroll 2
    for (int first = 8 * lane_id(); first < width; first += 8 * kWarp) {
      const Floats<8> values = load_eight(source.dtype, source.data, first, width);
#pragma unroll
      for (const float value : values.at) squares = fmaf(value, value, squares);
    }
    return 1 / sqrtf(sum_of_lanes(squares) / static_cast<float>(width) + eps);
  }

  /// Entry i of norm(source).
  [[nodiscard]] LATENTA_DEVICE float entry(TypedRow source, float inverse, int i) const {
    return fmaf(load_value(source.dtype, source.data, i) * inverse,
                load_value(weight.dtype, weight.data, i),
                bias.present ? load_value(bias.dtype, bias.data, i) : 0);
  }

  /// target = factor * norm(source)
  LATENTA_DEVICE void apply(TypedRow source, float factor, TypedRow target) const {
    const float inverse = inverse_of(source);
    for (int first = 8 * lane_id(); first < width; first += 8 * kWarp) {
      Floats<8> values = load_eight(source.dtype, source.data, first, width);
      const Floats<8> gains = load_eight(weight.dtype, weight.data, first, width);
      const Floats<8> shifts =
          bias.present ? load_eight(bias.dtype, bias.data, first, width) : Floats<8>{};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values.at[i] = fmaf(values.at[i] * inverse, gains.at[i], shifts.at[i]) * factor;
      store_eight(target.dtype, target.at(first), 0, width - first, values);
    }
  }

  Strided weight;
  Strided bias;
  int width;
  float eps;
};

/// target = factor * source
LATENTA_DEVICE void scale_row(TypedRow source, int width, float factor, TypedRow target) {
  for (int first = 8 * lane_id(); first < width; first += 8 * kWarp) {
    Floats<8> values = load_eight(source.dtype, source.data, first, width);
#pragma unroll
    for (float& value : values.at) value *= factor;
    store_eight(target.dtype, target.at(first), 0, width - first, values);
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
    store_value(target.dtype, target.at(store_halves ? i : 2 * i), 0, a * factor);
    store_value(target.dtype, target.at(store_halves ? pairs + i : 2 * i + 1), 0, b * factor);
  }
}

/// The same for halves, with a cosine and a sine for each channel.
LATENTA_DEVICE void turn_channels(TypedRow source, TypedRow cos_sin, int width, float factor,
                                  TypedRow target) {
  const auto entry = [](TypedRow row, int i) { return load_value(row.dtype, row.data, i); };
  for (int i = lane_id(); i < width; i += kWarp) {
    const float other =
        2 * i < width ? -entry(source, i + width / 2) : entry(source, i - width / 2);
    const float turned =
        fmaf(other, entry(cos_sin, width + i), entry(source, i) * entry(cos_sin, i));
    store_value(target.dtype, target.at(i), 0, turned * factor);
  }
}

}  // namespace latenta::cuda
