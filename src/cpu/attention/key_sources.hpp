// The three ways to name a segment's rows, as sources of keys.
#pragma once

#include <span>

#include "cpu/attention/attention.hpp"
#include "format/key_set.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Keys in the pages that a block table lists.
class PagedKeys final : public KeySource {
 public:
  PagedKeys(const KeySet& set, const TensorView& block_table, const TensorView& seq_lens)
      : set_(set), block_table_(block_table), seq_lens_(seq_lens) {}

  [[nodiscard]] Range keys_of(Index sequence) const override;
  void locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const override;

 private:
  const KeySet& set_;
  const TensorView& block_table_;
  const TensorView& seq_lens_;
};

/// Packed or padded keys. A sequence's keys are consecutive slots.
class RangedKeys final : public KeySource {
 public:
  explicit RangedKeys(const KeySet& set) : set_(set) {}

  [[nodiscard]] Range keys_of(Index sequence) const override;
  void locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const override;

 private:
  const KeySet& set_;
};

/// Each token is a sequence. Its keys are the slots in all of its lists that are neither negative
/// nor masked, so the engine applies no mask of its own.
class ListedKeys final : public KeySource {
 public:
  /// What a token sees of one list.
  struct Seen {
    Index first;     ///< The first place that its mask leaves
    Index count;     ///< Of its keys
    Index unbroken;  ///< Of those before the first place that is skipped
  };

  /// `seen` has an entry for each token and set.
  ListedKeys(std::span<const KeySet> sets, Seen* seen);

  [[nodiscard]] Range keys_of(Index token) const override;
  void locate(Index token, Index kv_head, Range keys, KeyRows& rows) const override;
  /// A list that has a bias is the only one of its launch.
  void find_columns(Index token, Range keys, BiasColumns& columns) const override;

 private:
  std::span<const KeySet> sets_;
  const Seen* seen_;
};

}  // namespace latenta::cpu::LATENTA_ISA
