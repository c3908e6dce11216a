// This fetches the next tile while the current one is multiplied. Tiles are gathered from short
// rows on scattered pages, which a hardware prefetcher cannot foresee, and a burst of requests
// overflows the core's few miss buffers. So the hot loops ask for the lines one by one, spread
// evenly over their work.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/arena.hpp"
#include "core/index.hpp"

namespace latenta::cpu::LATENTA_ISA {

// Work is counted in multiply-adds of whole vectors.

/// It costs a tile loader this much to read and lay out one cache line.
inline constexpr Index kWorkToLoadLine = 4;

/// Prefetches into L2, which can wait for more lines at once than L1. That draws a quarter more
/// from memory on Zen 4, and an eighth less on Zen 5.
[[gnu::always_inline]] inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, 2);
}

/// Loops that only read take several streams at once, each prefetched into L1 this many bytes
/// ahead. Two cores of Ice Lake draw 28 GB/s from six pages at a time, and 20 GB/s from one, as its
/// L2 prefetcher runs only so far ahead within a page. Zen 5 gains a twentieth.
inline constexpr Index kLeadOfStreams = 1024;

/// Asks for a short row all at once.
[[gnu::always_inline]] inline void prefetch_row(const std::byte* row, Index bytes) {
  for (Index at = 0; at < bytes; at += kCacheLine) prefetch_line(row + at);
}

/// A stretch of addresses, from the start of a cache line.
struct Lines {
  std::uintptr_t begin;
  std::uintptr_t end;
};

/// One iteration of a loop prefetches `count` addresses, `stride` bytes apart.
struct Pace {
  Index count;
  Index stride;
};

/// These iterations of a loop all prefetch from one stretch of addresses, and so need no branch.
struct Turns {
  template <int kRequests>
  [[gnu::always_inline]] void step() {
#pragma GCC unroll 6
    for (int i = 0; i < kRequests; ++i, address += stride)
      prefetch_line(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
  }

  Index count;
  std::uintptr_t address;
  Index stride;
};

/// A position in a list of lines. Hot loops copy it, so that it lives in registers.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Lines* first, const Lines* last, Index bytes, Index work)
      : next_(first), last_(last), rate_(ceil_div(bytes * kRateUnit, std::max<Index>(work, 1))) {}

  /// Returns the pace for a loop whose iterations each do this much work. Asking for a line up to
  /// four times costs less than a branch that skips iterations.
  [[nodiscard]] Pace pace_for(Index work) const {
    const Index bytes = bytes_for(work);
    const Index count = ceil_div(bytes, kCacheLine);
    return {count, ceil_div(bytes, count)};
  }

  /// Does the same with this many requests in each iteration, however few lines they cover.
  [[nodiscard]] Pace pace_for(Index work, Index requests) const {
    const auto stride =
        static_cast<std::uint64_t>(std::min(ceil_div(bytes_for(work), requests), kCacheLine));
    return {requests, static_cast<Index>(std::bit_ceil(stride))};
  }

  /// Does the same for iterations that also read `bytes` of the current tile.
  [[nodiscard]] Pace pace_for(Index work, Index requests, Index bytes) const {
    if (!in_step_) return pace_for(work, requests);
    return {requests, std::min(bytes / requests, kCacheLine)};
  }

  /// Makes loops that read the current tile ask for as many bytes as they read, whatever their
  /// work. If memory is the bound, that keeps it busy until the tile ends.
  void keep_in_step() { in_step_ = true; }

  /// Returns up to `most` iterations at this pace, or none if everything has been asked for.
  [[gnu::always_inline]] Turns take(Pace pace, Index most) {
    if (current_.begin >= current_.end && !begin_next()) return {};
    const int shift = std::countr_zero(static_cast<std::uint64_t>(pace.count * pace.stride));
    const Index count =
        std::min(static_cast<Index>((current_.end - current_.begin - 1) >> shift) + 1, most);
    const Turns turns{count, current_.begin, pace.stride};
    current_.begin += count << shift;
    return turns;
  }

  /// Returns the stride for a loop that can afford only one request in each iteration.
  [[nodiscard]] Index stride_for(Index work) const { return std::min(bytes_for(work), kCacheLine); }

  /// Does the same for iterations that also read `bytes` of the current tile.
  [[nodiscard]] Index stride_for(Index work, Index bytes) const {
    return in_step_ ? bytes : stride_for(work);
  }

