// The one way into attention on the CPU. It picks the source of keys that a segment describes.
#include <vector>

#include "core/arena.hpp"
#include "cpu/attention/key_sources.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

Storage storage_of(const Heads& heads) {
  const TensorView& rows = heads.rows;
  const bool has_dense_heads =
      !heads.of_parts && !heads.scale && heads.gap == 0 && rows.strides[2] == rows.shape[3];
  return {.dtype = heads.rows.dtype,
          .rope_dtype = heads.rope.dtype,
          .scales = {nullptr, heads.scale ? 4 * heads.scale->strides[3] : 0, heads.group()},
          .gap = heads.gap,
          .of_parts = heads.of_parts && !heads.blocks,
          .blocks = heads.blocks,
          .has_adjacent_heads = (has_dense_heads || heads.blocks) && heads.rope.shape[3] == 0};
}

Attention attention_of(const AttentionCall& call, const KeySet& set, const Segment& mask) {
  return {.args = call,
          .mask = mask,
          .q = {call.q, rope_queries(call)},
          .sequences = set.sequences,
          .kv_heads = set.kv_heads(),
          .min_split = set.values ? 1024 : 512,
          .keys = storage_of(set.keys),
          .values = set.values ? std::optional(storage_of(*set.values)) : std::nullopt};
}

/// The lists of slots that one launch takes.
struct Lists {
  explicit Lists(const AttentionCall& call) {
    sets.reserve(call.segments.size());
    for (const Segment& segment : call.segments) sets.emplace_back(call, segment);
  }

  [[nodiscard]] Attention attention(const AttentionCall& call) const {
    static constexpr Segment kNoMask{.causal = false};
    Attention all = attention_of(call, sets[0], kNoMask);
    // Rows of parts are widened to a dtype that holds the values of every list.
    const auto widen = [](Storage& storage, const Heads& heads) {
      if (heads.rows.dtype != storage.dtype) storage.dtype = storage.rope_dtype = DType::kFloat32;
      storage.has_adjacent_heads &= storage_of(heads).has_adjacent_heads;
    };
    for (const KeySet& set : sets) {
      widen(all.keys, set.keys);
      if (all.values && set.values) widen(*all.values, *set.values);
    }
    return all;
  }

  [[nodiscard]] ListedKeys::Seen* take_seen(Arena& arena) const {
    return arena.take<ListedKeys::Seen>(sets[0].sequences * std::ssize(sets));
  }

  [[nodiscard]] Index most_keys(const Launch& launch) const {
    Index total = 0;
    for (const KeySet& set : sets) {
      const std::optional<TensorView>& counts = set.given.counts;
      Index most = counts && launch.sized_for_contents ? 0 : set.capacity;
      for (Index t = 0; counts && launch.sized_for_contents && t < set.sequences; ++t)
        most = std::max(most, index_at(*counts, t));
      total += most;
    }
    return total;
  }

  std::vector<KeySet> sets;
};

/// Returns `body(attention, source, capacity)` for a call whose segment has pages or ranges.
template <typename Body>
auto with_sequences(const AttentionCall& call, const Body& body) {
  const Segment& segment = call.segments[0];
  const KeySet set(call, segment);
  const Attention attention = attention_of(call, set, segment);
  if (segment.block_table && segment.seq_lens)
    return body(attention, PagedKeys(set, *segment.block_table, *segment.seq_lens), set.capacity);
  return body(attention, RangedKeys(set), set.capacity);
}

void run(const AttentionCall& call, const Launch& launch) {
  if (!call.segments[0].indices) {
    return with_sequences(call, [&](const Attention& attention, const KeySource& source, Index) {
      attend(attention, source, launch);
    });
  }
  const Lists lists(call);
  Arena arena(launch.workspace);
  const ListedKeys keys(lists.sets, lists.take_seen(arena));
  Launch rest = launch;
  rest.workspace += arena.workspace_size();
  attend(lists.attention(call), keys, rest);
}

std::size_t scratch_size(const AttentionCall& call, const Launch& launch) {
  if (!call.segments[0].indices) {
    return with_sequences(call,
                          [&](const Attention& attention, const KeySource& source, Index capacity) {
                            return attention_workspace_size(attention, source, capacity, launch);
                          });
  }
  const Lists lists(call);
  Arena arena;
  static_cast<void>(lists.take_seen(arena));
  return arena.workspace_size() +
         attention_workspace_size(lists.attention(call), lists.most_keys(launch), launch.threads);
}

}  // namespace

constinit const Kernel<AttentionCall> kAttention{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
