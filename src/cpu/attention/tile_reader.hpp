// Prefetches the stored rows of a tile, and then hands them to a block. Each way to store rows has
// its own type.
#pragma once

#include <variant>

#include "cpu/attention/block.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// The keys, or the values, of a call. Values have no rope.
struct RowShape {
  Storage storage;
  std::array<Index, kSpans> widths;
  Index tile;   ///< Rows
  Index heads;  ///< Of a task. If there are several, they are adjacent.
};

/// Rows that the block reads where they are stored.
struct PlainRows {
  void prefetch(const StoredRows& rows, Index count, PrefetchList& list) const;
  void load(const StoredRows& rows, Index count, Source& main, Source& rope) const;

  RowShape shape;
};

struct StripRows : PlainRows {  ///< The same in the NZ layout
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a variant picks the type
  void prefetch(const StoredRows& rows, Index count, PrefetchList& list) const;
};

/// Rows that are made of parts. They are widened into a buffer, one head's channels at a time.
class PartRows {
 public:
  PartRows(Arena& arena, const RowShape& shape);

  void prefetch(const StoredRows& rows, Index count, PrefetchList& list) const;
  void load(const StoredRows& rows, Index count, Source& main, Source& rope) const;

 private:
  [[nodiscard]] Channels channels_of(const StoredRows& rows) const;

  RowShape shape_;
  Index pitch_;
  std::byte* widened_;
  const std::byte** starts_;  ///< [span][row]
};

/// Values that are the keys' own channels, and so need nothing more.
struct SharedRows {
  void prefetch(const StoredRows& /*rows*/, Index /*count*/, PrefetchList& /*list*/) const {}
  void load(const StoredRows& /*rows*/, Index /*count*/, Source& /*main*/, Source& /*rope*/) const {
  }
};

class TileReader {
 public:
  TileReader(Arena& arena, const BlockShape& shape);

  void prefetch(const KeyRows& rows, Index count, PrefetchList& list) const;

  /// Moves `rows` on to the next of a task's heads.
  void next_head(KeyRows& rows, Index count) const;

  /// The tile is valid until `rows` change or this is called again.
  [[nodiscard]] const Tile& load(const KeyRows& rows, Range keys);

 private:
  using Rows = std::variant<SharedRows, PlainRows, StripRows, PartRows>;

  static Rows rows_for(Arena& arena, const RowShape& shape);

  Rows keys_;
  Rows values_;
  Index value_width_;
  Index key_bytes_;    ///< Of a head
  Index value_bytes_;  ///< Of a head; 0 if the keys are the values
  Tile tile_{};
};

}  // namespace latenta::cpu::LATENTA_ISA
