#include "cpu/blocks/online_softmax.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/blocks/rows.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Scales and masks one vector of rows in place, pads it to an even number of keys, and returns
/// each row's largest score. A NaN is passed over here, and reaches the sum through exp.
template <bool kMasked>
Vec scale_and_mask(const Scores scores, Index row) {
  float* column = scores.values + row;
  const Vec hidden = splat(kMinusInfinity);
  const Mask* mask = scores.mask;
  const Vec begin = mask == nullptr ? Vec{} : load(&mask->begin[row]);
  const Vec end = mask == nullptr ? splat(static_cast<float>(scores.keys)) : load(&mask->end[row]);
  std::array<Vec, 2> largest{hidden, hidden};
  Vec key{};
  for (Index j = 0; j < scores.keys; j += 2) {
#pragma GCC unroll 2
    for (Vec& so_far : largest) {
      Vec score = load(column) * scores.scale;
      if constexpr (kMasked) score = ((key >= begin) & (key < end)) ? score : hidden;
      store(column, score);
      so_far = max(score, so_far);
      column += scores.pitch;
      key += 1;
    }
  }
  return max(largest[0], largest[1]);
}

struct Sums {
  Vec exact{};
  Vec rounded{};
};

template <Format kFormat>
Sums exponentiate(const Scores scores, Index row, Vec shift) {
  float* column = scores.values + row;
  Sums sums;
  for (Index j = 0; j < scores.keys; j += 2) {
    Vec even = exp_nonpositive(load(column + j * scores.pitch) - shift);
    Vec odd = exp_nonpositive(load(column + (j + 1) * scores.pitch) - shift);
    sums.exact += even + odd;
    if constexpr (kFormat == Format::kFloat) {
      store(column + j * scores.pitch, even);
      store(column + (j + 1) * scores.pitch, odd);
    } else {
      even = round_to_bfloat16(even);
      odd = round_to_bfloat16(odd);
      sums.rounded += even + odd;
      store(column + j / 2 * scores.pitch, make_pair(even, odd));
    }
  }
  if constexpr (kFormat == Format::kFloat) sums.rounded = sums.exact;
  return sums;
}

}  // namespace

void update_softmax(const Scores& scores, Format format, const State& state, Index first_row,
                    float* rescale) {
  const bool masked = scores.mask != nullptr || scores.keys % 2 != 0;
  for (Index row = 0; row < scores.rows; row += kLanes) {
    const Index at = first_row + row;
    const Vec old_max = load(state.max + at);
    const Vec new_max = max(
        masked ? scale_and_mask<true>(scores, row) : scale_and_mask<false>(scores, row), old_max);
    // A row that has seen no key yet must not compute -inf - -inf.
    const Vec shift = new_max == kMinusInfinity ? Vec{} : new_max;
    const Vec keep = exp_nonpositive(old_max - shift);
    const Sums sums = format == Format::kFloat ? exponentiate<Format::kFloat>(scores, row, shift)
                                               : exponentiate<kBFloat16Format>(scores, row, shift);
    store(state.max + at, new_max);
    store(state.sum + at, fma(load(state.sum + at), keep, sums.exact));
    store(state.weight + at, fma(load(state.weight + at), keep, sums.rounded));
    store(rescale + row, keep);
  }
}

// The extra line in the pitch keeps the rows of a register tile in different cache sets.
State::State(Arena& arena, const StateShape& shape)
    : width(shape.width),
      pitch(round_up(shape.width, 32) + 16),
      out(arena.take<float>(shape.rows * pitch)),
      max(arena.take<float>(shape.rows)),
      sum(arena.take<float>(shape.rows)),
      weight(arena.take<float>(shape.rows)) {}

void State::clear(Index rows) const {
  for (Index row = 0; row < rows; row += kLanes) {
    store(max + row, splat(kMinusInfinity));
    store(sum + row, Vec{});
    store(weight + row, Vec{});
  }
}

void State::merge(Index row, const State& other) const {
  if (other.sum[row] == 0) return;
  float* to = out + row * pitch;
  const float* from = other.out + row * pitch;
  if (sum[row] == 0) std::memset(to, 0, pitch * sizeof(float));
  const bool larger = max[row] >= other.max[row];
  const float smaller = std::exp(-std::abs(max[row] - other.max[row]));
  const float mine = larger ? 1 : smaller;
  const float theirs = larger ? smaller : 1;
  if (!larger) max[row] = other.max[row];
  sum[row] = mine * sum[row] + theirs * other.sum[row];
  weight[row] = mine * weight[row] + theirs * other.weight[row];
  for (Index i = 0, end = width; i < end; i += kLanes) {
    store(to + i, fma(load(to + i), splat(mine), load(from + i) * theirs));
  }
}

float State::finish(Index row, float sink, DType dtype, std::byte* target) const {
  float* values = out + row * pitch;
  if (sum[row] == 0) {
    std::memset(values, 0, pitch * sizeof(float));
    store_row(values, width, 1, dtype, target);
    return kMinusInfinity;
  }
  // Dividing by the rounded probabilities cancels what their errors have in common.
  store_row(values, width,
            std::isnan(sum[row]) ? sum[row] : 1 / (weight[row] + std::exp(sink - max[row])), dtype,
            target);
  return max[row] + std::log(sum[row]);
}

}  // namespace latenta::cpu::LATENTA_ISA
