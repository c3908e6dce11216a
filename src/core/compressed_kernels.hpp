// The small kernels behind `compress` and the compressed layer, which check or make their
// arguments.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>

#include "core/index.hpp"

namespace latenta {

/// Where a new token stands. It is a row of an int64 tensor.
struct TokenPlace {
  Index sequence = -1;  ///< Negative if a GPU has met bad lengths
  Index place = 0;      ///< In that sequence
  Index first = 0;      ///< Of the tokens in its window
  Index end = 0;        ///< Of those
  Index entries = 0;    ///< That it sees
  Index closed = -1;    ///< The entry that it completes, if any
  Index angle = 0;      ///< That entry's row of cos_sin
  Index kept = -1;      ///< `place`, if the state keeps it
};

struct PlaceRules {
  [[nodiscard]] constexpr bool fit(Index length, Index tokens) const {
    return tokens >= 0 && length >= tokens && length <= longest &&
           (tokens == 0 || std::min(length, tokens + window - 1) <= window_room);
  }

  [[nodiscard]] constexpr Index entries_of(Index length) const {
    return rate > 0 && length > 0 ? length / rate : 0;
  }

  /// Of the token that has `later` ones after it in a sequence of `length`.
  [[nodiscard]] constexpr TokenPlace of(Index sequence, Index length, Index later,
                                        Index window_size) const {
    const Index end = length - later;
    const bool closes = rate > 0 && end % rate == 0;
    return {.sequence = sequence,
            .place = end - 1,
            .first = std::max<Index>(end - std::clamp<Index>(window_size, 1, window), 0),
            .end = end,
            .entries = entries_of(end),
            .closed = closes ? end / rate - 1 : -1,
            .angle = closes ? end - rate : 0,
            .kept = later < state_room ? end - 1 : -1};
  }

  Index rate = 0;
  Index window = 1;
  Index state_room = 0;
  Index window_room = std::numeric_limits<Index>::max();
  Index longest = std::numeric_limits<Index>::max();
};

struct TokenPlacesArgs {
  TensorView seq_lens{};
  TensorView offsets{};
  PlaceRules rules{};
  std::optional<TensorView> window_sizes{};
  std::optional<TensorView> angles{};
  TensorView places{};   ///< Result [T, 8]
  TensorView entries{};  ///< Result [B], int64
};

/// One member of each of `places`, as a tensor [T].
inline TensorView member_of(const TensorView& places, std::size_t offset) {
  TensorView column = places.narrow(1, static_cast<Index>(offset / sizeof(Index)), 1);
  column.rank = 1;
  return column;
}

#define LATENTA_MEMBER(places, name) member_of(places, offsetof(TokenPlace, name))

/// How a sequence's rows lie in the pages of a cache.
struct Paging {
  Paging(const TensorView& table, const TensorView& rows, bool is_ring)
      : columns(table.shape[1]), pages(rows.shape[0]), page_size(rows.shape[1]), ring(is_ring) {}

  [[nodiscard]] constexpr Index room() const { return columns * page_size; }
  [[nodiscard]] constexpr Index slots() const { return pages * page_size; }

  /// `slots()` if the row has no page, which is a slot that every operator refuses.
  template <typename PageAt>
  [[nodiscard]] constexpr Index slot_of(Index row, const PageAt& page_at) const {
    if (room() == 0 || (!ring && row >= room())) return slots();
    const Index page = page_at(row / page_size % columns);
    return page >= 0 && page < pages ? page * page_size + row % page_size : slots();
  }

  Index columns;
  Index pages;
  Index page_size;
  bool ring;
};

/// The slots of some rows of each token's sequence; -1 for a row that is negative or past its end.
struct ListSlotsArgs {
  TensorView sequences{};  ///< [T]
  TensorView table{};
  Paging paging;
  std::optional<TensorView> first{};   ///< [T]. The rows follow each other from there, or from 0
  std::optional<TensorView> chosen{};  ///< [T, k]: or they are these
  std::optional<TensorView> ends{};    ///< [T]
  TensorView out{};                    ///< Result [T, k], int64 and dense
  std::optional<TensorView> counts{};  ///< Result [T], int64: how many come before the end
};

/// The sums of `compress`, in float32; zeros for a token that closes no group.
struct PoolArgs {
  TensorView places{};
  TensorView offsets{};
  TensorView values{};
  std::optional<TensorView> gates{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> state{};
  std::optional<TensorView> state_table{};
  Index rate = 1;
  bool overlap = false;
  TensorView out{};  ///< Result [T, D]
};

/// Each block's best score, and infinity for a token's newest block.
struct RankBlocksArgs {
  TensorView scores{};   ///< [T, N], float32
  TensorView visible{};  ///< [T]
  Index block_size = 1;
  TensorView out{};     ///< Result [T, blocks], float32
  TensorView blocks{};  ///< Result [T], int64: how many a token sees
};

/// Makes the scores of all other blocks -inf.
struct KeepBlocksArgs {
  TensorView scores{};
  TensorView kept{};  ///< [T, k]: rising, then -1
  Index block_size = 1;
};

/// Whether `block` is among `count` that rise, and may be followed by -1.
template <typename At>
constexpr bool is_kept(Index block, Index count, const At& at) {
  Range range{0, count};
  while (range.begin < range.end) {
    const Index middle = (range.begin + range.end) / 2;
    const Index found = at(middle);
    if (found == block) return true;
    range = found >= 0 && found < block ? Range{middle + 1, range.end} : Range{range.begin, middle};
  }
  return false;
}

}  // namespace latenta
