#include "cpu/attention/online_softmax.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/load/rows.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Says which keys the lanes of a vector of scores see, and which key each lane holds.
struct LaneKeys {
  Vec begin;
  Vec end;
  Vec first;
  float step;  ///< From one vector to the next
};

/// The vectors that hold one set of rows. Their count is even.
struct Column {
  float* values;
  Index pitch;
  Index count;
};

/// Returns each lane's largest scaled score. A NaN is passed over here, and reaches the sum
/// through exp.
Vec largest_of(const Column column, float scale) {
  std::array<Vec, 2> largest{splat(kMinusInfinity), splat(kMinusInfinity)};
  for (Index j = 0; j < column.count; j += 2) {
#pragma GCC unroll 2
    for (Index i = 0; i < 2; ++i)
      largest[i] = max(load(column.values + (j + i) * column.pitch) * scale, largest[i]);
  }
  return max(largest[0], largest[1]);
}

/// Scales in place, and hides what a lane does not see.
void scale_and_mask(const Column column, float scale, const LaneKeys keys) {
  Vec key = keys.first;
  for (Index j = 0; j < column.count; ++j, key += keys.step) {
    float* at = column.values + j * column.pitch;
    store(at, ((key >= keys.begin) & (key < keys.end)) ? load(at) * scale : splat(kMinusInfinity));
  }
}

struct Sums {
  Vec exact{};
  Vec rounded{};
};

template <Probabilities kForm>
Sums exponentiate(const Column column, float scale, Vec shift) {
  constexpr auto kExp = kForm == Probabilities::kExact ? exp_nonpositive : quick_exp_nonpositive;
  Sums sums;
  for (Index j = 0; j < column.count; j += 2) {
    float* at = column.values + j * column.pitch;
    const Vec even = kExp(load(at) * scale - shift);
    const Vec odd = kExp(load(at + column.pitch) * scale - shift);
    sums.exact += even + odd;
    if constexpr (kForm != Probabilities::kPairs) {
      store(at, even);
      store(at + column.pitch, odd);
    } else {
      const Vec pairs = round_sum_terms(even, odd);
      sums.rounded += first_of_pair(pairs) + second_of_pair(pairs);
      store(column.values + j / 2 * column.pitch, pairs);
    }
  }
  if constexpr (kForm != Probabilities::kPairs) sums.rounded = sums.exact;
  return sums;
}

/// Adds a tile to one vector of the state's rows. `probabilities(shift)` returns their sums.
template <typename SumsFor>
void update_rows(const State& state, Index at, Vec largest, float* rescale,
                 const SumsFor& probabilities) {
  const Vec old_max = load(state.max + at);
  const Vec new_max = max(largest, old_max);
  // A row that has seen no key yet must not compute -inf - -inf.
  const Vec shift = new_max == kMinusInfinity ? Vec{} : new_max;
  const Vec keep = exp_nonpositive(old_max - shift);
  const Sums sums = probabilities(shift);
  store(state.max + at, new_max);
  store(state.sum + at, fma(load(state.sum + at), keep, sums.exact));
  store(state.weight + at, fma(load(state.weight + at), keep, sums.rounded));
  store(rescale, keep);
}

/// Lane i belongs to row i % pitch, in the scores and in the state alike.
template <Probabilities kForm>
void update_few_rows(const Scores& scores, const State& state, Index first_row, float* rescale) {
  const Index pitch = scores.pitch;
  const Index together = kLanes / pitch;
  const Column column{scores.values, kLanes, round_up(ceil_div(scores.keys, together), 2)};
  LaneKeys keys{Vec{}, splat(static_cast<float>(scores.keys)), Vec{}, static_cast<float>(together)};
  for (int lane = 0; lane < kLanes; ++lane) {
    keys.first[lane] = static_cast<float>(lane >> std::countr_zero(static_cast<unsigned>(pitch)));
    if (scores.mask == nullptr) continue;
    keys.begin[lane] = scores.mask->begin[lane & (pitch - 1)];
    keys.end[lane] = scores.mask->end[lane & (pitch - 1)];
  }
  scale_and_mask(column, scores.scale, keys);
  update_rows(state, first_row, joined(largest_of(column, 1), pitch, max), rescale, [&](Vec shift) {
    constexpr bool kPairs = kForm == Probabilities::kPairs;
    Sums sums = exponentiate<(kPairs ? Probabilities::kToBeRounded : kForm)>(column, 1, shift);
    if constexpr (kPairs) {
      // Each key makes a pair with the next; those of the odd keys are not used.
      sums.rounded = Vec{};
      for (float* at = column.values; at < column.values + column.count * kLanes; at += kLanes) {
        const Vec pairs = round_sum_terms(load(at), load(at + pitch));
        sums.rounded += first_of_pair(pairs);
        store(at, pairs);
      }
    }
    return Sums{joined(sums.exact, pitch, std::plus()), joined(sums.rounded, pitch, std::plus())};
  });
}

