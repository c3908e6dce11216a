// Top-k selects on integers that are ordered as the scores are, a few bits at a time.
#pragma once

#include <cstdint>

namespace latenta {

/// From a float's bits, of one or of a vector. -0 equals 0, and every NaN is the highest.
template <typename Bits>
[[gnu::always_inline]] constexpr Bits rank_of(Bits bits) {
  const Bits size = bits & 0x7FFFFFFF;
  const Bits rank = bits == size ? 0x80000000 + size : 0x80000000 - size;
  return size > 0x7F800000 ? ~Bits{} : rank;
}

inline constexpr int kRankPasses = 3;
inline constexpr int kRankBins = 2048;

/// The search for the k-th highest rank. Each pass counts the ranks that begin as it does by their
/// next bits, and takes the bin that holds it.
struct RankSearch {
  int wanted;  ///< Of the ranks that begin with `found`; in the end, of those equal to it
  std::uint32_t found = 0;

  static constexpr int shift(int pass) { return pass == 2 ? 0 : 21 - 11 * pass; }

  [[nodiscard]] constexpr bool counts(std::uint32_t rank, int pass) const {
    return pass == 0 || (rank ^ found) >> shift(pass - 1) == 0;
  }

  [[nodiscard]] constexpr unsigned bin_of(std::uint32_t rank, int pass) const {
    return (rank ^ found) >> shift(pass);
  }

  /// `above` ranks lay in higher bins.
  constexpr void take(int pass, unsigned bin, int above) {
    found |= bin << shift(pass);
    wanted -= above;
  }
};

}  // namespace latenta
