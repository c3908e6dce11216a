// The data that scorers and accumulators share: one block of query rows, and one tile of keys.
#pragma once

#include "core/arena.hpp"
#include "cpu/attention/attention.hpp"
#include "cpu/load/strips.hpp"
#include "cpu/matmul/microkernel.hpp"

namespace latenta::cpu::LATENTA_ISA {

inline constexpr Index kMaxBlockRows = 256;

/// A block's rows are multiplied in bands of this many, which fill the widest register tile.
inline constexpr Index kBandRows = kPanel;

/// This many values of a query share a scale when it is rounded to int8.
inline constexpr Index kIntegerRun = 128;

struct BlockShape {
  Index rows;   ///< A multiple of kLanes
  Index keys;   ///< Of a tile
  Index heads;  ///< The key heads of a task. If there are several, each has kHeadRows of `rows`.
  std::array<Index, kSpans> key_widths;
  Index value_width;
  DType query_dtype;
  Storage key_storage;
  Storage value_storage;
  bool separate_values;  ///< Otherwise they are the keys' first channels.
  Format score_format;
  Format value_format;
  int probability_terms;
  bool integer_scores;  ///< The first span of the keys is multiplied in int8.
  bool block_scores;    ///< Both spans of the keys are ggml's blocks, and are multiplied in int8.
  bool integer_values;  ///< The values are multiplied in int8.
  bool coded_queries;   ///< The first span of the queries is int8, with a scale for each row.
  bool hides;           ///< Each row has a byte for each key, which may hide it.
  float softcap;        ///< 0 for none
  std::optional<DType> bias_dtype;  ///< Absent without a bias
};

/// The inputs of each row of a block.
struct QueryRows {
  std::array<std::array<const std::byte*, kMaxBlockRows>, kSpans> values;
  std::array<Range, kMaxBlockRows> visible;
  std::array<const std::byte*, kMaxBlockRows> scale;  ///< With `coded_queries`
  std::array<const std::byte*, kMaxBlockRows> hide;   ///< With `hides`
  std::array<const std::byte*, kMaxBlockRows> bias;   ///< With `bias_dtype`
  std::array<float, kMaxBlockRows> slope;             ///< Multiplies `bias`
};

using Spans = std::array<Source, kSpans>;

/// The rows of one tile, ready for the tile loader.
struct Tile {
  Range place;  ///< Among the keys of the sequence
  Spans keys;
  Source values;
};

/// Up to kBandRows rows of a block.
struct Band {
  Index first_row;
  Index rows;
  Index pitch;
  Range seen_by_all;
  Index most_visible;  ///< The end of the keys that this band, or one before it, sees
  Index keys;          ///< How many of those the current tile holds
  bool has_bias;       ///< The bias of those keys is not all zeros.
  float* queries;      ///< [word][pitch], or dot vectors if the block has few rows
  float* scores;       ///< [key][pitch]
};

/// A thread's scratch memory for the block that it works on.
struct Block {
  Block(Arena& arena, const BlockShape& of);

  BlockShape shape;
  Index query_words;
  float* queries;
  float* scores;
  float* operand;      ///< The keys or values that are being multiplied
  float* terms;        ///< The probabilities, where the micro-kernel needs them in another form
  float* sums;         ///< Of one integer product, or of a tile's streams
  float* query_steps;  ///< [run][row]: the value that a query's code 1 stands for
  float* rescale;      ///< [row]: the factor by which the softmax has shrunk the earlier output
  Band* all_bands;
  PlainBuffer buffer;
  std::span<Band> bands;            ///< Those that are in use
  const QueryRows* rows = nullptr;  ///< Those that are loaded
  const Band* widest = nullptr;     ///< The last band that sees the most keys of the current tile
  const BiasColumns* columns = nullptr;  ///< Of the current tile
};

/// Returns each row's scale at the first of the source's codes, followed by zeros.
inline std::array<float, kKeyTile> factors_of(const Source& codes) {
  std::array<float, kKeyTile> factors{};
  for (Index key = 0, place = codes.first_scale(); key < codes.count; ++key)
    factors[key] = codes.factor_of(key, place);
  return factors;
}

}  // namespace latenta::cpu::LATENTA_ISA