/// Each vector holds one key's scores for kLanes rows.
template <Probabilities kForm>
void update_many_rows(const Scores& scores, const State& state, Index first_row, float* rescale) {
  const Mask* mask = scores.mask;
  const bool masked = mask != nullptr || scores.keys % 2 != 0;
  const float scale = masked ? 1 : scores.scale;
  for (Index row = 0; row < scores.rows; row += kLanes) {
    const Column column{scores.values + row, scores.pitch, round_up(scores.keys, 2)};
    if (masked) {
      const Vec all = splat(static_cast<float>(scores.keys));
      scale_and_mask(column, scores.scale,
                     {mask == nullptr ? Vec{} : load(&mask->begin[row]),
                      mask == nullptr ? all : load(&mask->end[row]), Vec{}, 1});
    }
    update_rows(state, first_row + row, largest_of(column, scale), rescale + row,
                [&](Vec shift) { return exponentiate<kForm>(column, scale, shift); });
  }
}

/// Returns a bit for each of at most 32 bytes, which is set unless that byte is zero.
std::uint32_t bits_for(const std::byte* bytes, Index count) {
  constexpr std::uint64_t kLow = 0x7F7F7F7F7F7F7F7F;
  std::uint32_t bits = 0;
  for (Index i = 0; i < count; i += 8) {
    const auto eight = load_first<std::uint64_t>(bytes + i, count - i);
    const std::uint64_t highest = (((eight & kLow) + kLow) | eight) & ~kLow;
    bits |= static_cast<std::uint32_t>(highest * 0x0002040810204081 >> 56) << i;
  }
  return bits;
}

}  // namespace

void hide_scores(Scores& scores, const std::byte* const* hide, Index first_key) {
  constexpr Index kKeys = 32;
  const float scale = std::exchange(scores.scale, 1);
  const Index pitch = scores.pitch;
  for (Index row = 0; row < scores.rows; row += kLanes) {
    for (Index first = 0; first < scores.keys; first += kKeys) {
      const Index count = std::min(kKeys, scores.keys - first);
      Bits hidden{};
      for (Index i = 0; i < std::min<Index>(kLanes, scores.rows - row); ++i) {
        const bool as_before = i > 0 && hide[row + i] == hide[row + i - 1];
        hidden[i] = as_before ? hidden[i - 1] : bits_for(hide[row + i] + first_key + first, count);
      }
      float* at = scores.values + first * pitch + row;
      for (Index j = 0; j < count; ++j, at += pitch, hidden >>= 1) {
        const Vec kept = load_first<Vec>(at, 4 * pitch) * scale;
        store_first(at, (hidden & 1) != 0 ? splat(kMinusInfinity) : kept, 4 * pitch);
      }
    }
  }
}

template <Probabilities kForm>
void update_softmax(const Scores& scores, const State& state, Index first_row, float* rescale) {
  if (scores.pitch < kLanes) return update_few_rows<kForm>(scores, state, first_row, rescale);
  update_many_rows<kForm>(scores, state, first_row, rescale);
}

template void update_softmax<Probabilities::kExact>(const Scores&, const State&, Index, float*);
#ifdef LATENTA_BFLOAT16_DOT
template void update_softmax<Probabilities::kToBeRounded>(const Scores&, const State&, Index,
                                                          float*);
template void update_softmax<Probabilities::kPairs>(const Scores&, const State&, Index, float*);
#endif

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
