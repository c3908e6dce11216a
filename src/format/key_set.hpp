// A segment as kernels see it. However the caller gave the keys, they have pages, rows and heads.
#pragma once

#include <optional>

#include "format/cache.hpp"
#include "latenta/attention.hpp"

namespace latenta {

/// How a segment names its rows. Packed and padded keys are runs of slots.
enum class Addressing : std::uint8_t { kPages, kSlots, kPacked, kPadded };

inline Addressing addressing_of(const Segment& segment) {
  if (segment.block_table) return Addressing::kPages;
  if (segment.indices) return Addressing::kSlots;
  return segment.cu_seqlens_k ? Addressing::kPacked : Addressing::kPadded;
}

/// Keys or values. Each view has the axes [page, row, head, channel], and its strides lead from
/// row start to row start. A stride is 0 along an axis that shares one entry.
struct Heads {
  TensorView rows{};
  TensorView rope{};                  ///< Its dtype is a value dtype, even if it has no channels
  std::optional<TensorView> scale{};  ///< Of 8-bit rows. Its last axis counts groups.
  Index gap = 0;                      ///< Bytes between two strips of a row
  std::optional<Cache> cache{};       ///< Present if the caller gave one
  /// Only the general reader can read `cache`. The views then give only shapes and a dtype that
  /// holds each value.
  bool of_parts = false;
  /// The type of the codes, if those parts are ggml's blocks and each head has whole ones
  std::optional<DType> blocks{};

  [[nodiscard]] Index page_size() const { return rows.shape[1]; }
  [[nodiscard]] Index slots() const { return rows.shape[0] * rows.shape[1]; }

  /// Returns the number of channels that share a scale.
  [[nodiscard]] Index group() const {
    return scale ? std::max<Index>(rows.shape[3] / scale->shape[3], 1) : 1;
  }
};

/// Returns the number of heads in a row of the segment's cache.
[[nodiscard]] Index heads_in_cache(const AttentionArgs& args, const Segment& segment);

/// Returns `q_rope`, or a view with no channels. It has a value dtype even if `q` has codes.
[[nodiscard]] TensorView rope_queries(const AttentionArgs& args);

struct KeySet {
  /// The segment must have passed the check of shapes. This allocates nothing.
  KeySet(const AttentionArgs& args, const Segment& segment);

  [[nodiscard]] Index kv_heads() const { return keys.rows.shape[2]; }
  [[nodiscard]] bool has_cache() const { return keys.cache || (values && values->cache); }

  const Segment& given;
  Addressing addressing;
  Heads keys;
  std::optional<Heads> values;  ///< Absent if the keys are also the values
  Index sequences;
  Index capacity;  ///< No sequence has more keys
};

/// Says whether one launch can take all segments. The CPU joins lists of slots that it reads
/// alike, because it needs only each row's address.
[[nodiscard]] bool is_one_list(const AttentionArgs& args);

}  // namespace latenta
