// Attention over keys from any source. Operators differ only in where a key's rows lie.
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

/// The stored rows of one tile of keys.
struct KeyRows {
  std::array<std::array<const std::byte*, kKeyTile>, kSpans> key;
  std::array<const std::byte*, kKeyTile> value;
  std::array<const std::byte*, kKeyTile> scale;  ///< Of a quantised row
  std::array<PageRow, kKeyTile> of_parts;    ///< In place of all those, if rows are made of parts
  std::array<const Cache*, kKeyTile> cache;  ///< Of each of those
};

/// Keys whose first span is 8-bit, and is also the value.
struct QuantisedKeys {
  DType dtype;
  RowScales scales;  ///< Without its rows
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
  std::array<TensorView, kSpans> q;  ///< [T, H, width]; keys and values have the second's dtype
  std::optional<TensorView> cu_seqlens_q;
  Index sequences;
  Index kv_heads;
  Index min_split;  ///< Fewest keys for which a state of their own pays
  AttentionOptions options;
  TensorView out;
  TensorView lse;
  std::optional<QuantisedKeys> quantised{};
  /// If the keys' rows are made of parts. Each tile is then widened once, to this dtype, and read
  /// as plain rows.
  std::optional<DType> widened{};
  Index gap = 0;  ///< Between the strips of a row, in the NZ layout
};

/// Where each key head has keys and values of its own.
template <typename Args>
Attention attention_by_head(const Args& args, Index sequences, Index kv_heads) {
  return {.q = {args.q, args.q_rope ? *args.q_rope : args.q.narrow(2, 0, 0)},
          .cu_seqlens_q = args.cu_seqlens_q,
          .sequences = sequences,
          .kv_heads = kv_heads,
          .min_split = 1024,
          .options = options_of(args),
          .out = args.out,
          .lse = args.lse};
}

/// For sequences of at most `most_keys`.
std::size_t attention_workspace_size(const Attention& attention, Index most_keys, int threads);

/// For sequences of up to `room` keys, or for the source's own if the launch lets them be read.
std::size_t attention_workspace_size(const Attention& attention, const KeySource& source,
                                     Index room, const Launch& launch);

void attend(const Attention& attention, const KeySource& source, const Launch& launch);

}  // namespace latenta::cpu::LATENTA_ISA
