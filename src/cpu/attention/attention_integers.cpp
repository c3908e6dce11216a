// AttentionBlock's two products over an int8 cache, with queries and probabilities rounded to int8.
#include <algorithm>
#include <array>

#include "cpu/attention/attention_block.hpp"
#include "cpu/load/quantise.hpp"
#include "cpu/matmul/microkernel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Whether a product's sums exceed the true ones by kWeightOffset times the sum of their row of A.
constexpr bool kHasSurplus = kWeightOffset != 0 && !kHasMatrixUnit;

constexpr Index kRunWords = kIntegerRun / kIntegersPerWord;

Vec sums_as_floats(const float* sums, std::uint32_t surplus) {
  using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));
  return __builtin_convertvector(std::bit_cast<Signed>(load<Bits>(sums) - surplus), Vec);
}

std::array<std::uint32_t, kRowGroup> surpluses_of(const float* a, Index rows) {
  std::array<std::uint32_t, kRowGroup> surpluses{};
  for (Index row = 0; kHasSurplus && row < rows; row += 4) {
    std::array<Vec, 4> four{};
    for (Index i = 0; i < 4; ++i) {
      for (Index word = 0; word < kRunWords; word += kLanes) {
        four[i] =
            multiply_add<Format::kIntegers>(load(a + (row + i) * kRowPitch + word), Vec{}, four[i]);
      }
    }
    const Vec sums =
        sum_groups<1>(four, [](Vec x, Vec y) { return add_sums(Format::kIntegers, x, y); });
    std::memcpy(&surpluses[row], &sums, 4 * sizeof(float));
  }
  return surpluses;
}

/// What one unit of each row's codes stands for, and the surplus of its sums.
struct Units {
  std::array<float, kMaxBlockRows> step;
  std::array<std::uint32_t, kMaxBlockRows> surplus;
};

/// Rounds probabilities [key][pitch] times each key's factor, for one vector of rows, to a
/// row-major A. A row's largest becomes 127.
void round_weights(const float* probabilities, Index pitch, std::span<const float> factors,
                   Index row, float* a, Units& units) {
  constexpr int kBits = 32 / kIntegersPerWord;
  constexpr float kRounder = 3 << 22;
  const Index keys = std::ssize(factors);
  // As integers, magnitudes keep their order, and NaN is the largest. The floor keeps steps normal.
  Bits largest = bits_of(splat(0x1p-100F));
  for (Index key = 0; key < keys; ++key) {
    const Bits size = bits_of(load(probabilities + key * pitch) * factors[key]) & 0x7FFFFFFF;
    largest = size > largest ? size : largest;
  }
  const Vec inverse = kLargestInt8 / from_bits(largest);
  Vec surplus{};
  for (Index first = 0; first < keys; first += Index{kLanes} * kIntegersPerWord) {
    std::array<Vec, kLanes> square{};
    for (Index word = 0, key = first; word < kLanes && key < keys; ++word) {
      Bits codes{};
#pragma GCC unroll 4
      for (int i = 0; i < kIntegersPerWord; ++i, ++key) {
        if (key >= keys) continue;
        const Vec weight = load(probabilities + key * pitch) * factors[key];
        codes |= (bits_of(fma(weight, inverse, splat(kRounder))) & ((1U << kBits) - 1))
                 << i * kBits;
      }
      square[word] = from_bits(codes);
      if (kHasSurplus) surplus = multiply_add<Format::kIntegers>(square[word], Vec{}, surplus);
    }
    transpose(square);
    for (Index i = 0; i < kLanes; ++i)
      store(a + (row + i) * kRowPitch + first / kIntegersPerWord, square[i]);
  }
  store(&units.step[row], from_bits(largest) / kLargestInt8);
  store(&units.surplus[row], surplus);
}

std::array<float, kKeyTile> factors_of(const Source& run) {
  std::array<float, kKeyTile> factors{};
  for (Index key = 0, place = run.first_scale(); key < run.count; ++key)
    factors[key] = run.factor_of(key, place);
  return factors;
}

}  // namespace

