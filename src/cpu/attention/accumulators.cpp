#include "cpu/attention/accumulators.hpp"

#include <algorithm>

#include "cpu/matmul/matrix_unit.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// A band's probabilities, as the operand A of a Product.
struct Operand {
  const float* a;
  Index step;
};

[[maybe_unused]] float* terms_of(const Block& block, const Band& band) {
  return block.terms + band.first_row * kRowPitch;
}

Source panel_at(const Source& values, Index first) {
  return values.with_values(first, std::min(kPanel, values.width - first));
}

/// Multiplies one panel of values with `operand_of(band)`, for each band that sees any key.
template <typename OperandOf>
void accumulate_panel(const Block& block, const Source& panel, const State& state, bool first,
                      Prefetcher& ahead, const OperandOf& operand_of) {
  const Format format = block.shape.value_format;
  const auto product_of = [&](const Band& band) {
    const Operand probabilities = operand_of(band);
    return Product{.format = format,
                   .rows = band.rows,
                   .columns = panel.width,
                   .depth = words_for(format, band.keys),
                   .a = probabilities.a,
                   .a_step = probabilities.step,
                   .b = block.operand,
                   .b_pitch = kPanel,
                   .c = state.out + band.first_row * state.pitch + panel.first,
                   .c_pitch = state.pitch,
                   .accumulate = !first,
                   .rescale = block.rescale + band.first_row,
                   .shares_b = block.bands.size() > 1,
                   .terms = block.shape.probability_terms};
  };
  // The band that sees the most keys lays out the values for the others.
  if (block.widest->keys == 0) return;
  const Product widest = product_of(*block.widest);
  load_and_multiply(loads_panel_of_strips(panel, widest) ? panel : block.buffer.plain(panel, ahead),
                    widest, ahead);
  for (Index i = std::ssize(block.bands) - 1; i >= 0; --i) {
    const Band& band = block.bands[i];
    if (band.keys > 0 && &band != block.widest) multiply(product_of(band), ahead);
  }
}

/// Multiplies the probabilities as the softmax leaves them: as floats, or as pairs of bfloat16. It
/// dequantises 8-bit values as it loads them.
template <Probabilities kForm>
class PlainAccumulator final : public AccumulatorOf<kForm> {
 public:
  void accumulate(const Block& block, const Source& values, const State& state, bool first,
                  Prefetcher& ahead) const override {
    for (Index value = 0; value < values.width; value += kPanel) {
      accumulate_panel(block, panel_at(values, value), state, first, ahead, [&](const Band& band) {
        return Operand{band.scores, probability_step(band.pitch, block.shape.value_format)};
      });
    }
  }
};

#ifdef LATENTA_AMX
/// Splits each probability into a sum of bfloat16 terms, which a matrix unit can multiply.
template <Probabilities kForm>
class TermsAccumulator final : public Accumulator {
 public:
  static_assert(kKeyTile / 2 <= 2 * kTermWords);

  void take_scores(const Block& block, const Band& band, const Scores& scores,
                   const State& state) const override {
    update_softmax<kForm>(scores, state, band.first_row, block.rescale + band.first_row);
    split_into_terms(band.scores, band.keys, band.pitch, block.shape.probability_terms,
                     terms_of(block, band));
  }

  void accumulate(const Block& block, const Source& values, const State& state, bool first,
                  Prefetcher& ahead) const override {
    for (Index value = 0; value < values.width; value += kPanel) {
      accumulate_panel(block, panel_at(values, value), state, first, ahead,
                       [&](const Band& band) { return Operand{terms_of(block, band), 0}; });
    }
  }
};
#elif defined(LATENTA_BFLOAT16_DOT)
/// Multiplies 8-bit codes as bfloat16, which holds them exactly. For each group of channels, it
/// folds each key's scale into its probability, and rounds the product.
class WeightedAccumulator final : public AccumulatorOf<Probabilities::kToBeRounded> {
 public:
  void accumulate(const Block& block, const Source& values, const State& state, bool first,
                  Prefetcher& ahead) const override {
    for (Index value = 0; value < values.width; value += kPanel) {
      const Source panel = panel_at(values, value);
      if (value % values.scales.group == 0) fold_scales(block, factors_of(panel));
      accumulate_panel(block, panel, state, first, ahead, [&](const Band& band) {
        return Operand{terms_of(block, band), band.pitch};
      });
    }
  }

 private:
  static void fold_scales(const Block& block, const std::array<float, kKeyTile>& factors) {
    for (const Band& band : block.bands) {
      const Index pitch = band.pitch;
      for (Index row = 0; row < pitch; row += kLanes) {
        const float* from = band.scores + row;
        float* to = terms_of(block, band) + row;
        for (Index key = 0, end = band.keys; key < end; key += 2, from += 2 * pitch, to += pitch)
          store(to,
                round_sum_terms(load(from) * factors[key], load(from + pitch) * factors[key + 1]));
      }
    }
  }
};
#endif

template <typename Variant>
constexpr Variant kAccumulator{};

}  // namespace

const Accumulator& accumulator_for(const BlockShape& shape) {
  if (shape.integer_values) return integer_accumulator();
  if (shape.value_format != Format::kFloat) {
#ifdef LATENTA_AMX
    if (shape.probability_terms > 1) return kAccumulator<TermsAccumulator<Probabilities::kExact>>;
    return kAccumulator<TermsAccumulator<Probabilities::kToBeRounded>>;
#elif defined(LATENTA_BFLOAT16_DOT)
    if (shape.value_storage.has_codes()) return kAccumulator<WeightedAccumulator>;
    return kAccumulator<PlainAccumulator<Probabilities::kPairs>>;
#endif
  }
  return exact_accumulator();
}

const Accumulator& exact_accumulator() {
  return kAccumulator<PlainAccumulator<Probabilities::kExact>>;
}

}  // namespace latenta::cpu::LATENTA_ISA
