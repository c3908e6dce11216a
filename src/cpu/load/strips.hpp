// These copy rows between the NZ layout and the plain one.
#pragma once

#include "cpu/load/tile_loader.hpp"
#include "format/strips.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Either row may have a gap; its bytes are then whole strips.
inline void copy_strips(std::byte* target, Index target_gap, const std::byte* source,
                        Index source_gap, Index bytes) {
  if (bytes == 0) return;
  if (target_gap == 0 && source_gap == 0) {
    std::memcpy(target, source, bytes);
    return;
  }
  for (Index i = 0; i < bytes / kStrip; ++i)
    std::memcpy(target + i * (kStrip + target_gap), source + i * (kStrip + source_gap), kStrip);
}

/// Holds a piece of a tile as plain rows. It is filled just before use, so it stays in L1.
class PlainBuffer {
 public:
  /// It takes sources of at most this many rows, and this many bytes in all.
  PlainBuffer(Arena& arena, Index rows, Index bytes)
      : rows_(arena.take<const std::byte*>(rows)),
        bytes_(arena.take<std::byte>(bytes + rows * 2 * kCacheLine)) {}

  /// Returns the same values with no gap, which are valid until the next call.
  [[nodiscard]] Source plain(const Source& source, Prefetcher& ahead) const {
    return source.gap == 0 ? source : copy_of(source, ahead);
  }

  /// Calls the tile loader's `load_rows`, through this buffer if that cannot read the strips.
  void load_rows(Format format, const Source& source, float* tile, Index pitch,
                 Prefetcher& ahead) const {
    const bool direct = source.gap == 0 || loads_rows_of_strips(format, source);
    LATENTA_ISA::load_rows(format, direct ? source : copy_of(source, ahead), tile, pitch, ahead);
  }

 private:
  [[nodiscard]] Source copy_of(Source source, Prefetcher& ahead) const;

  const std::byte** rows_;
  std::byte* bytes_;
};

/// Adds the rows that start at `rows`, each of `bytes`, to the list.
void prefetch_strips(std::span<const std::byte* const> rows, Index bytes, Index gap,
                     PrefetchList& list);

}  // namespace latenta::cpu::LATENTA_ISA