void AttentionBlock::round_queries(const Panel& panel, float power) {
  const std::byte* const* queries = &rows_->values[0][panel.first_row];
  std::array<std::array<std::byte, kIntegerRun>, kPanel> codes;
  std::array<const std::byte*, kPanel> rows{};
  Prefetcher nothing;
  for (Index run = 0; run < shape_.value_width / kIntegerRun; ++run) {
    float* steps = query_steps_ + run * shape_.rows + panel.first_row;
    std::fill_n(steps, panel.pitch, 0);
    for (Index row = 0; row < panel.rows; ++row) {
      if (shape_.coded_queries) {
        steps[row] = power * read<float>(rows_->scale[panel.first_row + row]);
        rows[row] = queries[row] + run * kIntegerRun;
        continue;
      }
      const std::byte* values = queries[row] + run * kIntegerRun * size_of(shape_.dtype);
      steps[row] = power * round_to_int8(shape_.dtype, values, kIntegerRun, codes[row].data());
      rows[row] = codes[row].data();
    }
    load_columns(Format::kIntegers, {DType::kInt8, rows.data(), panel.rows, 0, kIntegerRun},
                 panel.queries + run * kRunWords * panel.pitch, panel.pitch, nothing);
  }
}

void AttentionBlock::score_integers(const KeyRows& stored, Index keys, Prefetcher& ahead) {
  for (Index run = 0; run < shape_.value_width / kIntegerRun; ++run) {
    const Source codes{DType::kInt8, stored.value.data(), keys, run * kIntegerRun, kIntegerRun,
                       {},           shape_.gap};
    const std::array<float, kKeyTile> factors = factors_of(stored_as(stored, codes));
    for (Index key = 0; key < keys; key += kRowGroup) {
      const Index count = std::min(kRowGroup, keys - key);
      load_rows(Format::kIntegers, room_.plain(codes.with_rows(key, count), ahead), operand_,
                kRowPitch, ahead);
      const std::array<std::uint32_t, kRowGroup> surpluses = surpluses_of(operand_, count);
      for (const Panel& panel : panels()) {
        const Index seen = std::min(count, panel.keys - key);
        if (seen <= 0) continue;
        multiply(Product{.format = Format::kIntegers,
                         .rows = seen,
                         .columns = panel.rows,
                         .depth = kRunWords,
                         .a = operand_,
                         .b = panel.queries + run * kRunWords * panel.pitch,
                         .b_pitch = panel.pitch,
                         .c = sums_,
                         .c_pitch = kPanel,
                         .accumulate = false},
                 ahead);
        for (Index row = 0; row < panel.rows; row += kLanes) {
          const Vec steps = load(query_steps_ + run * shape_.rows + panel.first_row + row);
          const float* sums = sums_ + row;
          float* scores = panel.scores + key * panel.pitch + row;
          for (Index j = 0; j < seen; ++j, sums += kPanel, scores += panel.pitch) {
            store(scores, fma(sums_as_floats(sums, surpluses[j]), steps * factors[key + j],
                              run > 0 ? load(scores) : Vec{}));
          }
        }
      }
    }
  }
}

void AttentionBlock::accumulate_integers(const KeyRows& stored, Index keys, const State& state,
                                         bool first, Prefetcher& ahead) {
  Units units;
  const Index out_pitch = state.pitch;
  for (Index value = 0; value < shape_.value_width; value += kPanel) {
    const Source codes{DType::kInt8, stored.value.data(), keys, value, kPanel, {}, shape_.gap};
    if (const Source scaled = stored_as(stored, codes); value % scaled.scales.group == 0) {
      const std::array<float, kKeyTile> factors = factors_of(scaled);
      for (const Panel& panel : panels()) {
        for (Index row = 0; row < panel.rows; row += kLanes) {
          round_weights(panel.scores + row, panel.pitch, std::span(factors).first(panel.keys),
                        panel.first_row + row, terms_, units);
        }
      }
    }
    load_panel(Format::kIntegers, room_.plain(codes, ahead), operand_, ahead);
    for (const Panel& panel : panels()) {
      if (panel.keys == 0) continue;
      multiply(Product{.format = Format::kIntegers,
                       .rows = panel.rows,
                       .columns = kPanel,
                       .depth = words_for(Format::kIntegers, panel.keys),
                       .a = terms_ + panel.first_row * kRowPitch,
                       .b = operand_,
                       .b_pitch = kPanel,
                       .c = sums_,
                       .c_pitch = kPanel,
                       .accumulate = false},
               ahead);
      const float* sums = sums_;
      float* out = state.out + panel.first_row * out_pitch + value;
      for (Index row = panel.first_row; row < panel.first_row + panel.rows; ++row) {
        const Vec keep = splat(rescale_[row]);
        const Vec step = splat(units.step[row]);
        const std::uint32_t surplus = units.surplus[row];
#pragma GCC unroll 4
        for (Index i = 0; i < kPanel; i += kLanes) {
          const Vec more = sums_as_floats(sums + i, surplus) * step;
          store(out + i, first ? more : fma(load(out + i), keep, more));
        }
        sums += kPanel;
        out += out_pitch;
      }
    }
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
