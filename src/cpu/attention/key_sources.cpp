#include "cpu/attention/key_sources.hpp"

#include <algorithm>

#include "cpu/load/slots.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Copies one head's strides, so that stores to KeyRows cannot alias them. With pages of one token,
/// the loops that use them are hot.
Place place_of_head(const TensorView& view, Index head) {
  const Index size = size_of(view.dtype);
  return {.data = view.at(0, 0, head),
          .page_bytes = view.strides[0] * size,
          .pitch = view.strides[1] * size};
}

/// The same for a head of `width` channels in ggml's blocks.
Place place_of_head(const Part& part, Index head, Index width) {
  Place place = part.scales;
  place.data += head * width / kBlock * part.block_step;
  return place;
}

/// Calls `body(enter)`, where `enter(page, row, j)` enters one head's row j of a tile in `rows`.
template <typename Body>
void with_entry_of(const Heads& heads, Index head, StoredRows& rows, const Body& body) {
  const Cache* blocks = heads.cache && heads.blocks ? &*heads.cache : nullptr;
  const Index rope_head = heads.rope.shape[2] > 1 ? head : 0;
  if (heads.cache && heads.of_parts && blocks == nullptr) {
    rows.first_channel = head * heads.rows.shape[3];
    rows.first_rope_channel = rope_head * heads.rope.shape[3];
    return body([&rows, cache = &*heads.cache](Index page, Index row, Index j) {
      rows.place[j] = {page, row};
      rows.cache[j] = cache;
    });
  }
  body([&rows,
        codes = blocks == nullptr ? place_of_head(heads.rows, head)
                                  : place_of_head(blocks->latent(), head, heads.rows.shape[3]),
        rope = blocks == nullptr ? place_of_head(heads.rope, head)
                                 : place_of_head(blocks->rope(), rope_head, heads.rope.shape[3]),
        scale = heads.scale ? place_of_head(*heads.scale, head) : Place{}](Index page, Index row,
                                                                           Index j) {
    rows.row[j] = codes.at(page, row);
    rows.rope[j] = rope.at(page, row);
    if (scale.data != nullptr) rows.scale[j] = scale.at(page, row);
  });
}

/// The same, for a key and its value, which have the same page and row.
template <typename Body>
void with_entry_of(const KeySet& set, Index head, KeyRows& rows, const Body& body) {
  with_entry_of(set.keys, head, rows.keys, [&](const auto key) {
    if (!set.values) return body(key);
    with_entry_of(*set.values, head, rows.values, [&](const auto value) {
      body([=](Index page, Index row, Index j) {
        key(page, row, j);
        value(page, row, j);
      });
    });
  });
}

/// One token's row of a segment's `indices`.
class SlotList {
 public:
  SlotList(const Segment& segment, Index token)
      : indices_(segment.indices.value_or(TensorView{})), token_(token) {
    if (segment.hide) hide_ = segment.hide->at(segment.hide->shape[0] > 1 ? token : 0);
  }

  /// Returns the slot at a place, or a negative number if the place is skipped.
  [[nodiscard]] Index operator[](Index i) const {
    return hide_ != nullptr && hide_[i] != std::byte{0} ? -1 : index_at(indices_, token_, i);
  }

 private:
  TensorView indices_;
  Index token_;
  const std::byte* hide_ = nullptr;
};

/// Returns the places in a token's list that its count and its mask's bounds leave.
Range places_seen(const KeySet& set, Index token) {
  const Segment& mask = set.given;
  Index end = mask.counts ? index_at(*mask.counts, token) : set.capacity;
  if (mask.visible) end = std::clamp<Index>(index_at(*mask.visible, token), 0, end);
  const Index begin = std::max<Index>(end - mask.window.value_or(end), 0);
  return {mask.first_visible ? std::clamp(index_at(*mask.first_visible, token), begin, end) : begin,
          end};
}

}  // namespace

Range PagedKeys::keys_of(Index sequence) const { return {0, index_at(seq_lens_, sequence)}; }

void PagedKeys::locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const {
  with_entry_of(set_, kv_head, rows, [&](const auto enter) {
    for_each_paged(block_table_, set_.keys.page_size(), sequence, keys, enter);
  });
}

Range RangedKeys::keys_of(Index sequence) const {
  const Segment& given = set_.given;
  if (!given.k_lens) return tokens_of(given.cu_seqlens_k, sequence);
  const Index start =
      sequence * set_.capacity + (given.k_starts ? index_at(*given.k_starts, sequence) : 0);
  return {start, start + index_at(*given.k_lens, sequence)};
}

void RangedKeys::locate(Index /*sequence*/, Index kv_head, Range keys, KeyRows& rows) const {
  // A tensor and a cache may cut the same slots into different pages.
  const auto fill = [&](const Heads& heads, StoredRows& stored) {
    with_entry_of(heads, kv_head, stored, [keys, size = heads.page_size()](const auto enter) {
      for (Index page = keys.begin / size, row = keys.begin % size, j = 0; j < keys.size();
           ++page, row = 0) {
        for (; row < size && j < keys.size(); ++row, ++j) enter(page, row, j);
      }
    });
  };
  fill(set_.keys, rows.keys);
  if (set_.values) fill(*set_.values, rows.values);
}

ListedKeys::ListedKeys(std::span<const KeySet> sets, Seen* seen) : sets_(sets), seen_(seen) {
  for (Index token = 0; token < sets[0].sequences; ++token) {
    for (const KeySet& set : sets) {
      const SlotList list(set.given, token);
      const Range places = places_seen(set, token);
      Seen own{places.begin, 0, 0};
      for (Index i = 0; i < places.size(); ++i) {
        own.count += list[places.begin + i] >= 0 ? 1 : 0;
        if (own.count == i + 1) own.unbroken = i + 1;
      }
      *seen++ = own;
    }
  }
}

Range ListedKeys::keys_of(Index token) const {
  Index count = 0;
  for (const Seen& own : std::span(seen_ + token * std::ssize(sets_), sets_.size()))
    count += own.count;
  return {0, count};
}

void ListedKeys::locate(Index token, Index kv_head, Range keys, KeyRows& rows) const {
  // `keys` count from the first key of each list in turn, and may reach past either of its ends.
  for (Index n = 0; n < std::ssize(sets_) && keys.end > 0; ++n) {
    const Seen own = seen_[token * std::ssize(sets_) + n];
    const KeySet& set = sets_[n];
    const auto walk = [list = SlotList(set.given, token), size = set.keys.page_size(), own,
                       keys](const auto enter) {
      Index key = std::clamp<Index>(keys.begin, 0, own.unbroken);
      for (Index i = own.first + key, end = std::min(keys.end, own.count); key < end; ++i) {
        const Index slot = list[i];
        if (slot < 0) continue;
        if (key >= keys.begin) enter(slot / size, slot % size, key - keys.begin);
        ++key;
      }
    };
    if (keys.begin < own.count) with_entry_of(set, kv_head, rows, walk);
    keys = {keys.begin - own.count, keys.end - own.count};
  }
}

void ListedKeys::find_columns(Index token, Range keys, BiasColumns& columns) const {
  const Seen own = seen_[token];
  columns.first = own.first + keys.begin;
  columns.is_listed = keys.end > own.unbroken;
  if (!columns.is_listed) return;
  const SlotList list(sets_[0].given, token);
  for (Index key = std::min(keys.begin, own.unbroken), i = own.first + key; key < keys.end; ++i) {
    if (list[i] < 0) continue;
    if (key >= keys.begin) columns.listed[key - keys.begin] = i;
    ++key;
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