  /// Asks for the next address. Returns false if there is none.
  bool step(Index stride) {
    if (current_.begin >= current_.end) [[unlikely]] {
      if (!begin_next()) return false;
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a line may start before the tensor does
    prefetch_line(reinterpret_cast<const void*>(current_.begin));
    current_.begin += stride;
    return true;
  }

  /// Takes kCount steps, with a single branch if they fall in one stretch.
  template <int kCount>
  [[gnu::always_inline]] void steps(Index stride) {
    if (current_.begin + (kCount - 1) * stride >= current_.end) [[unlikely]] {
      if (current_.begin < current_.end || next_ != last_) step(Pace{kCount, stride});
      return;
    }
    Turns turns{1, current_.begin, stride};
    turns.step<kCount>();
    current_.begin = turns.address;
  }

  void step(Pace pace) {
    for (Index i = 0; i < pace.count; ++i) step(pace.stride);
  }

 private:
  static constexpr Index kRateUnit = 256;

  [[gnu::always_inline]] bool begin_next() {
    if (next_ == last_) return false;
    current_ = {next_->begin, (next_->end + kCacheLine - 1) & ~std::uintptr_t{kCacheLine - 1}};
    ++next_;
    return true;
  }

  [[nodiscard]] Index bytes_for(Index work) const {
    return std::max(ceil_div(rate_ * work, kRateUnit), kCacheLine / 4);
  }

  Lines current_{};
  const Lines* next_ = nullptr;
  const Lines* last_ = nullptr;
  Index rate_ = 0;  ///< Bytes for kRateUnit of work
  bool in_step_ = false;
};

/// The rows of the next tile.
class PrefetchList {
 public:
  void clear() { count_ = bytes_ = 0; }

  void add(const std::byte* row, Index bytes) { append(row, bytes, count_, bytes_); }

  void add_each(std::span<const std::byte* const> rows, Index bytes) {
    // These copies stay in registers, whereas a store to the list could alias the members.
    Index count = count_;
    Index total = bytes_;
    for (std::size_t i = 0, end = 0; bytes > 0 && i < rows.size(); i = end) {
      const auto first = reinterpret_cast<std::uintptr_t>(rows[i]);
      for (end = i + 1; end < rows.size() &&
                        reinterpret_cast<std::uintptr_t>(rows[end]) == first + (end - i) * bytes;)
        ++end;
      append(rows[i], static_cast<Index>(end - i) * bytes, count, total);
    }
    count_ = count;
    bytes_ = total;
  }

  void add_rows(const std::byte* first, Index stride, Index count, Index bytes) {
    if (stride == bytes && count > 0) return add(first, count * bytes);
    count = bytes > 0 ? std::clamp<Index>(count, 0, std::ssize(lines_) - count_) : 0;
    Lines* lines = lines_.data() + count_;
    auto begin = reinterpret_cast<std::uintptr_t>(first);
    Index total = 0;
    for (Index row = 0; row < count; ++row, begin += stride) {
      lines[row] = {begin - (begin % kCacheLine), begin + bytes};
      total += static_cast<Index>((begin % kCacheLine + bytes + kCacheLine - 1) / kCacheLine);
    }
    count_ += count;
    bytes_ += total * kCacheLine;
  }

  /// Asks for one line of each page at once. A request that misses the TLB stalls the loop that
  /// makes it, but in a burst the core walks several page tables at a time.
  void walk_pages() const {
    constexpr std::uintptr_t kPage = 4096;
    for (std::uintptr_t last = 0; const Lines& lines : std::span(lines_).first(count_)) {
      for (std::uintptr_t at = lines.begin; at < lines.end; at = (at | (kPage - 1)) + 1) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        if (at / kPage != last) prefetch_line(reinterpret_cast<const void*>(at));
        last = at / kPage;
      }
    }
  }

  /// Returns a prefetcher that gets through the list in the course of `work`, with time to spare.
  [[nodiscard]] Prefetcher spread_over(Index work) const {
    return {lines_.data(), lines_.data() + count_, bytes_, work - work / 8};
  }

 private:
  void append(const std::byte* row, Index bytes, Index& count, Index& total) {
    const auto begin = reinterpret_cast<std::uintptr_t>(row);
    if (count > 0 && lines_[count - 1].end == begin) {
      lines_[count - 1].end += bytes;
      total += bytes;
    } else if (bytes > 0 && count < std::ssize(lines_)) {
      lines_[count++] = {begin - (begin % kCacheLine), begin + bytes};
      total += static_cast<Index>((begin % kCacheLine + bytes + kCacheLine - 1) / kCacheLine) *
               kCacheLine;
    }
  }

  std::array<Lines, 768> lines_;  // Rows past these are left to the hardware.
  Index count_ = 0;
  Index bytes_ = 0;
};

}  // namespace latenta::cpu::LATENTA_ISA
