// The online softmax. Scores lie transposed, [key][row], so that each lane of a vector is one
// query row, and no row can affect another. A few rows fill a vector with several keys.
#pragma once

#include <array>

#include "core/arena.hpp"
#include "cpu/matmul/format.hpp"
#include "cpu/matmul/microkernel.hpp"

namespace latenta::cpu::LATENTA_ISA {

struct StateShape {
  Index rows;  ///< A multiple of kLanes
  Index width;
};

/// Attention over some of the keys, for a block of rows: the output is out / weight, and the LSE
/// is max + ln(sum). Kept in these parts, because an LSE loses the sum's digits to a large max.
struct State {
  State(Arena& arena, const StateShape& shape);

  /// Makes the first `rows` rows empty. The output of an empty row may hold anything.
  void clear(Index rows) const;

  /// Adds the keys of `other` to one row. Adding none changes no bit.
  void merge(Index row, const State& other) const;

  /// Stores a row's output, and returns its LSE. `sink` is a score that only the output counts.
  float finish(Index row, float sink, DType dtype, std::byte* target) const;

  Index width;
  Index pitch;
  float* out;     ///< [row][pitch]: sum of probability * value
  float* max;     ///< The largest score, which the probabilities are relative to
  float* sum;     ///< Of the probabilities
  float* weight;  ///< Of the probabilities as rounded for the micro-kernel
};

/// The keys of a tile that each row of a panel sees.
struct Mask {
  std::array<float, kPanel> begin;
  std::array<float, kPanel> end;
};

/// A tile of scores for a panel of rows.
struct Scores {
  float* values;  ///< [key][pitch], with room for an even number of keys
  Index pitch;    ///< A multiple of kLanes, or a power of two below it
  Index keys;
  Index rows;
  float scale;
  const Mask* mask;  ///< Null if all rows see all keys
  bool rounded;      ///< The probabilities will be, to 16 bits
};

/// Scales the scores, which leaves `scale` at 1, and hides key j from row i where
/// hide[i][first_key + j] is not zero.
void hide_scores(Scores& scores, const std::byte* const* hide, Index first_key);

/// Floats from one word of a row's probabilities to the next.
constexpr Index probability_step(Index pitch, Format format) {
  return pitch < kLanes ? pitch * values_per_word(format) : pitch;
}

/// Replaces scores by probabilities in `format`, and takes them into rows `first_row` and on of
/// the state. Row m of `state.out` is then still to be multiplied by rescale[m].
void update_softmax(const Scores& scores, Format format, const State& state, Index first_row,
                    float* rescale);

}  // namespace latenta::cpu::LATENTA_ISA
