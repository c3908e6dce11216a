// An accumulator computes out[row] = rescale[row] * out[row] + probabilities[row] . values. Each
// way to multiply them has its own type.
#pragma once

#include "cpu/attention/block.hpp"
#include "cpu/attention/online_softmax.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Accumulators have no state of their own.
class Accumulator {
 public:
  /// Updates the softmax with a band's scores, and leaves the probabilities for `accumulate`.
  virtual void take_scores(const Block& block, const Band& band, const Scores& scores,
                           const State& state) const = 0;

  /// The `first` tile of a state replaces its output instead of adding to it.
  virtual void accumulate(const Block& block, const Source& values, const State& state, bool first,
                          Prefetcher& ahead) const = 0;

 protected:
  ~Accumulator() = default;
};

/// The base of an accumulator that takes its probabilities from the softmax in `kForm`.
template <Probabilities kForm>
class AccumulatorOf : public Accumulator {
 public:
  void take_scores(const Block& block, const Band& band, const Scores& scores,
                   const State& state) const override {
    update_softmax<kForm>(scores, state, band.first_row, block.rescale + band.first_row);
  }

 protected:
  ~AccumulatorOf() = default;
};

/// Whether the accumulator multiplies the probabilities where the softmax leaves them. The others
/// rewrite them into `Block::terms`, and need a whole vector of rows for each key.
inline bool keeps_probabilities(const BlockShape& shape) {
  return !shape.integer_values && !on_matrix_unit(shape.value_format) &&
         (shape.value_format == Format::kFloat || !shape.value_storage.has_codes());
}

const Accumulator& accumulator_for(const BlockShape& shape);

/// It leaves the probabilities as floats, and does not round them.
const Accumulator& exact_accumulator();

const Accumulator& integer_accumulator();

}  // namespace latenta::cpu::LATENTA_ISA
