// The online softmax. Scores are stored transposed, [key][row], so that each lane of a vector is
// one query row, and no row can affect another. If there are few rows, a vector holds several keys.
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

/// The attention of a block of rows to some of the keys. The output is out / weight, and the LSE is
/// max + ln(sum). The parts are kept apart, because a large max would cost the sum its digits.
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

/// The keys of a tile that each row of a band sees.
struct Mask {
  std::array<float, kPanel> begin;
  std::array<float, kPanel> end;
};

/// A tile of scores for a band of rows.
struct Scores {
  float* values;  ///< [key][pitch], with space for an even number of keys
  Index pitch;    ///< A multiple of kLanes, or a power of two below it
  Index keys;
  Index rows;
  float scale;
  const Mask* mask;  ///< Null if all rows see all keys
};

/// Scales the scores, which leaves `scale` at 1, and hides key j from row i where
/// hide[i][first_key + j] is not zero.
void hide_scores(Scores& scores, const std::byte* const* hide, Index first_key);

/// Returns the floats from one word of a row's probabilities to the next.
constexpr Index probability_step(Index pitch, Format format) {
  return pitch < kLanes ? pitch * values_per_word(format) : pitch;
}

/// The form in which the softmax leaves its probabilities.
enum class Probabilities : std::uint8_t {
  kExact,        ///< Floats
  kToBeRounded,  ///< Floats from a quicker exp, which the caller will round to 16 bits
  kPairs,        ///< Pairs of bfloat16
};

/// Replaces scores by probabilities, and adds them to the state's rows from `first_row` on. The
/// caller must still multiply row m of `state.out` by rescale[m].
template <Probabilities kForm>
void update_softmax(const Scores& scores, const State& state, Index first_row, float* rescale);

}  // namespace latenta::cpu::LATENTA_ISA
