// The micro-kernel for a handful of queries or tokens, which are called vectors here. Laying out a
// tile of keys or weights would cost as much as using it, so each row is read once, where it is
// stored.
//
// Four registers hold a few words of every vector: up to four vectors take a register each, and
// more share them, in groups of lanes. The same words of a stored row are repeated in each group,
// and the lanes of a group are added up at the end.
#pragma once

#include <span>

#include "cpu/load/tile_loader.hpp"
#include "format/strips.hpp"

namespace latenta::cpu::LATENTA_ISA {

inline constexpr Index kMaxDotVectors = kLanes;

/// A register tile has this many stored rows. Their words, four sums for each, and one register of
/// vectors fill the register file.
inline constexpr Index kDotRows = kRegisters == 32 ? 6 : 3;

/// Returns the number of registers that hold vectors.
constexpr Index registers_for(Index count) { return count <= 2 ? count : 4; }

/// Returns the number of vectors that share a register.
constexpr Index groups_for(Index count) {
  Index groups = 1;
  while (4 * groups < count) groups *= 2;
  return groups;
}

/// Returns how many vectors are multiplied, padding included. This is kLanes times the work for
/// each stored word.
constexpr Index dot_work(Index count) { return registers_for(count) * groups_for(count); }

/// Says whether this many vectors can multiply rows in the NZ layout, where no step may read past a
/// strip.
constexpr bool reads_strips(Format format, DType dtype, Index count) {
  return kLanes * values_per_word(format) * size_of(dtype) / groups_for(count) <= kStrip;
}

/// Returns the number of words that `load_dot_vectors` fills.
Index dot_vector_words(Format format, Index count, Index width);

/// Lays out at most kMaxDotVectors stored rows as vectors.
void load_dot_vectors(Format format, const Source& source, float* target);

/// c[row][v] = stored row . vector v
struct Dots {
  Format format;
  std::span<const Source> parts;  ///< Of the stored rows; their products add up
  const float* vectors;           ///< The parts in turn
  Index count;                    ///< Of vectors
  float* c;                       ///< [row][dot_work(count)], with space for four more rows
  bool in_streams = false;        ///< Each row goes on where the same row of the last tile ended.
};

void multiply(const Dots& dots, Prefetcher& ahead);

}  // namespace latenta::cpu::LATENTA_ISA
