// Stands in for an engine's own tensors. latenta only views memory, and owns none.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <latenta/tensor.hpp>
#include <numeric>
#include <random>
#include <vector>

using Index = std::int64_t;
using latenta::TensorView;

inline float& at(const TensorView& view, Index i, Index j) {
  return *reinterpret_cast<float*>(view.at(i, j));
}

class Tensors {
 public:
  TensorView filled(std::initializer_list<Index> shape, float value = 0) {
    TensorView view = TensorView::dense(nullptr, latenta::DType::kFloat32, shape);
    view.data = floats_.emplace_back(view.size(), value).data();
    return view;
  }

  TensorView random(std::initializer_list<Index> shape, float spread = 0.07F) {
    const TensorView view = filled(shape);
    std::minstd_rand generator(floats_.size());
    std::normal_distribution<float> normal(0, spread);
    std::ranges::generate(floats_.back(), [&] { return normal(generator); });
    return view;
  }

  TensorView indices(std::vector<Index> values) {
    const std::vector<Index>& kept = indices_.emplace_back(std::move(values));
    return TensorView::dense(kept.data(), latenta::DType::kInt64, {std::ssize(kept)});
  }

  TensorView counting(Index first, Index count) {
    std::vector<Index> values(count);
    std::iota(values.begin(), values.end(), first);
    return indices(std::move(values));
  }

  /// For each position, width / 2 cosines and then as many sines.
  TensorView rope_table(Index positions, Index width) {
    const TensorView table = filled({positions, width});
    for (Index t = 0; t < positions; ++t) {
      for (Index i = 0; i < width / 2; ++i) {
        const float exponent = -2 * static_cast<float>(i) / static_cast<float>(width);
        const float angle = static_cast<float>(t) * std::pow(1e4F, exponent);
        at(table, t, i) = std::cos(angle);
        at(table, t, width / 2 + i) = std::sin(angle);
      }
    }
    return table;
  }

 private:
  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<Index>> indices_;
};
