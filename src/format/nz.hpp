// Ascend's NZ layout: a page holds the first 32 bytes of each of its rows, then the next 32.
#pragma once

#include "core/index.hpp"

namespace latenta {

inline constexpr Index kStrip = 32;

/// The bytes of other rows that lie between two strips of one; 0 if rows are plain.
constexpr Index strip_gap(const TensorView& pages, bool nz) {
  return nz ? (pages.shape[1] - 1) * kStrip : 0;
}

/// From a row's start to its byte `byte`.
constexpr Index across_strips(Index byte, Index gap) { return byte + byte / kStrip * gap; }

/// `pages` [pages, page_size, ...], with the stride from one row's start to the next.
constexpr TensorView row_starts(TensorView pages, bool nz) {
  if (nz && pages.shape[pages.rank - 1] > 0) pages.strides[1] = kStrip / size_of(pages.dtype);
  return pages;
}

}  // namespace latenta
