#include "cpu/load/strips.hpp"

namespace latenta::cpu::LATENTA_ISA {

Source PlainBuffer::copy_of(Source source, Prefetcher& shared) const {
  const Index size = size_of(source.dtype);
  const Index skipped = source.first * size / kStrip;
  const Index strips = ceil_div((source.first + source.width) * size, kStrip) - skipped;
  const Index pitch = round_up(strips * kStrip, kCacheLine);
  const Index step = kStrip + source.gap;
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(kWorkToLoadLine);
  std::byte* const buffer = bytes_;
  // Copy strip by strip, because the strips of one row may all fall in one set of the cache.
  for (Index strip = 0; strip < strips; strip += 2) {
    const Index first = (skipped + strip) * step;
    const Index second = strip + 1 < strips ? first + step : first;
    std::byte* to = buffer + strip * kStrip;
    for (const std::byte* row : std::span(source.rows, source.count)) {
      std::memcpy(to, row + first, kStrip);
      std::memcpy(to + kStrip, row + second, kStrip);
      to += pitch;
      ahead.step(stride);
    }
  }
  shared = ahead;
  for (Index row = 0; row < source.count; ++row) rows_[row] = buffer + row * pitch;
  source.rows = rows_;
  source.first -= skipped * kStrip / size;
  source.scales.offset += skipped * kStrip / size;
  source.gap = 0;
  return source;
}

void prefetch_strips(std::span<const std::byte* const> rows, Index bytes, Index gap,
                     PrefetchList& list) {
  for (std::size_t i = 0, end = 0; bytes > 0 && i < rows.size(); i = end) {
    for (end = i + 1; end < rows.size() && rows[end] == rows[end - 1] + kStrip;) ++end;
    list.add_rows(rows[i], kStrip + gap, bytes / kStrip, static_cast<Index>(end - i) * kStrip);
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
