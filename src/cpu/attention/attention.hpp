// Attention over keys from any source. Operators differ only in where a key's rows are stored.
#pragma once

#include <array>
#include <cstddef>

#include "core/attention_options.hpp"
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

class KeySource {
 public:
  /// The places of a sequence's keys, as `locate` counts them.
  [[nodiscard]] virtual Range keys_of(Index sequence) const = 0;

  /// Finds at most kKeyTile keys.
  virtual void locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const = 0;

 protected:
  ~KeySource() = default;
};

struct Attention {
  std::array<TensorView, kSpans> q;  ///< [T, H, width]; the first is int8 with `q_scale`
  std::optional<TensorView> cu_seqlens_q;
  Index sequences;
  Index kv_heads;
  Index min_split;  ///< Fewest keys for which a state of their own pays
  AttentionOptions options;
  TensorView out;
  std::optional<TensorView> lse;
  Storage keys;
  std::optional<Storage> values{};  ///< If absent, the keys' first channels are also the values.
};

/// Where each key head has keys and values of its own.
template <typename Args>
Attention attention_by_head(const Args& args, Index sequences, Index kv_heads, Storage storage) {
  return {.q = {args.q, args.q_rope ? *args.q_rope : args.q.narrow(2, 0, 0)},
          .cu_seqlens_q = args.cu_seqlens_q,
          .sequences = sequences,
          .kv_heads = kv_heads,
          .min_split = 1024,
          .options = options_of(args),
          .out = args.out,
          .lse = args.lse,
          .keys = storage,
          .values = storage};
}

/// For sequences of at most `most_keys`.
std::size_t attention_workspace_size(const Attention& attention, Index most_keys, int threads);

/// For sequences of up to `room` keys, or for the source's own if the launch lets them be read.
std::size_t attention_workspace_size(const Attention& attention, const KeySource& source,
                                     Index room, const Launch& launch);

void attend(const Attention& attention, const KeySource& source, const Launch& launch);

}  // namespace latenta::cpu::LATENTA_ISA
