// Attention over keys from any source. Operators differ only in where a key's rows are stored.
#pragma once

#include <array>
#include <cstddef>

#include "core/kernel_table.hpp"
#include "cpu/attention/attention_plan.hpp"
#include "cpu/load/part_rows.hpp"
#include "cpu/load/tile_loader.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Queries and keys come in two spans whose products add up: the main channels, and rope.
inline constexpr int kSpans = 2;

/// How the keys, or the values, of a call are stored.
struct Storage {
  DType dtype;         ///< A value dtype, or that of 8-bit codes
  DType rope_dtype;    ///< A value dtype
  RowScales scales{};  ///< Of 8-bit codes. Their addresses are in StoredRows.
  Index gap = 0;       ///< Between the strips of a row, in the NZ layout
  /// The rows are made of parts. Each tile is widened once, to `dtype`, and read as plain rows.
  bool of_parts = false;
  /// The type of the codes, if both spans are in ggml's blocks. Both dtypes are then float32.
  std::optional<DType> blocks{};
  /// Each key head's row starts where that of the head before it ends. It has no rope or scales.
  bool has_adjacent_heads = false;

  [[nodiscard]] bool has_codes() const { return size_of(dtype) == 1; }
};

/// Where the keys, or the values, of one tile are stored.
struct StoredRows {
  std::array<const std::byte*, kKeyTile> row{};
  std::array<const std::byte*, kKeyTile> rope{};
  std::array<const std::byte*, kKeyTile> scale;  ///< The first scale of a row of codes

  // Rows that are made of parts have these members instead.
  std::array<PageRow, kKeyTile> place;
  std::array<const Cache*, kKeyTile> cache;
  Index first_channel = 0;  ///< Where the head starts, in a row that holds several heads
  Index first_rope_channel = 0;
};

struct KeyRows {
  StoredRows keys;
  StoredRows values;  ///< A source fills these only if `Attention::values` is set.
};

/// The column of the bias that belongs to each key of a tile.
struct BiasColumns {
  Index first = 0;  ///< If they are consecutive
  bool is_listed = false;
  std::array<Index, kKeyTile> listed;
};

class KeySource {
 public:
  /// The places of a sequence's keys, as `locate` counts them.
  [[nodiscard]] virtual Range keys_of(Index sequence) const = 0;

  /// Finds at most kKeyTile keys.
  virtual void locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const = 0;

  /// Finds the columns of at most kKeyTile keys, which count from the sequence's first.
  virtual void find_columns(Index /*sequence*/, Range keys, BiasColumns& columns) const {
    columns.first = keys.begin;
  }

 protected:
  ~KeySource() = default;
};

struct Attention {
  const AttentionCall& args;
  const Segment& mask;               ///< Gives the mask, and each sequence's tokens
  std::array<TensorView, kSpans> q;  ///< [T, H, width]; the first is int8 with `q_scale`
  Index sequences;
  Index kv_heads;
  Index min_split;  ///< Fewest keys for which a state of their own pays
  Storage keys;
  std::optional<Storage> values{};  ///< If absent, the keys' first channels are also the values.
};

/// For sequences of at most `most_keys`.
std::size_t attention_workspace_size(const Attention& attention, Index most_keys, int threads);

/// For sequences of up to `capacity` keys, or for the source's own if the launch lets them be read.
std::size_t attention_workspace_size(const Attention& attention, const KeySource& source,
                                     Index capacity, const Launch& launch);

void attend(const Attention& attention, const KeySource& source, const Launch& launch);

}  // namespace latenta::cpu::LATENTA_ISA
