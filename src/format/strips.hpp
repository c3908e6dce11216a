// Rows in strips, as in Ascend's NZ layout: a page stores the first 32 bytes of each of its rows,
// then the next 32.
#pragma once

#include "core/index.hpp"

namespace latenta {

inline constexpr Index kStrip = 32;

/// Returns the bytes between two strips of a row, or 0 if rows are unbroken.
constexpr Index strip_gap(const TensorView& pages, bool in_strips) {
  return in_strips ? (pages.shape[1] - 1) * kStrip : 0;
}

/// Returns the distance from a row's start to its byte `byte`.
constexpr Index across_strips(Index byte, Index gap) { return byte + byte / kStrip * gap; }

/// Returns `pages` [pages, page_size, ...] with the stride from one row's start to the next.
constexpr TensorView row_starts(TensorView pages, bool in_strips) {
  if (in_strips && pages.shape[pages.rank - 1] > 0)
    pages.strides[1] = kStrip / size_of(pages.dtype);
  return pages;
}

}  // namespace latenta
