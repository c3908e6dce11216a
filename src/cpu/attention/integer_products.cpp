// The scorer and the accumulator for int8 rows, which round the queries and the probabilities to
// int8 too.
#include <algorithm>
#include <array>

#include "cpu/attention/accumulators.hpp"
#include "cpu/attention/scorers.hpp"
#include "cpu/load/quantise.hpp"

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

/// For each row: the value that its code 1 stands for, and the surplus of its sums.
struct Units {
  std::array<float, kMaxBlockRows> step;
  std::array<std::uint32_t, kMaxBlockRows> surplus;
};

/// Rounds probabilities [key][pitch] times each key's factor, for one vector of rows, to a
/// row-major A. A row's largest becomes 127.
void round_probabilities(const float* probabilities, Index pitch, std::span<const float> factors,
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
        const Vec scaled = load(probabilities + key * pitch) * factors[key];
        codes |= (bits_of(fma(scaled, inverse, splat(kRounder))) & ((1U << kBits) - 1))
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

/// Returns the codes without their scales, which the tile loader would otherwise apply.
Source bare_codes(Source source) {
  source.scales = {};
  return source;
}

/// Returns the queries' codes for one run, and sets what their code 1 stands for.
using RunOfCodes = const std::byte*(const Block& block, Index row, Index run, std::byte* buffer,
                                    float& step);

const std::byte* stored_run(const Block& block, Index row, Index run, std::byte* /*buffer*/,
                            float& step) {
  step = read<float>(block.rows->scale[row]);
  return block.rows->values[0][row] + run * kIntegerRun;
}

const std::byte* rounded_run(const Block& block, Index row, Index run, std::byte* buffer,
                             float& step) {
  const DType dtype = block.shape.query_dtype;
  step = round_to_int8(dtype, block.rows->values[0][row] + run * kIntegerRun * size_of(dtype),
                       kIntegerRun, buffer);
  return buffer;
}

/// Takes the first span, in runs of kIntegerRun channels that each have their own scales.
class IntegerScorer final : public Scorer {
 public:
  [[nodiscard]] Index load_queries(const Block& block, QuerySpan /*span*/,
                                   float power) const override {
    RunOfCodes* const codes_of = block.shape.coded_queries ? stored_run : rounded_run;
    const Index runs = block.shape.key_widths[0] / kIntegerRun;
    std::array<std::array<std::byte, kIntegerRun>, kBandRows> buffers;
    std::array<const std::byte*, kBandRows> rows{};
    Prefetcher nothing;
    for (const Band& band : block.bands) {
      for (Index run = 0; run < runs; ++run) {
        float* steps = steps_of(block, band, run);
        std::fill_n(steps, band.pitch, 0);
        for (Index row = 0; row < band.rows; ++row) {
          rows[row] = codes_of(block, band.first_row + row, run, buffers[row].data(), steps[row]);
          steps[row] *= power;
        }
        load_columns(Format::kIntegers, {DType::kInt8, rows.data(), band.rows, 0, kIntegerRun},
                     band.queries + run * kRunWords * band.pitch, band.pitch, nothing);
      }
    }
    return runs * kRunWords;
  }

  void score(const Block& block, QuerySpan /*span*/, const Spans& keys,
             Prefetcher& ahead) const override {
    for (Index run = 0; run < keys[0].width / kIntegerRun; ++run) {
      const Source codes = keys[0].with_values(run * kIntegerRun, kIntegerRun);
      const std::array<float, kKeyTile> factors = factors_of(codes);
      for (Index key = 0; key < codes.count; key += kRowGroup) {
        const Index count = std::min(kRowGroup, codes.count - key);
        block.buffer.load_rows(Format::kIntegers, bare_codes(codes).with_rows(key, count),
                               block.operand, kRowPitch, ahead);
        const std::array<std::uint32_t, kRowGroup> surpluses = surpluses_of(block.operand, count);
        for (const Band& band : block.bands) {
          const Index seen = std::min(count, band.keys - key);
          if (seen <= 0) continue;
          multiply(Product{.format = Format::kIntegers,
                           .rows = seen,
                           .columns = band.rows,
                           .depth = kRunWords,
                           .a = block.operand,
                           .b = band.queries + run * kRunWords * band.pitch,
                           .b_pitch = band.pitch,
                           .c = block.sums,
                           .c_pitch = kPanel,
                           .accumulate = false},
                   ahead);
          for (Index row = 0; row < band.rows; row += kLanes) {
            const Vec steps = load(steps_of(block, band, run) + row);
            const float* sums = block.sums + row;
            float* scores = band.scores + key * band.pitch + row;
            for (Index j = 0; j < seen; ++j, sums += kPanel, scores += band.pitch) {
              store(scores, fma(sums_as_floats(sums, surpluses[j]), steps * factors[key + j],
                                run > 0 ? load(scores) : Vec{}));
            }
          }
        }
      }
    }
  }

 private:
  static float* steps_of(const Block& block, const Band& band, Index run) {
    return block.query_steps + run * block.shape.rows + band.first_row;
  }
};

/// For each group of channels, it folds each key's scale into its probability and rounds that.
class IntegerAccumulator final : public AccumulatorOf<Probabilities::kExact> {
 public:
  void accumulate(const Block& block, const Source& values, const State& state, bool first,
                  Prefetcher& ahead) const override {
    Units units;
    for (Index value = 0; value < values.width; value += kPanel) {
      const Source panel = values.with_values(value, kPanel);
      if (value % values.scales.group == 0) fold_scales(block, factors_of(panel), units);
      load_panel(Format::kIntegers, block.buffer.plain(bare_codes(panel), ahead), block.operand,
                 ahead);
      for (const Band& band : block.bands) {
        if (band.keys == 0) continue;
        multiply(Product{.format = Format::kIntegers,
                         .rows = band.rows,
                         .columns = kPanel,
                         .depth = words_for(Format::kIntegers, band.keys),
                         .a = block.terms + band.first_row * kRowPitch,
                         .b = block.operand,
                         .b_pitch = kPanel,
                         .c = block.sums,
                         .c_pitch = kPanel,
                         .accumulate = false},
                 ahead);
        add_to_output(block, band, units, state.out + value, state.pitch, first);
      }
    }
  }

 private:
  static void fold_scales(const Block& block, const std::array<float, kKeyTile>& factors,
                          Units& units) {
    for (const Band& band : block.bands) {
      for (Index row = 0; row < band.rows; row += kLanes) {
        round_probabilities(band.scores + row, band.pitch, std::span(factors).first(band.keys),
                            band.first_row + row, block.terms, units);
      }
    }
  }

  static void add_to_output(const Block& block, const Band band, const Units& units, float* out,
                            Index pitch, bool first) {
    const float* sums = block.sums;
    const float* rescale = block.rescale;
    out += band.first_row * pitch;
    for (Index row = band.first_row; row < band.first_row + band.rows; ++row) {
      const Vec keep = splat(rescale[row]);
      const Vec step = splat(units.step[row]);
      const std::uint32_t surplus = units.surplus[row];
#pragma GCC unroll 4
      for (Index i = 0; i < kPanel; i += kLanes) {
        const Vec more = sums_as_floats(sums + i, surplus) * step;
        store(out + i, first ? more : fma(load(out + i), keep, more));
      }
      sums += kPanel;
      out += pitch;
    }
  }
};

constexpr IntegerScorer kIntegerScorer{};
constexpr IntegerAccumulator kIntegerAccumulator{};

}  // namespace

const Scorer& integer_scorer() { return kIntegerScorer; }
const Accumulator& integer_accumulator() { return kIntegerAccumulator; }

}  // namespace latenta::cpu::LATENTA_ISA
